"""Export of a policy as one ONNX graph, from raw observations to environment actions."""

import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rlkit.agents.encoding import Encoder
from rlkit.agents.nn.array_ops import cast
from rlkit.errors import InputError, require_extra
from rlkit.policy import Policy
from rlkit.spaces import get_discrete_ranges, iter_subspaces

_HIDDEN_STATE_NAMES = "hidden", "cell"


class _ExportedPolicy(nn.Module):
    """Inputs: each observation part, any action mask, and any hidden state and episode starts."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, spaces = policy, policy.spaces
        self.networks = nn.ModuleList(m for m in vars(policy).values() if isinstance(m, nn.Module))
        self.parts = list(iter_subspaces(spaces.raw_observation))
        self.encoders = nn.ModuleList(Encoder.from_space(part) for _, part in self.parts)
        self.takes_mask = spaces.masked and spaces.state_masks is None
        self.state_masks = None
        if spaces.masked and not self.takes_mask:
            self.state_masks = torch.from_numpy(spaces.state_masks)
        self.dtype = np.dtype(spaces.action.dtype).name

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        policy, part_count = self.policy, len(self.parts)
        observations, rest = inputs[:part_count], inputs[part_count:]
        masks = None if self.state_masks is None else self.state_masks[observations[0].long()]
        if self.takes_mask:
            masks, rest = rest[0], rest[1:]
        flat = observations[0]
        if policy.spaces.structured is not None:
            pairs = zip(self.encoders, observations, strict=True)
            flat = torch.cat([encoder.encode_batch(part) for encoder, part in pairs], 1)  # type: ignore[operator]
        hidden_state = tuple(torch.where(rest[-1][:, None], 0, part) for part in rest[:-1])
        actions, hidden_state = policy.trace_actions(flat, masks, hidden_state)
        return cast(actions, self.dtype), *hidden_state  # type: ignore[arg-type]


@contextmanager
def _configure_tracing() -> Iterator[None]:
    # Argument validation branches on tensor values, which cannot be traced.
    validate_args = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"torch cannot export this policy's code to ONNX: {cause}") from error
    finally:
        Distribution.set_default_validate_args(validate_args)


def to_onnx(policy: Policy, interface: Mapping[str, object]) -> bytes:
    with require_extra("export", "Exporting to ONNX"):
        import onnxscript  # noqa: F401 (required by torch's exporter)

    module, batch = _ExportedPolicy(policy).eval(), torch.export.Dim.DYNAMIC
    # Two rows, because the exporter treats a dimension of size 1 as static.
    inputs = {
        ".".join(map(str, ("observation", *keys))): torch.tensor(np.stack([space.sample()] * 2))
        for keys, space in module.parts
    }
    if module.takes_mask:
        width = int(get_discrete_ranges(policy.action_space)[1].sum())
        inputs["action_mask"] = torch.ones(2, width, dtype=torch.bool)
    batch_axes, outputs = [0] * len(inputs), ["action"]
    if hidden_state := policy.make_initial_hidden_state(2):
        inputs |= dict(zip(_HIDDEN_STATE_NAMES, hidden_state, strict=True))
        inputs["episode_start"] = torch.zeros(2, dtype=torch.bool)
        batch_axes += [1, 1, 0]
        outputs += [f"next_{name}" for name in _HIDDEN_STATE_NAMES]

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # Run once, so that the policy's own errors are not wrapped in the exporter's report.
    with torch.no_grad():
        module(*inputs.values())
    with torch.no_grad(), _configure_tracing(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=(tuple({axis: batch} for axis in batch_axes),),
            verbose=False,
        )
    assert program
    # Remove the local source paths that the exporter records for each operator.
    for node in program.model.graph:
        node.metadata_props.clear()
    program.model.metadata_props.update(
        {key: json.dumps(value) for key, value in interface.items()}
    )
    content: bytes = program.model_proto.SerializeToString()
    return content
