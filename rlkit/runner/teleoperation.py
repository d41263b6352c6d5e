"""`rlkit demos record --human`: demonstrations by teleoperation."""

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from rlkit.batched.rendering import EpisodeDiscarded, TeleoperationClosed
from rlkit.demos import Demonstrations, Provenance
from rlkit.episodes import Episode
from rlkit.errors import InputError
from rlkit.rendering.figures import describe_outcome
from rlkit.runner.policy_loading import load_evaluation_recipe
from rlkit.runner.rollout import run_episodes


def record_teleoperation(
    env_name: str, episodes: int, first_seed: int, out: Path, overrides: Mapping[str, Any]
) -> Demonstrations:
    """Record episodes. `out` is rewritten after each, so a crash loses only the current one."""
    env_config = load_evaluation_recipe({"env": {"id": env_name}}, overrides).env
    with closing(env_config.make(1)) as env:
        recorded: list[Episode] = []
        provenance, last_outcome = (
            Provenance(env_config.model_dump(mode="json", exclude_none=True), "driven in a window"),
            "",
        )
        with (
            env.renderer.open_teleoperation() as teleoperator,
            suppress(TeleoperationClosed, KeyboardInterrupt),
        ):
            for seed in count(first_seed):
                teleoperator.status = f"Episode {len(recorded) + 1} of {episodes}.{last_outcome}"
                with suppress(EpisodeDiscarded):
                    episode = next(run_episodes(env, teleoperator, [seed], record=True)).episode
                    assert episode
                    recorded.append(replace(episode, info={}, unwrapped=None))
                    Demonstrations(recorded, provenance).save(out, replace=len(recorded) > 1)
                    last_outcome = f" Last: {describe_outcome(episode).split(',')[0].lower()}."
                if len(recorded) == episodes:
                    break
    if not recorded:
        raise InputError(f"No episode was finished, so {out} was not written.")
    return Demonstrations(recorded, provenance)
