"""The engine, assembled for one run of the command: its model, data, schedule and step count."""

import functools
import gc
import heapq
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from samestep.checkpoint import store
from samestep.checkpoint.manifest import Manifest
from samestep.checkpoint.session import load_engine
from samestep.config.history import index_at
from samestep.data.micro_batches import TokenBatches
from samestep.data.mixture import Rows
from samestep.engine import guards
from samestep.engine.callback import StepResult
from samestep.engine.engine import Engine
from samestep.engine.handover import Handover
from samestep.engine.running_hash import as_number
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import FlatShard
from samestep.mesh.shard import Shard
from samestep.models.spec import FirstWeights
from samestep.objectives.policy import Totals
from samestep.run import assemble, validation
from samestep.run.spec import RunSpec

# Micro-batches run side by side on a GPU if they and the model are at most this large, and so cannot fill it.
STREAMS, STREAM_TOKENS, STREAM_WEIGHTS = 4, 1 << 13, 1 << 26


class Trainer:
    """Training, `audit`, `inspect` and `verify` all take their steps here. Every rank must call each method.

    Call `start` before the first step. `phase`, `config`, `model` and `engine` are always those of the next step.
    """

    def __init__(self, spec: RunSpec, mesh: Mesh) -> None:
        self.spec, self.mesh, self.validation = spec, mesh, spec.data.validation
        self.schedule: Callable[[int], float] = spec.learning_rate
        self.runs_ahead = True  # whether a GPU may start on a step before the host has read the last
        self.steps_done = self._first_step = 0
        self._build(spec.first_step)

    def _build(self, first_step: int) -> None:
        """Make the model and the engine for the phase in which this step lies, with no trained weights yet."""
        self.phase = spec = self.spec.at(first_step)
        self.config, self._phase_index = spec.config, index_at(spec.history, first_step)
        mesh = self.mesh
        step, layout, settings = self.config.step, self.config.layout, self.config.settings()
        dtype = torch.bfloat16 if self.config.kernels.bf16 else torch.float32
        ops = assemble.ops_of(spec)
        self.model, first = assemble.build(spec, ops)
        self._first: FirstWeights | None = first
        small = spec.micro_batch * self.config.model.seq <= STREAM_TOKENS
        small &= sum(parameter.numel() for parameter in self.model.parameters()) <= STREAM_WEIGHTS
        sharded = assemble.lay_out(spec.model, self.model, mesh, step.slices or 1, dtype, layout.zero)
        sharded.fill_frozen(lambda tensor: first(tensor.name))
        if self.config.kernels.compile:
            spec.model.compile(self.model, settings)

        self.batches = TokenBatches(spec.dataset(), step.sequences, spec.micro_batch)
        self.objective = assemble.objective_of(spec, sharded, self.batches)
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
        self.buffers = self.engine.accumulator.buffers

    def start(self, manifest: Manifest | None = None) -> None:
        """Take up the state of a checkpoint whose files have been checked, or else the run's first weights."""
        self._enter_phase(manifest["step"] + 1 if manifest else 1, with_state=False)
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
            weights = first or assemble.build(self.phase, assemble.ops_of(self.phase))[1]
            self.engine.weights.fill(lambda tensor: weights(tensor.name))
            if reference := self.engine.sharded.reference:
                reference.master.copy_(self.engine.weights.master)
                reference.publish()
            self.buffers.load_state_dict(self.spec.pretrained.buffers() if self.spec.pretrained else {})
        self.steps_done = self._first_step = manifest["step"] if manifest else 0
        self._guard()  # now, so that a module that is refused leaves no run behind

    def _enter_phase(self, step: int, with_state: bool) -> None:
        """Build anew if this step lies in another phase, just as the branch or the resume that began it did."""
        if index_at(self.spec.history, step) == self._phase_index:
            return
        callbacks, rule, buffers = (
            self.engine.callbacks,
            self.objective.state_dict(),
            self.buffers.state_dict(),
        )
        for callback in callbacks:
            callback.before_update(step)
        handover = Handover(self.engine) if with_state else None
        del self.engine, self.objective, self.model, self.buffers
        gc.collect()  # so that the device never holds two engines
        self._build(step)
        self.engine.callbacks += callbacks
        if handover:
            self._first = None
            handover.give_to(self.engine)
            self.buffers.load_state_dict(buffers)
            self.objective.load_state_dict(rule)

    def _guard(self) -> None:
        """Test a user's module on the next step's rows."""
        if self.spec.model.is_users:
            accumulator, step = self.engine.accumulator, self.steps_done + 1
            first, other = self.batches.load(step, 0), self.batches.load(step + 1, 0)
            with guards.no_collectives(self.mesh):
                outcomes = guards.rehearse(accumulator, step, first, other)
            guards.require_repeatable(self.mesh, outcomes, "The module")
            logits_of = functools.partial(self.phase.model.logits, self.model)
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
        self._enter_phase(step + 1, with_state=True)
        return result

    def replay(self, last: int) -> Iterator[StepResult]:
        """Take the steps up to `last`, and yield each one's result."""
        while self.steps_done < last:
            yield self.step()

    def pin_threads(self, step: int) -> None:
        """Use the threads that the run had at this step, since they affect the bits."""
        torch.set_num_threads(self.spec.at(step).config.kernels.threads)

    def _continues_after(self, step: int) -> bool:
        """Whether the next step follows with no validation, checkpoint or new phase in between."""
        output = self.config.output
        cadences = (output.eval_every, output.save_every, output.keep_every)
        last = step in (self.config.step.steps, self.spec.stop_after) or self.spec.leaves_out(step + 1)
        last |= index_at(self.spec.history, step + 1) != self._phase_index
        return self.runs_ahead and not last and not any(every and step % every == 0 for every in cadences)

    def checksum(self) -> int:
        return as_number(self.engine.checksum(self.engine.weights.master).tolist())

    def measure(self, source: Rows, chosen: np.ndarray) -> Totals:
        """The loss of these rows of a source, and any other figures that the objective has."""
        rows = validation.rows_in_a_pass(self.phase.micro_batch * self.config.model.seq, source.seq)
        return validation.measure_by(self.objective, self.mesh, rows, self.engine.sharded.one_pass)(
            source, chosen
        )

    def evaluate(self, batches: int = 0) -> dict[str, float]:
        """Validate on some batches or on all rows. The figures have the names that they have in metrics.jsonl."""
        limit = -(-batches * self.config.step.sequences // len(self.validation))
        loss, losses, others = validation.means(self.measure, self.validation, limit)
        figures = {"val_loss": loss} | {f"val_{name}": mean for name, mean in others.items()}
        if len(losses) > 1:
            figures |= {
                f"val_loss/{each.name}": own for each, own in zip(self.validation, losses, strict=True)
            }
        return figures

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
