"""One step: the objective makes gradients, the reducer adds them, the optimizer updates shards."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samestep.engine import noise
from samestep.engine.evaluation import Windows, rows_in_a_pass, validation_loss
from samestep.engine.graphs import Graph, GraphedMicroBatches, can_capture
from samestep.engine.module import ShardedModule
from samestep.engine.objective import Dataset, MicroBatch, Objective
from samestep.engine.reducer import Reduced, Reducer
from samestep.engine.running_hash import Checksum, as_number
from samestep.engine.weights import full_tensors
from samestep.engine.zero1 import LocalReducer
from samestep.engine.zero2 import ShardedReducer
from samestep.mesh import hardware
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import FlatShard, Partition
from samestep.mesh.shard import Shard
from samestep.ops.reference import Ops
from samestep.optim.base import HeldWeights
from samestep.optim.config import OptimConfig
from samestep.optim.update import Update
from samestep.seeds import seed_of

# Above this many weights, kernels are long enough to hide their launches, and a graph would only hold memory.
GRAPH_WEIGHTS = 1 << 28


@dataclass(frozen=True)
class StepResult:
    row: dict[str, float]  # for metrics.jsonl
    skipped: bool
    flags: list[list[float]]  # what each rank passed to `step`
    checksum: int  # of the new weights
    targets: float
    touched: list[bool]  # for each tensor, whether it had a gradient


class GradientEngine:
    """The first half of a step: runs this rank's micro-batches, and adds all ranks' gradients along the tree.

    It is all that a `Stepper` needs if its user keeps the optimizer. `parameters` are in the order of
    `partition.computed`. On a GPU, up to `streams` micro-batches run side by side.
    """

    def __init__(
        self,
        mesh: Mesh,
        partition: Partition,
        parameters: Sequence[Tensor],
        objective: Objective,
        dataset: Dataset,
        *,
        micro_batch: int,
        seed: int,
        ops: Ops | None = None,
        each_pass: Callable[..., AbstractContextManager[None]] = nullcontext,
        streams: int = 1,
    ) -> None:
        self.mesh, self.partition, self.rule, self.source = mesh, partition, objective, dataset
        self.micro_batch_rows, self.seed = micro_batch, seed
        where = (mesh, partition, parameters, -(-dataset.batch // micro_batch), len(objective.sums))
        self.reducer: Reducer
        if partition.zero < 2:
            self.reducer = LocalReducer(*where, objective.single_backward, ops, streams)
        else:
            self.reducer = ShardedReducer(*where, objective.single_backward, ops or Ops(), each_pass)
        self.started: int | None = None  # the step whose micro-batches were launched ahead of `gradient`
        self._graphed: GraphedMicroBatches | None = None
        self._stopwatch: Any = nullcontext()  # around the exchange

    def micro_batch(self, step: int, index: int) -> MicroBatch:
        """On the host."""
        start = index * self.micro_batch_rows
        rows = self.source.rows(step, start, min(start + self.micro_batch_rows, self.source.batch))
        return (
            rows
            if isinstance(rows, MicroBatch)
            else MicroBatch.of(rows, step=step, index=index, first_row=start)
        )

    def compute(self, step: int, index: int) -> list[Tensor | float]:
        """Leave one micro-batch's gradients with the parameters, and return its sums."""
        if self._graphed and self._graphed.running:
            batch = self._graphed.take(index)
        else:
            batch = self.micro_batch(step, index).to(self.mesh.device)
            noise.seed(self.mesh.device, self.seed, "noise", step, index)
        sums = self.rule.gradients(batch)
        return [sums.get(name, 0.0) for name in self.rule.sums]

    def accumulate(self, step: int) -> None:
        """Run this rank's micro-batches. `gradient` does so itself, unless this has been called."""
        if self._graphed and not all(
            self._graphed.load(self.micro_batch(step, index), seed_of(self.seed, "noise", step, index))
            for index in self.reducer.mine
        ):
            self._graphed = None  # the rows vary in length
        if self._graphed:
            self._graphed.run()
        else:
            self.reducer.accumulate(lambda index: self.compute(step, index))
        self.started = step

    def gradient(self, step: int, flags: Sequence[float] = ()) -> Reduced:
        if self.started != step:
            self.accumulate(step)
        self.started = None
        with self._stopwatch:
            return self.reducer.reduce(flags)


class Engine(GradientEngine):
    """Runs training steps on one rank. Every rank must call each method.

    Fill `sharded`, or load a checkpoint into `state`, before the first step.
    """

    def __init__(
        self,
        sharded: ShardedModule,
        objective: Objective,
        dataset: Dataset,
        *,
        ops: Ops,
        optimizer: OptimConfig,
        schedule: Callable[[int], float],
        micro_batch: int,
        seed: int,
        is_embedding: Callable[[str], bool] = lambda name: False,
        streams: int = 1,
        graphs: bool = True,
    ) -> None:
        mesh, weights, partition = sharded.mesh, sharded.weights, sharded.weights.partition
        # A graph holds no collective, so the backward pass must have none in it.
        alone = mesh.tp.size == 1 and partition.zero < 2 and len(weights.buckets) == 1
        capturable = can_capture(mesh.device) and objective.capturable and alone
        super().__init__(
            mesh,
            partition,
            weights.parameters,
            objective,
            dataset,
            micro_batch=micro_batch,
            seed=seed,
            ops=ops,
            each_pass=sharded.one_pass,
            streams=streams if capturable else 1,
        )
        self.sharded, self.weights, self.schedule = sharded, weights, schedule
        self._stopwatch = hardware.Stopwatch(mesh.device.type == "cuda" and mesh.size > 1)
        self.steps_done = 0
        self.before_update: Callable[[], None] = lambda: None  # called just before the state changes
        held = HeldWeights(mesh, partition, ops, weights.master, weights.rounded)
        self.update = Update(optimizer, held, is_embedding)
        self.checksum = Checksum(mesh, partition)

        graphs = graphs and capturable and len(weights.working) <= GRAPH_WEIGHTS
        if graphs and self.reducer.mine:
            self._graphed = GraphedMicroBatches(
                self.reducer, lambda index: self.compute(self.steps_done + 1, index)
            )
        self._update = Graph(self._apply_update) if graphs and mesh.size == 1 else self._apply_update

    def learning_rate(self, step: int) -> float:
        return self.schedule(step)

    def _apply_update(self) -> Tensor:
        totals = self._reduced.totals
        with hardware.one_thread():
            norm = self.update.apply(self._reduced.gradient, totals[0], totals[1])
            return torch.cat([norm[None], totals, self.checksum(self.weights.master)])

    def launch(self, step: int, flags: Sequence[float] = ()) -> Tensor:
        """Queue a whole step without waiting for the device. Returns its norm, its sums and its checksum."""
        self._reduced = self.gradient(step, flags)
        self.update.prepare(self.learning_rate(step), self._reduced.touched)
        self.before_update()
        figures = self._update()
        with self._stopwatch:
            self.weights.all_gather()
        return figures

    def continues_after(self, step: int) -> bool:
        """Whether the next step follows at once, so that a GPU may start on it before the host reads this one."""
        return False

    def step(self, flags: Sequence[float] = ()) -> StepResult:
        """Take the next step."""
        step = self.steps_done + 1
        figures = hardware.download(self.launch(step, flags))
        touched, everyones_flags = self._reduced.touched, self._reduced.flags
        del self._reduced  # its gradient may be memory that the activations need
        if self._graphed and self.continues_after(step):
            self.accumulate(step + 1)

        norm, *sums, high, low = figures().tolist()
        totals = dict(zip(self.rule.sums, sums, strict=True))
        skipped = not math.isfinite(norm + totals["loss"])
        if not skipped:
            self.update.count(touched)
        self.steps_done = step
        loss, lr = totals["loss"] / (totals["targets"] or 1), self.learning_rate(step)
        row = {"step": step, "loss": loss, "lr": lr, "grad_norm": norm}
        row |= self.rule.finish_step(step, totals) | ({"skipped": True} if skipped else {})
        exchange_ms = round(self._stopwatch.read() * 1e3, 3) * (self.mesh.size > 1)
        return StepResult(
            row | {"exchange_ms": exchange_ms},
            skipped,
            everyones_flags,
            as_number([high, low]),
            totals["targets"],
            touched,
        )

    def mean_loss(self, windows: Windows, limit: int = 0) -> float:
        """Over all of `windows`, or `limit` evenly spaced ones, without noise."""
        rows = rows_in_a_pass(self.micro_batch_rows * windows.seq, windows.seq)
        return validation_loss(self.rule, windows, self.mesh, rows, limit, self.sharded.one_pass)

    def state(self, parts: Sequence[FlatShard]) -> dict[str, list[tuple[Shard, Tensor]]]:
        """Views of the master weights and the optimizer's state, for parts that this rank updates."""
        weights = [(part.shard, part.values(self.weights.master)) for part in parts]
        return {"weights": weights, **self.update.state(parts)}

    def full_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The trained tensors in name order, one at a time, on rank 0. Every rank must run through it."""
        held = self.state(self.partition.counted(self.mesh.rank))["weights"]
        return full_tensors(self.mesh, self.partition, held)
