"""CUDA graphs, which launch all kernels of an inference or gradient step in one call."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# As in torch's guide to CUDA graphs: libraries initialize lazily during the first calls.
_WARM_UP_CALLS = 3
# Each graph has its own memory pool.
_MAX_GRAPHS = 32


def wrap_in_cuda_graph[Inputs, Outputs](
    step: Callable[[Inputs], Outputs], device: torch.device
) -> Callable[[Inputs], Outputs]:
    """Return `step` itself unless `device` is a GPU.

    `step` must take and return tensors or nested tuples of them, and must not synchronize.
    """
    return _GraphedStep(step) if device.type == "cuda" else step


class _CapturedGraph[Outputs](NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Outputs


class _GraphedStep[Inputs, Outputs]:
    """Capture and replay one graph per combination of input shapes."""

    def __init__(self, step: Callable[[Inputs], Outputs]) -> None:
        self._step = step
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._call_counts: Counter[tuple[torch.Size, ...]] = Counter()
        self._graphs: dict[tuple[torch.Size, ...], _CapturedGraph[Outputs]] = {}

    def __call__(self, batch: Inputs) -> Outputs:
        tensors = _list_tensors(batch)
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self._graphs:
            self._call_counts[shapes] += 1
            if self._call_counts[shapes] <= _WARM_UP_CALLS or len(self._graphs) == _MAX_GRAPHS:
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    outputs = self._step(batch)
                torch.cuda.current_stream().wait_stream(self._stream)
                return _clone_tensors(outputs)
            graph, inputs = torch.cuda.CUDAGraph(), _clone_tensors(batch)
            # Capturing records the kernels without running them.
            with _disable_garbage_collection(), torch.cuda.graph(graph, stream=self._stream):
                outputs = self._step(inputs)
            self._graphs[shapes] = _CapturedGraph(graph, _list_tensors(inputs), outputs)
        captured = self._graphs[shapes]
        torch._foreach_copy_(captured.inputs, tensors)
        captured.graph.replay()
        return _clone_tensors(captured.outputs)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Collect now and not during capture, which freeing an earlier run's graph would abort."""
    gc.collect()
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _list_tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _clone_tensors[Tree](tree: Tree) -> Tree:
    clone: Tree = tree_map_only(Tensor, torch.clone, tree)
    return clone
