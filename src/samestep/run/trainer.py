"""One step: a rule makes gradients, the reducer adds them, an optimizer updates shards."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from samestep.data.batches import BatchSource
from samestep.engine.evaluation import rows_in_a_pass, to_micro_batch, validation_loss
from samestep.engine.objective import MicroBatch
from samestep.engine.reducer import Reduced, Reducer
from samestep.engine.weights import full_tensors
from samestep.mesh import hardware
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import FlatShard
from samestep.mesh.shard import Shard
from samestep.optim.clip import average_and_clip_
from samestep.optim.norms import Norms
from samestep.optim.schedule import learning_rate
from samestep.optim.update import Update
from samestep.run import assemble
from samestep.run.spec import RunSpec
from samestep.seeds import seed_of


@dataclass(frozen=True)
class StepResult:
    row: dict[str, float]  # for metrics.jsonl
    skipped: bool
    flags: list[list[float]]  # what each rank passed to `step`


class Trainer:
    """This rank's share of a run. Its methods are collective. Call `initialise`, or load a checkpoint."""

    def __init__(self, spec: RunSpec, mesh: Mesh) -> None:
        self.spec, self.mesh, self.config = spec, mesh, spec.config
        step, layout = self.config.step, self.config.layout
        dtype = torch.bfloat16 if self.config.kernels.bf16 else torch.float32
        slices = step.slices or 1

        self.model = assemble.skeleton(spec)
        self.weights, parameters = assemble.lay_out(self.model, mesh, slices, dtype, bool(layout.zero))
        self.partition = self.weights.partition
        self.rule = assemble.make_rule(spec, self.model)
        self.reducer = Reducer(
            mesh,
            self.partition,
            parameters,
            spec.micro_batches,
            len(self.rule.sums),
            self.rule.single_backward,
        )
        self.norms = Norms(mesh, self.partition)
        master = self.weights.master
        self.update = Update(self.config.update, mesh, self.partition, master, self.model.is_embedding, dtype)
        training, self.validation = spec.split()
        self.source = BatchSource(training, step.sequences, step.seed)
        self.steps_done = 0
        self._exchange_seconds = 0.0

    def initialise(self) -> None:
        self.weights.fill(lambda tensor: assemble.initial(self.spec, self.model, tensor))

    def micro_batch(self, step: int, index: int) -> MicroBatch:
        start = index * self.spec.micro_batch
        rows = self.source.rows(step, start, min(start + self.spec.micro_batch, self.source.batch))
        return to_micro_batch(rows, self.mesh.device, step=step, index=index, first_row=start)

    def compute(self, step: int, index: int) -> list[Tensor | float]:
        """Leave one micro-batch's gradients with the parameters, and return its sums."""
        hardware.generator(self.mesh.device).manual_seed(seed_of(self.config.step.seed, "noise", step, index))
        sums = self.rule.gradients(self.micro_batch(step, index))
        return [sums.get(name, 0.0) for name in self.rule.sums]

    def gradient(self, step: int, flags: Sequence[float]) -> Reduced:
        self.reducer.accumulate(lambda index: self.compute(step, index))
        began = hardware.clock(self.mesh.device)
        reduced = self.reducer.reduce(flags)
        self._exchange_seconds = hardware.clock(self.mesh.device) - began
        return reduced

    def learning_rate(self, step: int) -> float:
        return learning_rate(self.config.update, step, self.config.step.steps)

    def step(self, flags: Sequence[float] = ()) -> StepResult:
        step = self.steps_done + 1
        reduced = self.gradient(step, flags)
        totals = dict(zip(self.rule.sums, reduced.totals, strict=True))
        targets, lr = totals["targets"] or 1, self.learning_rate(step)
        with hardware.one_thread():
            norm = average_and_clip_(reduced.gradient, targets, self.norms, self.config.update.clip)
            # Every rank has the same norm, so all skip together.
            skipped = not math.isfinite(norm + totals["loss"])
            if not skipped:
                self.update.step(reduced.gradient, lr, reduced.touched)
                began = time.perf_counter()
                self.weights.publish()
                self._exchange_seconds += time.perf_counter() - began
        self.steps_done = step
        row = {"step": step, "loss": totals["loss"] / targets, "lr": lr, "grad_norm": norm}
        row |= self.rule.finish_step(step, totals) | ({"skipped": True} if skipped else {})
        exchange_ms = round(self._exchange_seconds * 1e3, 3) if self.mesh.size > 1 else 0.0
        return StepResult(row | {"exchange_ms": exchange_ms}, skipped, reduced.flags)

    def evaluate(self, batches: int = 0) -> float:
        """Validation loss over some batches, or over the whole split."""
        rows = rows_in_a_pass(self.spec.micro_batch * self.validation.seq, self.validation.seq)
        return validation_loss(self.rule, self.validation, self.mesh, rows, batches * self.source.batch)

    def state(self, parts: Sequence[FlatShard]) -> dict[str, list[tuple[Shard, Tensor]]]:
        """Views of the master weights and the optimizer's state, for parts of this rank's updated run."""
        weights = [(part.shard, part.values(self.weights.master)) for part in parts]
        return {"weights": weights, **self.update.state(parts)}

    def full_weights(self) -> Iterator[tuple[str, Tensor]]:
        """In name order, on rank 0. Every rank must run through it."""
        return full_tensors(
            self.mesh, self.partition, self.state(self.partition.counted(self.mesh.rank))["weights"]
        )
