"""The video of an episode: the 3-D scene, next to plots of the path, sway and commands."""

from collections.abc import Iterator, Mapping

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg

from rlkit.arrays import Array
from rlkit.batched import Video
from rlkit.envs.crane.graphics.plots import plot_video_panel
from rlkit.envs.crane.graphics.scene import Scene
from rlkit.envs.crane.settings import CraneSettings
from rlkit.episodes import Episode

_SCENE_SIZE = 640, 480
_TARGET_FPS = 10


def render_video(track: Mapping[str, Array], config: CraneSettings, episode: Episode) -> Video:
    """Render the episode in real time, and repeat the last frame for one second."""
    stride = max(round(1 / _TARGET_FPS / config.step_seconds), 1)
    fps, last = 1 / (stride * config.step_seconds), len(episode.actions)

    def iter_frames() -> Iterator[Array]:
        positions = episode.info
        scene = Scene(config, positions, _SCENE_SIZE)
        figure = plot_video_panel(track, config)
        lines = {line: np.array(line.get_data()) for axes in figure.axes for line in axes.lines}
        canvas = FigureCanvasAgg(figure)
        # Draw the axes once, and blit the lines over them in each frame.
        for line in lines:
            line.set_animated(True)
        canvas.draw()  # type: ignore[no-untyped-call]
        background = canvas.copy_from_bbox(figure.bbox)  # type: ignore[no-untyped-call]
        for step in *range(0, last, stride), last:
            canvas.restore_region(background)  # type: ignore[no-untyped-call]
            for line, points in lines.items():
                line.set_data(points[:, : step + 1])
                figure.draw_artist(line)
            plots = np.asarray(canvas.buffer_rgba())[..., :3]  # type: ignore[no-untyped-call]
            frame = np.hstack([np.asarray(scene.render_image(step)), plots])
            yield from [frame] * (round(fps) if step == last else 1)

    return Video(iter_frames(), fps)
