"""Custom loss terms. Autograd computes their gradients, which are added to the algorithm's."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace

import torch
from torch import Tensor

from rlkit.agents.autograd.extractors import describe_output
from rlkit.agents.network_policy import NetworkPolicy
from rlkit.agents.nn.array_ops import ArrayOrTensor, convert_like
from rlkit.agents.tensor_state import describe_module_state
from rlkit.checkpoint.state_dict import capture_state, restore_state
from rlkit.errors import InputError
from rlkit.importing import convert_to_input_error, import_object
from rlkit.progress import log_message


class ExtraLosses:
    def __init__(self, policy: NetworkPolicy) -> None:
        self._policy, paths = policy, policy.settings.losses or ()
        self._functions = {path: import_object(path, "agent.losses") for path in paths}
        self.names = [path.rpartition(":")[2] for path in paths]
        if len(set(self.names)) < len(paths):
            raise InputError(
                f"agent.losses has the function names {self.names}; expected unique names, since "
                "each is logged as losses/NAME."
            )
        for path, function in self._functions.items():
            with convert_to_input_error(f"agent.losses = '{path}' must accept (policy, batch)"):
                inspect.signature(function).bind(None, None)
        self._gradients = policy.weights.get_gradient_views(policy)
        self._parameter_gradients: Sequence[Tensor | None] = ()

    def add_output_gradients(
        self,
        build_batch: Callable[..., Mapping[str, object]],
        outputs: Sequence[ArrayOrTensor],
        grad_outputs: Sequence[ArrayOrTensor],
    ) -> list[ArrayOrTensor]:
        """Evaluate the losses, add their gradients to `grad_outputs`, and return their values.

        `build_batch` takes the network's `outputs` as tensors and returns the batch's fields.
        """
        leaves = [torch.as_tensor(output).clone().requires_grad_() for output in outputs]
        with torch.enable_grad(), self._policy.streams.activate():
            batch = SimpleNamespace(**build_batch(*leaves))
            terms = [
                _to_scalar(path, f(self._policy, batch)) for path, f in self._functions.items()
            ]
            total = torch.stack(terms).sum()
        sources = [*leaves, *self._gradients]
        gradients: Sequence[Tensor | None] = [None] * len(sources)
        if total.requires_grad:
            # The extractor's backward pass needs the graph afterwards.
            gradients = torch.autograd.grad(total, sources, allow_unused=True, retain_graph=True)
        for target, gradient in zip(grad_outputs, gradients, strict=False):
            if gradient is not None:
                target += convert_like(target, gradient)
        self._parameter_gradients = gradients[len(leaves) :]
        self._is_constant = all(gradient is None for gradient in gradients)
        return [convert_like(outputs[0], term.detach()) for term in terms]

    def add_parameter_gradients(self) -> None:
        """Call this after the network's backward pass, which overwrites the flat gradient."""
        targets = self._gradients.values()
        for target, gradient in zip(targets, self._parameter_gradients, strict=True):
            if gradient is not None:
                target += gradient

    def validate_on_sample(self, compute_gradient: Callable[[], object]) -> None:
        """Run `compute_gradient` once to detect a wrong shape early, then restore the policy."""
        state = {"policy": describe_module_state(self._policy), **self._policy.describe_rng_state()}
        saved, self._is_constant = copy.deepcopy(capture_state(state)), False
        try:
            compute_gradient()
        except InputError:
            raise
        except Exception:
            # The batch is synthetic. If a real batch fails too, that error is reported.
            pass
        restore_state(state, saved)
        if self._is_constant:
            log_message("agent.losses has no gradient on a sample batch: check detach and no_grad.")


def _to_scalar(path: str, value: object) -> Tensor:
    if not (isinstance(value, Tensor) and value.numel() == 1):
        raise InputError(
            f"agent.losses = '{path}' returned {describe_output(value)}; expected a torch scalar, "
            "such as a mean."
        )
    return value.reshape(()).float()
