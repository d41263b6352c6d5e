"""Videos, fonts and teleoperation."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.figure import Figure
from PIL import Image

from rlkit.demos import Demonstrations
from rlkit.envs.crane.graphics import teleoperation
from rlkit.rendering import fonts
from rlkit.rendering.figures import to_pdf, to_rgb
from tests.support import ROOT
from tests.support.runs import train_tiny

SHORT = "--set", "env.max_episode_steps=12"


@pytest.mark.parametrize("env", ["crane", "slewing"])
def test_crane_video_renders_without_display(env, cli, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    for name in "a.mp4", "a.gif", "a.png":
        result = cli("render", "--controller", "lqr", "--env", env, *SHORT, "--out", name, "--json")
        assert result.json["steps"] == 12
    frames = np.array(imageio.mimread("a.mp4", memtest=False), int)
    assert frames.shape == (12 + 10, 480, 960, 3)
    red, green, blue = np.moveaxis(frames[:, :, :640], -1, 0)
    steel = (red > 170) & (green > 110) & (blue < 90)
    load = (red > 120) & (green < 85) & (blue < 70)
    assert steel.sum((1, 2)).min() > 1500
    assert load.sum((1, 2)).min() > 100
    assert (load[0] != load[-1]).sum() > 20
    with Image.open("a.gif") as gif:
        assert (gif.n_frames, gif.info["duration"]) == (13, 100)


@pytest.mark.parametrize("recipe", ["lake-q", "cartpole-ppo"])
def test_render_run_writes_video(recipe, cli):
    cli("train", recipe, "--steps", 1024, "--set", "env.max_episode_steps=5", "--out", "run")
    assert cli("render", "run", "--out", "a.mp4").status == 0
    assert len(imageio.mimread("a.mp4")) == 6
    assert ".gif or .mp4" in cli("render", "run", "--out", "a.avi").err


@pytest.mark.parametrize("name", ["HalfCheetah-v5", "benchmarks.mujoco_tasks:Cheetah"])
def test_mujoco_video_renders_or_names_missing_package(name, cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    short = "--steps", 1, "--set", "eval_episodes=1", "--set", "env.max_episode_steps=2"
    cli("train", "cartpole-ppo", "--set", f"env.id={name}", *short, "--out", "run")
    unset = "DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"
    # Use a subprocess, since a process can load only one OpenGL backend.
    result = subprocess.run(
        [Path(sys.executable).with_name("rlkit"), "render", "run", "--trust", "--out", "a.gif"],
        env={key: value for key, value in os.environ.items() if key not in unset},
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in result.stderr
    if Path("a.gif").exists():
        assert (result.returncode, imageio.mimread("a.gif")[0].std() > 20) == (0, True)
    else:
        assert (result.returncode, "apt install libegl1" in result.stderr) == (2, True)


class NoRenderEnv(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 0.0, True, False, {}


@pytest.mark.parametrize(
    ("env", "message"),
    [("CartPole-v1", "pygame"), (f"{__name__}:NoRenderEnv", "does not render frames")],
)
def test_render_failure_names_cause(env, message, cli, monkeypatch):
    named = "--set", f"env.id={env}"
    cli("train", "cartpole-ppo", *named, "--steps", 1, "--set", "eval_episodes=1", "--out", "run")
    monkeypatch.setitem(sys.modules, "pygame", None)
    status, _, stderr = cli("render", "run", *named, "--out", "a.gif")
    assert (status, message in stderr, Path("a.gif").exists()) == (2, True, False)


@pytest.fixture
def installed_fonts(cli, monkeypatch):
    """Replace the system's fonts with the paths in the yielded list."""
    paths = []
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: paths)
    for cached_function in fonts.find_font_families, fonts._warn_missing_font:
        cached_function.cache_clear()
    Path("aisles.csv").write_text("from,to\n입고,倉庫\n倉庫,ドア\n", encoding="utf-8")
    yield paths
    fonts.find_font_families.cache_clear()


def write_font(path, letters):
    """Write a font in which each character of `letters` is a solid square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in (0, 900), (900, 900), (900, 0):
        pen.lineTo(corner)
    pen.closePath()
    font = FontBuilder(1000, isTTF=True)
    font.setupGlyphOrder([".notdef", "square"])
    font.setupCharacterMap(dict.fromkeys(map(ord, letters), "square"))
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    font.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    font.setupHorizontalHeader(ascent=900, descent=-100)
    names = ("familyName", "fullName", "psName")
    font.setupNameTable(dict.fromkeys(names, path.stem) | {"styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)
    return str(path)


ROUTE = "route", "aisles.csv", "--from", "입고", "--to", "ドア", "--picture"


@pytest.mark.filterwarnings("error:Glyph")
def test_labels_use_fallback_fonts(cli, installed_fonts, tmp_path):
    installed_fonts += [
        write_font(tmp_path / "Hangul.ttf", "입고"),
        write_font(tmp_path / "Kanji.ttf", "倉庫ドア"),
    ]
    status, _, stderr = cli(*ROUTE, "route.png")
    assert (status, stderr) == (0, "")
    figure = Figure()
    figure.subplots().bar(["입고", "倉庫"], [1, 2])
    pdf = to_pdf(figure)
    assert (b"Hangul" in pdf, b"Kanji" in pdf) == (True, True)
    figure = Figure((1, 1), dpi=100)
    figure.text(0.1, 0.1, "입", size=36)
    assert (to_rgb(figure) == 0).all(2).sum() == pytest.approx(45**2, rel=0.1)


def test_missing_font_warns_once(cli, installed_fonts, recwarn):
    stderr = cli(*ROUTE, "route.png").err + cli(*ROUTE, "route.pdf").err
    assert (len(stderr.splitlines()), "apt install fonts-" in stderr) == (1, True)
    assert not [each for each in recwarn if "Glyph" in str(each.message)]


def test_teleoperation_discards_cancelled_episode(cli, monkeypatch, tmp_path):
    pygame = teleoperation.pygame

    def make_key_down(key):
        return pygame.event.Event(pygame.KEYDOWN, key=key)

    def make_key_up(key):
        return pygame.event.Event(pygame.KEYUP, key=key)

    def make_axis_motion(axis, value):
        return pygame.event.Event(pygame.JOYAXISMOTION, axis=axis, value=value)

    ticks = [
        *(
            [],
            [make_key_down(pygame.K_LEFT), make_key_up(pygame.K_LEFT)],
            [make_key_down(pygame.K_BACKSPACE), make_key_up(pygame.K_BACKSPACE)],
        ),
        *(
            [],
            [make_key_down(pygame.K_RIGHT)],
            [make_key_down(pygame.K_w), make_key_down(pygame.K_LSHIFT)],
        ),
        [make_key_up(pygame.K_RIGHT), make_key_up(pygame.K_w), make_key_up(pygame.K_LSHIFT)],
        *(
            [make_axis_motion(0, 0.05), make_axis_motion(1, 0.55)],
            [],
            [make_key_down(pygame.K_ESCAPE)],
        ),
    ]
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(pygame.event, "get", iter(ticks).__next__)
    flags = "--human", "--set", "env.max_episode_steps=4", "--out", "d", "--json"
    assert cli("demos", "record", *flags).json["episodes"] == 1
    (episode,) = Demonstrations.load(tmp_path / "d").episodes
    np.testing.assert_allclose(
        episode.actions, [[1, 0], [0.3, 0.3], [0.3, 0.3], [0, -0.5]], atol=1e-6
    )
    assert train_tiny(tmp_path / "run", overrides={"gail.demos": tmp_path / "d"}).steps == 2048


def test_teleoperation_requires_display(cli, monkeypatch):
    for name in "DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER":
        monkeypatch.delenv(name, raising=False)
    status, _, message = cli("demos", "record", "--human", "--out", "d")
    assert (status, "needs a display" in message) == (2, True)


@pytest.mark.skipif(not all(map(shutil.which, ("Xvfb", "xdotool"))), reason="no virtual screen")
def test_teleoperation_reads_keys_under_xvfb(tmp_path):
    screen = [
        "Xvfb",
        "-displayfd",
        "1",
        "-noreset",
        "-nolisten",
        "tcp",
        "-screen",
        "0",
        "800x800x24",
    ]
    with subprocess.Popen(screen, stdout=subprocess.PIPE, text=True) as server:
        environment = os.environ | {"DISPLAY": f":{server.stdout.readline().strip()}"}

        def run_xdotool(*arguments):
            subprocess.run(["xdotool", *arguments], env=environment, check=True, timeout=60)

        flags = "--human", "--episodes", "2", *SHORT, "--out", tmp_path / "d"
        command = [Path(sys.executable).with_name("rlkit"), "demos", "record", *flags]
        process = subprocess.Popen(command, env=environment)
        try:
            # With no window manager, keys go to the window under the pointer, once it is there.
            deadline = time.monotonic() + 60
            while not (tmp_path / "d").exists():
                assert process.poll() is None
                assert time.monotonic() < deadline
                run_xdotool("mousemove", "400", "400", "keyup", "Up", "keydown", "Up")
                time.sleep(0.2)
            run_xdotool("keyup", "Up", "keydown", "a")
            assert process.wait(60) == 0
        finally:
            process.kill()
            server.terminate()
    first, second = Demonstrations.load(tmp_path / "d").episodes
    assert first.actions.sum(0).tolist() in ([0, count] for count in range(9, 13))
    assert second.actions[-1].tolist() == [-1, 0]
