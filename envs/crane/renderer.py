"""The cranes' tables, figures, videos and teleoperation window."""

from contextlib import AbstractContextManager, closing
from typing import TYPE_CHECKING

import numpy as np

from rlkit.arrays import Array
from rlkit.batched import Renderer, Video
from rlkit.batched.rendering import Teleoperator
from rlkit.envs.crane.protocol import CraneEnv
from rlkit.episodes import Episode

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class CraneRenderer(Renderer[CraneEnv]):
    def open_teleoperation(self) -> AbstractContextManager[Teleoperator]:
        from rlkit.envs.crane.graphics.teleoperation import TeleoperationWindow

        return closing(TeleoperationWindow(self.env))

    def tabulate_episode(self, episode: Episode) -> dict[str, Array]:
        positions = episode.info
        columns = {"time_s": np.arange(len(episode.observations)) * self.env.step_seconds}
        for name, axes in ("trolley", "xy"), ("hook", "xyz"), ("load", "xyz"), ("goal", "xy"):
            if name in positions:
                columns |= {
                    f"{name}_{axis}_m": positions[name][:, k] for k, axis in enumerate(axes)
                }
        x, y, z = (positions.get("load", positions["hook"]) - positions["trolley"]).T
        columns["sway_deg"] = np.degrees(np.arctan2(np.hypot(x, y), -z))
        # Each row has the command and the reward of the step that led to its state.
        commands = positions.get("command", np.vstack([np.zeros(2), episode.actions]))
        columns |= {
            f"command_{name}": commands[:, k] for k, name in enumerate(self.env.drive_names)
        }
        return {**columns, "reward": np.append(0, episode.rewards)}

    def plot_episode(self, episode: Episode) -> "Figure":
        from rlkit.envs.crane.graphics.plots import plot_track

        return plot_track(self.tabulate_episode(episode), self.env.settings, episode)

    def render_video(self, episode: Episode, seed: int) -> Video:
        from rlkit.envs.crane.graphics.video import render_video

        return render_video(self.tabulate_episode(episode), self.env.settings, episode)
