"""Train on a simulated GPU and compare with the CPU. This is a script because it modifies torch.

A simulated tensor wraps a CPU tensor. As on CUDA, it cannot be mixed with CPU tensors or read as a
NumPy array. As in a CUDA graph, a graphed step cannot transfer data. This checks those rules and
the numerical results. It runs no CUDA kernel and no graph.
"""

import numpy as np
import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

DEVICE, aten = "simulated", torch.ops.aten
_setup_privateuseone_for_python_backend(DEVICE)
torch.simulated.get_amp_supported_dtype = lambda: [torch.bfloat16]
TRANSFERS = aten._to_copy.default, aten.copy_.default
INDEXING = (
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl_.default,
)
# The rollout's statistics, the losses, the value variances, a count and two reads of `log_std`.
MAX_READS_PER_UPDATE = 6
in_graph = False
# The operations so far that would wait for the device or copy from the host.
synchronizations = []


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        layout = {"strides": cpu_tensor.stride(), "storage_offset": cpu_tensor.storage_offset()}
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, cpu_tensor.shape, **layout, dtype=cpu_tensor.dtype, device=f"{DEVICE}:0"
        )
        wrapper.cpu_tensor = cpu_tensor
        return wrapper

    def numpy(self, force=False):
        assert force, "numpy() of a tensor on the device"
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [tensor for tensor in tree_leaves((args, kwargs)) if torch.is_tensor(tensor)]
        mixes_devices = any(not isinstance(tensor, cls) and tensor.ndim for tensor in tensors)
        leaves_device = getattr(kwargs.get("device"), "type", DEVICE) != DEVICE
        assert not mixes_devices or operator in TRANSFERS + INDEXING, f"{operator} mixes devices"
        synchronizes = (
            mixes_devices
            or leaves_device
            or operator in (aten._local_scalar_dense.default, aten.nonzero.default)
        )
        assert not (in_graph and synchronizes), f"{operator} synchronizes inside a graph"
        if synchronizes:
            synchronizations.append("read" if operator is not aten.copy_.default else "copy")
        cpu_args, cpu_kwargs = tree_map_only(cls, lambda tensor: tensor.cpu_tensor, (args, kwargs))
        result = operator(
            *cpu_args, **cpu_kwargs | ({"device": "cpu"} if "device" in kwargs else {})
        )
        if leaves_device:
            return result
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0] if result is not None else None)
        return return_and_correct_aliasing(
            operator, args, kwargs, tree_map_only(torch.Tensor, cls, result)
        )


def compute_lstm_cell(input_gates, hidden_gates, cell, input_bias, hidden_bias):
    gates = input_gates + hidden_gates + input_bias + hidden_bias
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, cell


kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
kernels.impl(
    "empty.memory_format",
    lambda size, dtype=None, **_: SimulatedTensor(torch.empty(size, dtype=dtype)),
)
kernels.impl(
    "empty_strided",
    lambda size, stride, dtype=None, **_: SimulatedTensor(
        torch.empty_strided(size, stride, dtype=dtype)
    ),
)
kernels.impl(
    "_copy_from",
    lambda source, target, *_: (
        getattr(target, "cpu_tensor", target).copy_(getattr(source, "cpu_tensor", source)),
        target,
    )[1],
)
composites = torch.library.Library("aten", "IMPL", "AutogradPrivateUse1")
composites.impl("_thnn_fused_lstm_cell", compute_lstm_cell)


def wrap_in_simulated_graph(step, device):
    def run_in_graph(batch):
        global in_graph
        in_graph = device.type == DEVICE
        try:
            return step(batch)
        finally:
            in_graph = False

    return run_in_graph


def check_tensor_run(name):
    """Check that no step transfers data, and that an update's reads do not grow with its steps."""
    from tests.support.devices import assert_policies_close, build_tensor_learner

    read_counts = []
    for n_steps in 8, 24:
        learners = [
            build_tensor_learner(device, name, {"agent.n_steps": n_steps})
            for device in ("cpu", DEVICE)
        ]
        counts_at_steps = record_synchronization_counts(learners[1].model.env.core)
        for learner in learners:
            with learner.start_training(999):
                for _ in range(2):
                    synchronizations.clear()
                    counts_at_steps.clear()
                    learner.collect(999)
                    learner.update()
        assert len(counts_at_steps) == 2 * n_steps
        assert len(set(counts_at_steps)) == 1, counts_at_steps
        read_counts.append(synchronizations.count("read"))
        rollout = learners[1].model.rollout
        fields = *rollout.observations, rollout.actions, rollout.values, rollout.next_values
        assert all(isinstance(field, SimulatedTensor) for field in fields)
        assert_policies_close(*learners)
        expected, actual = ([each.rows for each in learner.pop_episodes()] for learner in learners)
        np.testing.assert_array_equal(np.concatenate(actual), np.concatenate(expected))
        expected, actual = (learner.pop_metrics() for learner in learners)
        np.testing.assert_allclose(
            [actual[k] for k in expected], [*expected.values()], atol=1e-3, rtol=1e-3
        )
    assert 0 < read_counts[0] == read_counts[1] <= MAX_READS_PER_UPDATE, read_counts


def record_synchronization_counts(env):
    """Return a list that receives the synchronization count before and after each step."""
    counts, step_on_device = [], env.step_on_device

    def record_step(actions):
        counts.append(len(synchronizations))
        step = step_on_device(actions)
        counts.append(len(synchronizations))
        return step

    env.step_on_device = record_step
    return counts


def main():
    torch.set_num_threads(1)
    from rlkit.agents.nn import cuda_graphs

    cuda_graphs.wrap_in_cuda_graph = wrap_in_simulated_graph
    from tests.support.devices import (
        SHORT_RUNS,
        TENSOR_RUNS,
        assert_policies_close,
        build_learner_on_device,
    )

    for name in SHORT_RUNS:
        learners = [build_learner_on_device(device, name) for device in ("cpu", DEVICE)]
        for learner in learners:
            learner.warm_start()
            learner.learn(128)
        assert any(
            isinstance(tensor, SimulatedTensor)
            for tensor in learners[1].model.policy.state_dict().values()
        )
        # Resume each device's checkpoint on the other device.
        resumed = [build_learner_on_device(device, name) for device in (DEVICE, "cpu")]
        for learner, other in zip(resumed, learners, strict=True):
            assert learner.restore(other.make_checkpoint()).episodes_restored
            learner.learn(192)
        assert_policies_close(*learners)
        assert_policies_close(*resumed)
        space = learners[1].policy.observation_space
        assert np.isfinite(learners[1].policy.predict(space.sample())[0]).all()
        print(name)
    for name in TENSOR_RUNS:
        check_tensor_run(name)
        print(name)


if __name__ == "__main__":
    main()
