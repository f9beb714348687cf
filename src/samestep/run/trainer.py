"""The engine, assembled for one run of the command: its model, data, schedule and step count."""

import functools
import heapq
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from samestep.checkpoint import store
from samestep.checkpoint.manifest import Manifest
from samestep.checkpoint.session import load_engine
from samestep.data.micro_batches import TokenBatches
from samestep.engine import guards
from samestep.engine.callback import StepResult
from samestep.engine.engine import Engine
from samestep.engine.running_hash import as_number
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import FlatShard
from samestep.mesh.shard import Shard
from samestep.models.spec import FirstWeights
from samestep.objectives.choose import choose_objective
from samestep.run import assemble, validation
from samestep.run.spec import RunSpec

# Micro-batches run side by side on a GPU if they and the model are at most this large, and so cannot fill it.
STREAMS, STREAM_TOKENS, STREAM_WEIGHTS = 4, 1 << 13, 1 << 26


class Trainer:
    """Training, `audit`, `inspect` and `verify` all take their steps here. Every rank must call each method.

    Call `start` before the first step.
    """

    def __init__(self, spec: RunSpec, mesh: Mesh) -> None:
        self.spec, self.config, self.mesh = spec, spec.config, mesh
        step, layout, settings = self.config.step, self.config.layout, self.config.settings()
        dtype = torch.bfloat16 if self.config.kernels.bf16 else torch.float32
        ops = assemble.ops_of(spec)
        self.model, first = assemble.build(spec, ops)
        self._first: FirstWeights | None = first
        small = spec.micro_batch * self.config.model.seq <= STREAM_TOKENS
        small &= sum(parameter.numel() for parameter in self.model.parameters()) <= STREAM_WEIGHTS
        sharded = assemble.lay_out(spec.model, self.model, mesh, step.slices or 1, dtype, layout.zero)
        sharded.frozen.fill(lambda tensor: first(tensor.name))
        if self.config.kernels.compile:
            spec.model.compile(self.model, settings)

        self.objective = choose_objective(spec.model, self.model, settings)
        self.batches = TokenBatches(spec.dataset(), spec.micro_batch)
        self.engine = Engine(
            sharded,
            self.objective,
            self.batches,
            ops=ops,
            optimizer=self.config.update,
            seed=step.seed,
            is_embedding=spec.model.is_embedding,
            streams=STREAMS if small and layout.graphs else 1,
            graphs=layout.graphs,
        )
        self.buffers, self.validation = self.engine.accumulator.buffers, spec.data.validation
        self.schedule: Callable[[int], float] = spec.learning_rate
        self.runs_ahead = True  # whether a GPU may start on a step before the host has read the last
        self.steps_done = self._first_step = 0

    def start(self, manifest: Manifest | None = None) -> None:
        """Take up the state of a checkpoint whose files have been checked, or else the run's first weights."""
        # Let go, since a user's constructor has made a whole model for it.
        first, self._first = self._first, None
        if manifest:
            load_engine(self.engine, manifest, manifest["updates"])
            moved = {
                name: each.dtype for name, each in self.model.named_buffers() if name in manifest["tensors"]
            }
            self.buffers.load_state_dict(store.load_whole(manifest, moved))
            self.objective.load_state_dict(manifest["rule"])
        else:
            weights = first or assemble.build(self.spec, assemble.ops_of(self.spec))[1]
            self.engine.weights.fill(lambda tensor: weights(tensor.name))
            self.buffers.load_state_dict(self.spec.pretrained.buffers() if self.spec.pretrained else {})
        self.steps_done = self._first_step = manifest["step"] if manifest else 0
        self._guard()  # now, so that a module that is refused leaves no run behind

    def _guard(self) -> None:
        """Test a user's module on the next step's rows."""
        if self.spec.model.is_users:
            accumulator, step = self.engine.accumulator, self.steps_done + 1
            first, other = self.batches.load(step, 0), self.batches.load(step + 1, 0)
            with guards.no_collectives(self.mesh):
                outcomes = guards.rehearse(accumulator, step, first, other)
            guards.require_repeatable(self.mesh, outcomes, "The module")
            logits_of = functools.partial(self.spec.model.logits, self.model)
            guards.require_causal(accumulator, logits_of, first.inputs.contiguous())

    def step(self, votes: Sequence[float] = (), even_if_left_out: bool = False) -> StepResult:
        """Take the next step. One of --skip-steps reads and changes nothing, so it has no loss and no votes."""
        step = self.steps_done + 1
        self.pin_threads(step)
        if self.spec.leaves_out(step) and not even_if_left_out:
            row = {"step": step, "loss": math.nan, "lr": self.schedule(step), "grad_norm": math.nan}
            result = StepResult(row | {"skipped": True}, False, [[0.0] * len(votes)], self.checksum(), 0, [])
        else:
            if self.steps_done > self._first_step and guards.is_due(self.steps_done - self._first_step):
                self._guard()
            result = self.engine.step(step, self.schedule(step), votes, self._continues_after(step))
        self.steps_done = step
        return result

    def replay(self, last: int) -> Iterator[StepResult]:
        """Take the steps up to `last`, and yield each one's result."""
        while self.steps_done < last:
            yield self.step()

    def pin_threads(self, step: int) -> None:
        """Use the threads that the run had at this step, since they affect the bits."""
        torch.set_num_threads(self.config.at(step).kernels.threads)

    def _continues_after(self, step: int) -> bool:
        """Whether the next step follows with no validation or checkpoint in between."""
        output = self.config.output
        cadences = (output.eval_every, output.save_every, output.keep_every)
        last = step in (self.config.step.steps, self.spec.stop_after) or self.spec.leaves_out(step + 1)
        return self.runs_ahead and not last and not any(every and step % every == 0 for every in cadences)

    def checksum(self) -> int:
        return as_number(self.engine.checksum(self.engine.weights.master).tolist())

    def mean_loss(self, sources: Sequence[validation.Rows], limit: int = 0) -> tuple[float, list[float]]:
        """The loss over all `sources` and over each, from all their rows or from `limit` of each."""
        seq = sources[0].seq
        rows = validation.rows_in_a_pass(self.spec.micro_batch * seq, seq)
        return validation.mean_loss(
            self.objective, self.mesh, sources, rows, limit, self.engine.sharded.one_pass
        )

    def evaluate(self, batches: int = 0) -> tuple[float, dict[str, float]]:
        """The validation loss over some batches or over all rows, and each source's if there are several."""
        limit = -(-batches * self.config.step.sequences // len(self.validation))
        mean, means = self.mean_loss(self.validation, limit)
        by_source = {source.name: loss for source, loss in zip(self.validation, means, strict=True)}
        return mean, by_source if len(by_source) > 1 else {}

    # What a checkpoint and a model file hold: the trained weights, and the buffers that training has moved.

    def tensors(self) -> list[Shard]:
        moved = self.buffers.state_dict()
        return [*self.engine.partition.tensors, *(Shard(name, tuple(moved[name].shape)) for name in moved)]

    def state(self, parts: Sequence[FlatShard], with_buffers: bool) -> store.State:
        """The weights and the optimizer's state for `parts`. One of the ranks that save must add the buffers."""
        state = self.engine.state(parts)
        if with_buffers:
            state["weights"] += store.as_shards(self.buffers.state_dict())
        return state

    def full_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors in name order, one at a time, on rank 0. Every rank must run through it."""
        moved = self.buffers.state_dict() if self.mesh.rank == 0 else {}
        buffers = [(name, buffer.cpu()) for name, buffer in moved.items()]
        yield from heapq.merge(self.engine.full_weights(), buffers, key=lambda named: named[0])
