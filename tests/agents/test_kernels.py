"""Compiled kernels and `FlatAdam`, compared with NumPy and torch."""

import numpy as np
import pytest
import torch
from torch import nn

from rlkit.agents.nn import layers
from rlkit.agents.nn.adam import FlatAdam
from rlkit.agents.nn.flat_parameters import FlatParameters
from rlkit.agents.nn.kernels import apply_elu, apply_tanh, find_nonzero_indices
from rlkit.errors import InputError


def test_tanh_matches_numpy_within_rounding():
    values = np.float32([*np.linspace(-12, 12, 200_001), 1e-20, np.inf, -np.inf, np.nan])
    apply_tanh(actual := values.copy())
    np.testing.assert_allclose(actual, np.tanh(values.astype(float)), rtol=5e-7)


def test_elu_and_its_gradient_match_torch():
    values = np.float32([*np.linspace(-40, 40, 200_001), np.inf, -np.inf, np.nan])
    apply_elu(actual := values.copy())
    np.testing.assert_allclose(actual, nn.ELU()(torch.tensor(values).double()), atol=3e-7)

    torch.manual_seed(0)
    linear, inputs = nn.Linear(20, 30), (3 * torch.randn(9, 20)).requires_grad_()
    dense = layers.Dense([linear], "elu", FlatParameters(linear, "cpu").get_view)
    dense(inputs.detach().numpy())
    nn.ELU()(linear(inputs)).sum().backward()
    np.testing.assert_allclose(dense.backward(np.ones((9, 30), np.float32)), inputs.grad, atol=1e-5)


def test_flat_adam_matches_torch_and_flushes_denormals():
    torch.manual_seed(0)
    actual, expected = nn.Linear(5, 1, bias=False), nn.Linear(5, 1, bias=False)
    expected.load_state_dict(actual.state_dict())
    weights = FlatParameters(actual, "cpu")
    adam, reference = (
        FlatAdam(weights, 1.5, eps=1e-5),
        torch.optim.Adam(expected.parameters(), 0.01, eps=1e-5),
    )
    adam.set_learning_rate(0.01)
    for step in range(1000):
        gradient = torch.randn(1, 5) * torch.tensor([1, 1, 1e-3, 1e-6, step == 0])
        weights.gradient[:], expected.weight.grad = gradient, gradient
        adam.apply_gradient()
        nn.utils.clip_grad_norm_(expected.parameters(), 1.5)
        reference.step()
    torch.testing.assert_close(actual.weight, expected.weight)
    assert adam.exp_avg[4] == 0


@pytest.mark.parametrize(("rows", "columns"), [(1, 0.3), (0.4, 1), (0.5, 0.5), (0, 0), (1, 1)])
def test_sparse_backward_matches_autograd(rows, columns):
    torch.manual_seed(0)
    linear, inputs = nn.Linear(250, 300), torch.randn(70, 250, requires_grad=True)
    linear.bias.data[torch.rand(300) >= columns] = -100
    weights = FlatParameters(linear, "cpu")
    weights.gradient[:] = np.nan
    values = torch.randn(70, 300) * (torch.rand(70, 1) < rows)
    dense = layers.Dense([linear], "relu", weights.get_view)
    dense(inputs.detach().numpy())
    grad_inputs = dense.backward(gradient := values.numpy().copy())

    kept_rows, kept_columns = find_nonzero_indices(gradient)
    assert len(kept_rows) <= 70 * (rows + 0.2)
    assert len(kept_columns) <= 300 * (columns + 0.15)
    linear(inputs).relu().backward(values)
    np.testing.assert_allclose(grad_inputs, inputs.grad, atol=1e-5)
    for weight in linear.parameters():
        np.testing.assert_allclose(weights.get_view([weight]).gradient, weight.grad, atol=1e-4)


def train_linear(module, optimizer, step_count):
    for _ in range(step_count):
        optimizer.zero_grad()
        module(torch.eye(3)).square().sum().backward()
        optimizer.step()


def test_flat_adam_exchanges_state_dict_with_torch_adam():
    torch.manual_seed(0)
    expected, actual = nn.Linear(3, 2), nn.Linear(3, 2)
    actual.load_state_dict(expected.state_dict())
    reference = torch.optim.Adam(expected.parameters(), 0.1, betas=(0.5, 0.7), eps=1e-3)
    optimizer = FlatAdam(FlatParameters(actual, "cpu", ["bias", "weight"]), 1e-9, eps=1e-8)
    optimizer.load_state_dict(reference.state_dict())
    train_linear(expected, reference, 9)

    train_linear(actual, optimizer, 3)
    torch_optimizer = torch.optim.Adam(actual.parameters())
    torch_optimizer.load_state_dict(optimizer.state_dict())
    train_linear(actual, torch_optimizer, 3)
    optimizer.load_state_dict(torch_optimizer.state_dict())
    train_linear(actual, optimizer, 3)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_flat_adam_rejects_weight_decay():
    optimizer = FlatAdam(FlatParameters(nn.Linear(3, 2), "cpu"), 1, eps=1e-8)
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(InputError, match=r"\['weight_decay'\] = 0.1 is not supported"):
        optimizer.set_learning_rate(0.1)
