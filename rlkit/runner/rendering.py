"""`rlkit.render`: one episode as a video or a figure."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from os import PathLike
from pathlib import Path
from traceback import clear_frames, extract_tb
from typing import Any

import gymnasium as gym

from rlkit.batched import BatchedEnv
from rlkit.episodes import Actor, Episode
from rlkit.errors import InputError
from rlkit.files.atomic import IMAGE_SUFFIXES, prepare_output
from rlkit.rendering.video import VIDEO_SUFFIXES, save_video
from rlkit.runner.metrics import get_evaluation_seeds, record_first_episode
from rlkit.runner.policy_loading import ActorSpec, RolloutContext, RunPath, open_actor
from rlkit.runner.recipe.trust import Trust

_OFFSCREEN_VARIABLES = {"MUJOCO_GL": "egl", "SDL_VIDEODRIVER": "dummy"}
_OPENGL_CODE = re.compile(r"mujoco_rendering|mujoco.(egl|glfw|osmesa|rendering)")
_OPENGL_INSTALL = "apt install libegl1 libgl1"


def render(
    run: RunPath | None = None,
    *,
    out: str | PathLike[str],
    best: bool = False,
    controller: str | type | None = None,
    policy: Actor | None = None,
    env: str | Callable[..., object] | None = None,
    trust: Trust = False,
    seed: int = 0,
    overrides: Mapping[str, Any] | None = None,
) -> Episode:
    """Render one episode as a video or a figure, and return it. No display is needed.

    Args:
        run: A run directory, whose policy acts on the task that it was trained on.
        best: Whether to use the run's best policy instead of its last.
        controller: A controller that acts instead: a name from `rlkit list`, a class, or
            "module:Class".
        policy: Any object with SB3's `predict`, which acts instead.
        env: Without a run, the task: a short name, an id, a class, or "module:Class".
        trust: Whether to import the modules that the run names.
        out: A video (.mp4 or .gif) or a figure (.png, .pdf or .svg).
        seed: The episode starts as `env.reset(seed=seed)` does.
        overrides: `env.*` keys or `threads` to change, by dotted key.
    """
    seeds, path = get_evaluation_seeds(1, seed), Path(out)
    actor_spec = ActorSpec(run, best, controller, policy, env, trust).validate()
    with open_actor(actor_spec, overrides or {}, 1, seed) as context:
        prepare_output(path, VIDEO_SUFFIXES + IMAGE_SUFFIXES)
        episode = record_first_episode(context.env, context.actor, seeds)
        if path.suffix.lower() in VIDEO_SUFFIXES:
            write_video(context, episode, seed, path)
        else:
            from rlkit.rendering.figures import save_figure

            save_figure(context.env.renderer.plot_episode(episode), path)
    return episode


def write_video(context: RolloutContext, episode: Episode, seed: int, path: Path) -> None:
    if context.env.needs_render_mode:
        # Gymnasium's environments render only if they were made with a render mode.
        config = context.env_config.model_copy(update={"render_mode": "rgb_array"})
        with _configure_offscreen_rendering(), closing(config.make(1)) as env:
            _check_rendering(env, seed)
            save_video(env.renderer.render_video(episode, seed), path)
    else:
        save_video(context.env.renderer.render_video(episode, seed), path)


@contextmanager
def _configure_offscreen_rendering() -> Iterator[None]:
    """Select off-screen backends. By default, MuJoCo and pygame need a display even for arrays."""
    has_display = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    added = (
        {}
        if has_display
        else {k: v for k, v in _OFFSCREEN_VARIABLES.items() if k not in os.environ}
    )
    os.environ.update(added)
    try:
        yield
    finally:
        # Left set, MUJOCO_GL would stop `import mujoco` in a later worker that has no EGL.
        for name in added:
            del os.environ[name]


def _check_rendering(env: BatchedEnv, seed: int) -> None:
    """Render one frame, to report a missing dependency before the output file is created."""
    env.reset(env.all_ids, [seed])
    try:
        frame = env.frame(0)
    except (gym.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        raise InputError(f"Cannot render {env.name}: {error}") from None
    except NotImplementedError:
        frame = None
    except Exception as error:
        # A missing OpenGL library can raise any exception, so check the traceback.
        if not any(_OPENGL_CODE.search(call.filename) for call in extract_tb(error.__traceback__)):
            raise
        # Gymnasium's partly constructed viewer prints another traceback when it is freed.
        hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
        clear_frames(error.__traceback__)
        sys.unraisablehook = hook
        raise InputError(
            f"Cannot render {env.name}: MuJoCo could not start OpenGL ({error}). "
            "It needs no display "
            f"with MUJOCO_GL=egl and these libraries, on Debian or Ubuntu: {_OPENGL_INSTALL}"
        ) from None
    if frame is None or frame.ndim < 2:
        raise InputError(f"{env.name} does not render frames. Write a .png figure instead.")
