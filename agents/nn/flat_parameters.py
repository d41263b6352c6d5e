"""A network's parameters as one vector, so that an optimizer step is a single call."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlkit.agents.nn.array_ops import ArrayOrTensor, view_as_array


class Weight(NamedTuple):
    value: ArrayOrTensor
    gradient: ArrayOrTensor


# Maps adjacent parameters and a precision to those parameters concatenated along axis 0.
View = Callable[[Sequence[Tensor], str], Weight]


def view_for_autograd(parameters: Sequence[Tensor], precision: str) -> Weight:
    """Return a float32 `View` for autograd and torch's exporter. It has no gradient buffer."""
    return Weight(torch.cat(list(parameters)), torch.empty(0))


def sort_parameter_names(module: nn.Module) -> list[str]:
    """Order parameter names so that the heads' matrices are adjacent, and so are their biases.

    Matrices come first and `log_std` last. With the usual widths, each layer then starts on a
    16-byte boundary, without which bfloat16 matrix products take a slow path on a GPU.
    """

    def get_sort_key(name: str) -> tuple[bool, str]:
        suffix = name.rpartition(".")[2]
        return suffix != "log_std", suffix

    return sorted(dict(module.named_parameters()), key=get_sort_key, reverse=True)


class _ParameterLink(NamedTuple):
    # The owning module's `_parameters`, and the key in it.
    registry: dict[str, Tensor]
    key: str
    parameter: Tensor
    view: Tensor


class FlatParameters:
    """Move a module's parameters into `vector`, in the order of `names` (default: the module's)."""

    def __init__(self, module: nn.Module, device: str, names: Sequence[str] = ()) -> None:
        original = dict(module.to(device).named_parameters())
        names = names or list(original)
        self.vector = torch.cat([original[name].detach().flatten() for name in names])
        self.gradient = torch.zeros_like(self.vector)
        self._bfloat16_copy: Tensor | None = None
        sizes = [original[name].numel() for name in names]
        slices = zip(names, self.vector.split_with_sizes(sizes), strict=True)
        views = {name: values.view(original[name].shape) for name, values in slices}
        first_names = {parameter: name for name, parameter in original.items()}
        aliases = list(module.named_parameters(remove_duplicate=False))
        module.load_state_dict(views, strict=False, assign=True)
        # Assignment unties tied parameters.
        for alias, parameter in aliases:
            owner, _, key = alias.rpartition(".")
            setattr(module.get_submodule(owner), key, module.get_parameter(first_names[parameter]))
        self.parameters: list[Tensor] = list(module.parameters())
        self._offsets: dict[Tensor, int] = {}
        self._links: list[_ParameterLink] = []
        for name, offset in zip(names, accumulate(sizes, initial=0), strict=False):
            owner, _, key = name.rpartition(".")
            parameter, submodule = module.get_parameter(name), module.get_submodule(owner)
            self._offsets[parameter] = offset
            registry = vars(submodule)["_parameters"]
            self._links.append(_ParameterLink(registry, key, parameter, views[name]))

    def relink_parameters(self) -> None:
        """Copy each parameter whose storage was replaced into `vector`, and make it a view again.

        torch replaces storage in `to`, `load_state_dict(assign=True)` and `vector_to_parameters`.
        """
        for registry, key, parameter, view in self._links:
            if registry[key].data_ptr() != view.data_ptr():
                view.copy_(registry[key].detach())
                registry[key], parameter.data = parameter, view

    def get_slice(self, vector: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """Return the slice for adjacent `parameters` of any `vector` with this layout."""
        start, shape = self._offsets[parameters[0]], parameters[0].shape
        size = sum(parameter.numel() for parameter in parameters)
        return vector[start : start + size].view((-1, *shape[1:]) if shape else ())

    def get_gradient_views(self, module: nn.Module) -> dict[Tensor, Tensor]:
        """Map each trainable parameter of `module` to its slice of `gradient`."""
        trainable = (parameter for parameter in module.parameters() if parameter.requires_grad)
        return {parameter: self.get_slice(self.gradient, [parameter]) for parameter in trainable}

    def get_view(self, parameters: Sequence[Tensor], precision: str = "float32") -> Weight:
        """Return a live `View`. In bfloat16 it is as of the last `update_bfloat16_copy`."""
        vector = self.vector
        if precision == "bfloat16":
            if self._bfloat16_copy is None:
                self._bfloat16_copy = vector.bfloat16()
            vector = self._bfloat16_copy
        value, gradient = (self.get_slice(source, parameters) for source in (vector, self.gradient))
        return Weight(view_as_array(value), view_as_array(gradient))

    def update_bfloat16_copy(self) -> None:
        if self._bfloat16_copy is not None:
            self._bfloat16_copy.copy_(self.vector)
