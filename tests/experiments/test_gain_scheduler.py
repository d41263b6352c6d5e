"""`crane-robust`'s extractor has the crane's symmetries, and exports."""

import numpy as np
import onnxruntime
import pytest
import torch

import rlkit
from rlkit.errors import InputError
from rlkit.experiments.tools.gain_scheduler import GainScheduler
from rlkit.registry import make_batched

SHORT = {"steps": 64, "eval_episodes": 1, "env.max_episode_steps": 9}
SHORT |= {"agent.num_envs": 2, "agent.n_steps": 16, "agent.batch_size": 32}


def test_feedback_is_odd_symmetric_across_drives_and_zero_at_rest():
    env = make_batched("crane", 1, observation="state", commands_seen=3)
    names, extractor = env.observation_names, GainScheduler(env.observation_space)
    observations = torch.randn(20, len(names), generator=torch.Generator().manual_seed(0))
    x, y, rest = extractor(observations).split([8, 8, 64], 1)

    is_signed = torch.tensor([not n.startswith(("swing", "log", "hoist")) for n in names])
    is_x = torch.tensor(["_x" in name for name in names])
    mirrored = extractor(torch.where(is_signed & is_x, -observations, observations))
    torch.testing.assert_close(mirrored, torch.cat([-x, y, rest], 1))
    swapped_names = [n.replace("_x", "_y") if "_x" in n else n.replace("_y", "_x") for n in names]
    swapped = extractor(observations[:, [names.index(name) for name in swapped_names]])
    torch.testing.assert_close(swapped, torch.cat([y, x, rest], 1))
    assert x.abs().mean() > 0.1
    assert not extractor(observations * ~is_signed)[:, :16].any()


def test_extra_columns_load_without_trust_and_export(tmp_path):
    overrides = SHORT | {"env.commands_seen": 4}
    run = rlkit.train("crane-robust", out=tmp_path / "run", overrides=overrides, progress=False)
    observations = np.random.default_rng(0).normal(size=(5, 32)).astype("f4")
    session = onnxruntime.InferenceSession(rlkit.export(run, tmp_path / "policy.onnx"))
    expected = rlkit.load(run).predict(observations, deterministic=True)[0]
    np.testing.assert_allclose(
        session.run(None, {"observation": observations})[0], expected, atol=1e-5
    )


@pytest.mark.parametrize("override", [{"env.commands_seen": 1}, {"env.observation": "history"}])
def test_incompatible_observation_raises(override, tmp_path):
    with pytest.raises(InputError, match=r'agent\.features = "flat"'):
        rlkit.train("crane-robust", out=tmp_path, overrides=SHORT | override, progress=False)
