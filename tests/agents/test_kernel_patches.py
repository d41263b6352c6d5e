"""Patched kernels under autograd, compared with torch's."""

import copy

import pytest
import torch
from torch import nn

from rlkit.agents.autograd.kernel_patches import enable_fused_optimizer, patch_module_kernels


class ViewAfterConv(nn.Module):
    """Calls `view` on a convolution's output, which requires the contiguous memory format."""

    def __init__(self):
        super().__init__()
        self.cnn, self.head = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), nn.Linear(144, 2)

    def forward(self, images):
        return self.head(self.cnn(images).view(len(images), -1))


NETWORKS = {
    "dense": lambda: nn.Sequential(nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 2, bias=False)),
    "in place": lambda: nn.Sequential(nn.Linear(8, 9), nn.ReLU(True), nn.Flatten(), nn.Tanh()),
    "cnn": lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 2)),
    "viewing": ViewAfterConv,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_patched_kernels_match_torch_through_second_order_gradients(name, monkeypatch):
    monkeypatch.setattr("rlkit.agents.autograd.kernel_patches.ONEDNN_MIN_PRODUCT", 1)
    torch.manual_seed(0)
    reference, inputs = NETWORKS[name](), torch.randn(5, 3, 8, 8, requires_grad=True)
    patch_module_kernels(original := copy.deepcopy(reference))
    # A deep copy must use its own parameters.
    patched = copy.deepcopy(original)
    assert any("forward" in vars(module) for module in patched.modules())
    optimizers = [
        torch.optim.Adam(module.parameters(), 0.01, eps=1e-4) for module in (reference, patched)
    ]
    enable_fused_optimizer(optimizers[1])
    assert optimizers[1].param_groups[0]["fused"]
    for _ in range(3):
        for network, optimizer in zip((reference, patched), optimizers, strict=True):
            optimizer.zero_grad()
            outputs = network(inputs)
            (grad_inputs,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
            (outputs.square().mean() + grad_inputs.square().mean()).backward()
            optimizer.step()
    torch.testing.assert_close(patched.state_dict(), reference.state_dict())
    torch.testing.assert_close(patched(inputs), reference(inputs))
