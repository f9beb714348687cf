"""The first half of a step: run this rank's micro-batches, and add all ranks' gradients along the tree."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from samestep.engine import noise
from samestep.engine.buffers import Buffers
from samestep.engine.callback import Callback
from samestep.engine.graphs import GraphedMicroBatches
from samestep.engine.objective import Batches, Objective
from samestep.engine.reducer import Reducer
from samestep.engine.tensors import to_device
from samestep.engine.zero1 import LocalReducer
from samestep.engine.zero2 import ShardedReducer
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import Partition
from samestep.ops.reference import Ops
from samestep.seeds import seed_of


class Accumulator:
    """All that a `Stepper` needs if its user keeps the optimizer. Call `accumulate`, and then `reducer.reduce`.

    `parameters` are in the order of `partition.computed`. `each_pass` surrounds each use of the model, for ZeRO-3.
    On a GPU, up to `streams` micro-batches run side by side, and with `graphed` all are one CUDA graph.
    """

    def __init__(
        self,
        mesh: Mesh,
        partition: Partition,
        parameters: Sequence[Tensor],
        objective: Objective[Any],
        batches: Batches[Any],
        *,
        seed: int,
        ops: Ops | None = None,
        each_pass: Callable[..., AbstractContextManager[None]] = nullcontext,
        streams: int = 1,
        graphed: bool = False,
    ) -> None:
        self.mesh, self.objective, self.batches = mesh, objective, batches
        self.seed, self.each_pass = seed, each_pass
        self.callbacks: list[Callback] = []
        self.buffers = Buffers(objective.model if objective.foreign else None)
        self._step, self._rows = 0, batches.rows(1)  # of the step that is running

        where = (mesh, partition, parameters, len(self._rows), len(objective.sums))
        self.reducer: Reducer
        if partition.zero < 2:
            self.reducer = LocalReducer(*where, objective.single_backward, ops, streams)
        else:
            self.reducer = ShardedReducer(*where, objective.single_backward, ops or Ops(), each_pass)
        self.graph = (
            GraphedMicroBatches(self.reducer, self.compute) if graphed and self.reducer.mine else None
        )

    def accumulate(self, step: int) -> None:
        """Run this rank's micro-batches of a step. On a GPU, this does not wait for them."""
        self._step, self._rows = step, self.batches.rows(step)
        self.objective.prepare(step)
        self.buffers.begin(self._rows)
        if self.graph and not all(
            self.graph.load(index, self._load(index), seed_of(self.seed, "noise", step, index))
            for index in self.reducer.mine
            if self._rows[index]
        ):
            self.graph = None  # the rows vary in length
        if self.graph:
            self.graph.run()
        else:
            self.reducer.accumulate(self.compute)

    def _load(self, index: int) -> Any:
        batch = self.batches.load(self._step, index)
        for callback in self.callbacks:
            callback.on_batch(self._step, index, batch)
        return batch

    def compute(self, index: int) -> list[Tensor | float]:
        """Leave one micro-batch's gradients with the parameters, and return its sums."""
        if not self._rows[index]:
            return [0.0] * len(self.objective.sums)
        if self.graph and self.graph.running:
            batch = self.graph.take(index)
        else:
            batch = to_device(self._load(index), self.mesh.device)
            noise.seed(self.mesh.device, self.seed, "noise", self._step, index)
        with self.buffers.rewound(index):
            sums = self.objective.gradients(batch)
        return [sums.get(name, 0.0) for name in self.objective.sums]
