"""Updates in float32 and bfloat16.

These tests bypass `resolve_precision`, so torch emulates bfloat16 on a CPU that lacks it.
"""

from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import example, given
from hypothesis import strategies as st

from rlkit.agents import compute
from rlkit.agents.nn import layers
from rlkit.agents.ppo.algorithm import PPO
from rlkit.agents.ppo.settings import PPOSettings
from rlkit.runner.loop.setup import set_up_training
from rlkit.runner.recipe.loading import list_builtin_recipes, load_recipe
from tests.support import user_components
from tests.support.noise import BOX, NUM_ENVS, STEPS, make_noise_env
from tests.support.user_components import get_import_path

SMALL_AGENT = {"num_envs": 2, "batch_size": 16}
SMALL_OFF_POLICY = SMALL_AGENT | {"learning_starts": 16, "buffer_size": 64, "train_freq": 1}
SMALL_AGENTS = {
    "ppo": SMALL_AGENT | {"n_steps": 16, "n_epochs": 1},
    "dqn": SMALL_OFF_POLICY | {"gradient_steps": 1},
    "sac": SMALL_OFF_POLICY,
}


@pytest.mark.parametrize("name", list_builtin_recipes())
def test_builtin_recipe_updates_in_each_precision(name, monkeypatch):
    monkeypatch.setattr("rlkit.agents.devices.resolve_precision", lambda precision, *_: precision)
    recipe = load_recipe(name)
    overrides = {"device": "cpu", "threads": 1, "curriculum": None}
    overrides |= {"agent": SMALL_AGENTS.get(recipe.agent.algorithm, {})}
    for section in recipe.get_demo_sources():
        overrides |= {f"{section}.demo_episodes": 1, f"{section}.batch_size": 64}
    if "cloning" in recipe.get_demo_sources():
        overrides["cloning.epochs"] = 1
    results = []
    for precision in sorted({"float32", "bfloat16"}.intersection(recipe.agent.precisions)):
        with set_up_training(load_recipe(name, overrides | {"precision": precision})) as setup:
            before = setup.learner.make_policy_checkpoint().arrays
            setup.learner.warm_start()
            # A Q-table changes only after the first nonzero reward.
            setup.learner.learn(32 if overrides["agent"] else 5000)
            after = setup.learner.make_policy_checkpoint().arrays
        assert all(np.isfinite(array).all() for array in after.values())
        assert any((after[key] != before[key]).any() for key in before)
        results.append(np.concatenate([array.ravel() for array in after.values()]))
    # The compiled product keeps layers as narrow as `crane-quick`'s in float32.
    if len(results) == 2 and name != "crane-quick":
        assert (results[0] != results[1]).any()


WIDTHS = st.sampled_from([[], [16], [64, 72]])


@given(
    action_space=st.sampled_from([BOX, spaces.Discrete(3)]),
    net_arch=WIDTHS | st.fixed_dictionaries({"pi": WIDTHS, "vf": WIDTHS}),
    options=st.fixed_dictionaries(
        {},
        optional={
            "activation": st.sampled_from(["relu", "silu"]),
            "features": st.just(get_import_path(user_components.TiedWeightsExtractor)),
            "losses": st.just(get_import_path(user_components.compute_loss_from_batch)),
            "recurrent": st.booleans(),
            "shared_trunk": st.booleans(),
            "normalize_observations": st.booleans(),
        },
    ),
)
@example(
    BOX, {"pi": [], "vf": [16]}, {"features": get_import_path(user_components.TiedWeightsExtractor)}
)
@example(
    BOX, {"pi": [16], "vf": []}, {"features": get_import_path(user_components.TiedWeightsExtractor)}
)
def test_bfloat16_gradient_matches_float32_for_any_architecture(action_space, net_arch, options):
    if isinstance(net_arch, dict):
        options = options | {"shared_trunk": False}
    size = NUM_ENVS * STEPS
    settings = PPOSettings(n_steps=STEPS, batch_size=size, n_epochs=1, net_arch=net_arch, **options)

    def compute_gradient(precision):
        model = PPO(make_noise_env(action_space), settings, 0, precision)
        return model.learn(size).policy.weights.gradient

    expected = compute_gradient("float32")
    # Without the compiled product, bfloat16 layers use torch's tensors.
    for is_compiled in {False, layers.HAS_FAST_BFLOAT16}:
        with mock.patch.object(layers, "HAS_FAST_BFLOAT16", is_compiled):
            assert torch.cosine_similarity(compute_gradient("bfloat16"), expected, dim=0) > 0.99


@pytest.mark.parametrize(
    ("cpu", "product_size", "expected"),
    [
        ("zen5", 64 * 64 * 64, "float32"),
        ("zen5", 64 * 256 * 256, "bfloat16"),
        ("amx", 64 * 256 * 256, "float32"),
        ("amx", 256 * 256 * 256, "bfloat16"),
        ("avx512", 2**30, "float32"),
        ("avx2", 2**30, "float32"),
    ],
)
def test_auto_precision_depends_on_cpu_and_product_size(cpu, product_size, expected, monkeypatch):
    monkeypatch.setattr(compute, "has_onednn_bfloat16", lambda: cpu != "avx2")
    monkeypatch.setattr(compute, "HAS_FAST_BFLOAT16", cpu == "zen5")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": cpu == "amx"})
    assert compute.resolve_precision("auto", "cpu", product_size) == expected
    assert compute.resolve_precision("float32", "cpu", product_size) == "float32"
