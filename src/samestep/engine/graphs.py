"""CUDA graphs, which launch a step's kernels at once. They are the same kernels, so no bit changes."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from samestep.engine.reducer import Compute, Reducer
from samestep.engine.tensors import to_device
from samestep.mesh import hardware

T = TypeVar("T")
REGISTERS_GENERATORS = torch.__version__ < "2.14"  # later versions find them during the capture


def can_capture(device: torch.device) -> bool:
    """Whether this device has graphs and streams."""
    return device.type == "cuda"


class Graph(Generic[T]):
    """Runs `function` at the first call, which compiles its kernels, captures it at the second, and then replays it.

    It must keep its inputs at fixed addresses. Each replay overwrites the tensors that the last one returned,
    and draws from `generators` as they stand then.
    """

    def __init__(self, function: Callable[[], T], generators: Sequence[torch.Generator] = ()) -> None:
        self._function, self._generators = function, generators
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._captured = False

    def __call__(self) -> T:
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = self._function()
            torch.cuda.current_stream().wait_stream(self._stream)
            for generator in self._generators:
                if REGISTERS_GENERATORS and generator.get_offset():  # it was drawn from
                    self._graph.register_generator_state(generator)
            return result
        if not self._captured:
            # Other threads, such as a checkpoint's writer, may go on using the GPU.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._result = self._function()
            self._captured = True
        self._graph.replay()
        return self._result


class GraphedMicroBatches:
    """All of a rank's micro-batches and their sum, as one graph."""

    def __init__(self, reducer: Reducer, compute: Compute) -> None:
        """While this is `running`, `compute` must `take` its micro-batch from here."""
        self._reducer, self._compute, self._device = reducer, compute, reducer.mesh.device
        self._batches: dict[int, Any] = {}
        # A generator each, since a graph cannot seed one between micro-batches.
        self._generators = {index: hardware.new_generator(self._device) for index in reducer.mine}
        self.running = False
        self.run = Graph(self._accumulate, list(self._generators.values()))

    def load(self, index: int, batch: Any, seed: int) -> bool:
        """Set one micro-batch of the next `run`. Returns False if its tensors' shapes are not the graph's."""
        self._generators[index].manual_seed(seed)
        if index not in self._batches:
            self._batches[index] = to_device(batch, self._device)
            return True
        new, static = _tensors_in(batch), _tensors_in(self._batches[index])
        if [tensor.shape for tensor in new] != [tensor.shape for tensor in static]:
            return False
        for source, target in zip(new, static, strict=True):
            hardware.upload(source, target)
        return True

    def take(self, index: int) -> Any:
        hardware.generator(self._device).graphsafe_set_state(self._generators[index])
        return self._batches[index]

    def _accumulate(self) -> None:
        original = hardware.generator(self._device).graphsafe_get_state()
        self.running = True
        self._reducer.accumulate(self._compute)
        self.running = False
        hardware.generator(self._device).graphsafe_set_state(original)


def _tensors_in(batch: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
