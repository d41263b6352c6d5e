import json
import sys
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from rlkit.cli.main import main
from rlkit.runner.loop import trainer
from tests.support.runs import train_tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def episode_png_cache():
    return {}


@pytest.fixture(autouse=True)
def render_each_env_once(episode_png_cache, monkeypatch):
    """Reuse a run's `episode.png` for the same environment: it is half of a minimal run's time."""
    render = trainer.render_episode_png

    def render_cached(env, policy, seeds):
        key = type(env), env.name, repr(env.observation_space), repr(env.action_space)
        if key not in episode_png_cache:
            episode_png_cache[key] = render(env, policy, seeds)
        return episode_png_cache[key]

    monkeypatch.setattr(trainer, "render_episode_png", render_cached)


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("tiny")).run


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Return a function that runs the command in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["rlkit", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command
