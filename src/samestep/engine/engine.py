"""One step: the objective makes gradients, the accumulator adds them, the optimizer updates shards."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.engine.accumulator import Accumulator
from samestep.engine.callback import StepResult
from samestep.engine.graphs import Graph, can_capture
from samestep.engine.module import ShardedModule
from samestep.engine.objective import Batches, Objective
from samestep.engine.reducer import Reduced
from samestep.engine.running_hash import Checksum, as_number
from samestep.engine.weights import Weights, full_tensors
from samestep.mesh import hardware
from samestep.mesh.partition import FlatShard
from samestep.mesh.shard import Shard
from samestep.ops.reference import Ops
from samestep.optim.base import HeldWeights
from samestep.optim.config import OptimConfig
from samestep.optim.update import Update

# Above this many weights, kernels are long enough to hide their launches, and a graph would only hold memory.
GRAPH_WEIGHTS = 1 << 28


class Engine:
    """Takes training steps on one rank. Every rank must call each method.

    Fill `sharded`, or load a checkpoint into `state`, before the first step.
    """

    def __init__(
        self,
        sharded: ShardedModule,
        objective: Objective[Any],
        batches: Batches[Any],
        *,
        ops: Ops,
        optimizer: OptimConfig,
        seed: int,
        is_embedding: Callable[[str], bool] = lambda name: False,
        streams: int = 1,
        graphs: bool = True,
    ) -> None:
        mesh, weights, partition = sharded.mesh, sharded.weights, sharded.weights.partition
        self.mesh, self.sharded, self.weights, self.partition = mesh, sharded, weights, partition
        # A graph holds no collective, so the backward pass must have none in it.
        alone = mesh.tp.size == 1 and partition.zero < 2 and len(weights.buckets) == 1
        capturable = can_capture(mesh.device) and objective.capturable and alone
        graphs = graphs and capturable and len(weights.working) <= GRAPH_WEIGHTS
        self.accumulator = Accumulator(
            mesh,
            partition,
            weights.parameters,
            objective,
            batches,
            seed=seed,
            ops=ops,
            each_pass=sharded.one_pass,
            streams=streams if capturable else 1,
            graphed=graphs,
        )
        self.callbacks = self.accumulator.callbacks
        held = HeldWeights(mesh, partition, ops, weights.master, weights.rounded)
        self.update = Update(optimizer, held, is_embedding)
        self.checksum = Checksum(mesh, partition)
        self.started: int | None = None  # the step whose micro-batches were launched ahead
        self._exchange = hardware.Stopwatch(mesh.device.type == "cuda" and mesh.size > 1)
        self._update = Graph(self._apply_update) if graphs and mesh.size == 1 else self._apply_update

    def accumulate(self, step: int) -> None:
        """Start on a step's micro-batches ahead of `step` or `gradient`, which otherwise do so themselves."""
        self.accumulator.accumulate(step)
        self.started = step

    def gradient(self, step: int, votes: Sequence[float] = ()) -> Reduced:
        """Run a step's micro-batches, unless they have been started, and add all ranks' gradients."""
        if self.started != step:
            self.accumulator.accumulate(step)
        self.started = None
        with self._exchange:
            reduced = self.accumulator.reducer.reduce(votes)
        for callback in self.callbacks:
            callback.on_gradient(step, reduced)
        return reduced

    def _apply_update(self) -> Tensor:
        totals = self._reduced.totals
        with hardware.one_thread():
            norm = self.update.apply(self._reduced.gradient, totals[0], totals[1])
            return torch.cat([norm[None], totals, self.checksum(self.weights.master)])

    def launch(self, step: int, lr: float, votes: Sequence[float] = ()) -> Tensor:
        """Queue a whole step without waiting for the device. Returns its norm, its sums and its checksum."""
        self._reduced = self.gradient(step, votes)
        self.update.prepare(lr, self._reduced.touched)
        for callback in self.callbacks:
            callback.before_update(step)
        figures = self._update()
        with self._exchange:
            self.weights.all_gather()
        return figures

    def step(self, step: int, lr: float, votes: Sequence[float] = (), run_ahead: bool = False) -> StepResult:
        """Take one step. With `run_ahead`, a GPU may start on the next before the host has read this one."""
        figures = hardware.download(self.launch(step, lr, votes))
        touched, everyones_votes = self._reduced.touched, self._reduced.votes
        del self._reduced  # its gradient may be memory that the activations need
        if run_ahead and self.accumulator.graph:
            self.accumulate(step + 1)

        objective = self.accumulator.objective
        norm, *sums, high, low = figures().tolist()
        totals = dict(zip(objective.sums, sums, strict=True))
        skipped = not math.isfinite(norm + totals["loss"])
        if not skipped:
            self.update.count(touched)
            self.accumulator.buffers.commit(self.mesh.world)
        row = {"step": step, "loss": totals["loss"] / (totals["targets"] or 1), "lr": lr, "grad_norm": norm}
        row |= objective.finish_step(step, totals)
        if skipped:
            row["skipped"] = True
        exchange_ms = round(self._exchange.read() * 1e3, 3)
        row["exchange_ms"] = exchange_ms if self.mesh.size > 1 else 0.0
        result = StepResult(row, skipped, everyones_votes, as_number([high, low]), totals["targets"], touched)
        for callback in self.callbacks:
            callback.after_step(step, result)
        return result

    def state(self, parts: Sequence[FlatShard]) -> dict[str, list[tuple[Shard, Tensor]]]:
        """Views of the master weights, any reference's, and the optimizer's state, for parts that this rank updates.

        Call `publish` after writing to them.
        """
        sets = self._sets_of_weights().items()
        weights = {kind: [(part.shard, part.values(each.master)) for part in parts] for kind, each in sets}
        return weights | self.update.state(parts)

    def publish(self) -> None:
        for weights in self._sets_of_weights().values():
            weights.publish()

    def _sets_of_weights(self) -> dict[str, Weights]:
        return {"weights": self.weights} | (
            {"reference": self.sharded.reference} if self.sharded.reference else {}
        )

    def full_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The trained tensors in name order, one at a time, on rank 0. Every rank must run through it."""
        held = self.state(self.partition.unique_shards(self.mesh.rank))["weights"]
        return full_tensors(self.mesh, self.partition, held)
