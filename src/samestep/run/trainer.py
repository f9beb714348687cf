"""The engine, assembled for one run of the command."""

import math
from collections.abc import Sequence

import torch

from samestep.checkpoint import store
from samestep.checkpoint.manifest import Manifest
from samestep.engine.engine import Engine, StepResult
from samestep.engine.running_hash import as_number
from samestep.mesh.mesh import Mesh
from samestep.models.spec import FirstWeights
from samestep.run import assemble
from samestep.run.spec import RunSpec

# Micro-batches run side by side on a GPU if they and the model are at most this large, and so cannot fill it.
STREAMS, STREAM_TOKENS, STREAM_WEIGHTS = 4, 1 << 13, 1 << 26


class Trainer(Engine):
    """Call `initialise` or `restore` before the first step."""

    def __init__(self, spec: RunSpec, mesh: Mesh) -> None:
        self.spec, self.config = spec, spec.config
        step, layout = self.config.step, self.config.layout
        dtype = torch.bfloat16 if self.config.kernels.bf16 else torch.float32
        ops = assemble.ops_of(spec)
        self.model, first = assemble.build(spec, ops)
        self._first: FirstWeights | None = first
        small = spec.micro_batch * self.config.model.seq <= STREAM_TOKENS
        small &= sum(parameter.numel() for parameter in self.model.parameters()) <= STREAM_WEIGHTS
        self.validation = spec.data.validation
        super().__init__(
            assemble.lay_out(spec.model, self.model, mesh, step.slices or 1, dtype, layout.zero),
            spec.model.objective(self.model, self.config.settings()),
            spec.dataset(),
            ops=ops,
            optimizer=self.config.update,
            schedule=spec.learning_rate,
            micro_batch=spec.micro_batch,
            seed=step.seed,
            is_embedding=spec.model.is_embedding,
            streams=STREAMS if small and layout.graphs else 1,
            graphs=layout.graphs,
        )
        self.sharded.frozen.fill(lambda tensor: first(tensor.name))

    def initialise(self) -> None:
        # Let go, since a user's constructor has made a whole model for it.
        first, self._first = self._first or assemble.build(self.spec, assemble.ops_of(self.spec))[1], None
        self.weights.fill(lambda tensor: first(tensor.name))

    def restore(self, manifest: Manifest) -> None:
        """Take up the state of a checkpoint whose files have been checked."""
        self._first = None
        mine = self.state(self.partition.updated(self.mesh.rank))
        self.mesh.world.together(lambda: store.load(manifest, mine))
        self.weights.publish()
        self.update.counts = [manifest["updates"][tensor.name] for tensor in self.partition.tensors]
        self.rule.load_state_dict(manifest["rule"])
        self.steps_done = manifest["step"]

    def continues_after(self, step: int) -> bool:
        output = self.config.output
        cadences = (output.eval_every, output.save_every, output.keep_every)
        last = step in (self.config.step.steps, self.spec.stop_after) or self.spec.leaves_out(step + 1)
        return not last and not any(every and step % every == 0 for every in cadences)

    def step(self, flags: Sequence[float] = ()) -> StepResult:
        """A step of --skip-steps reads nothing and changes nothing, so it has no loss and exchanges no flags."""
        if not self.spec.leaves_out(step := self.steps_done + 1):
            return super().step(flags)
        self.steps_done = step
        row = {"step": step, "loss": math.nan, "lr": self.learning_rate(step), "grad_norm": math.nan}
        checksum = as_number(self.checksum(self.weights.master).tolist())
        return StepResult(
            row | {"skipped": True}, False, [[0.0] * len(flags)], checksum, targets=0, touched=[]
        )

    def evaluate(self, batches: int = 0) -> tuple[float, dict[str, float]]:
        """The validation loss over some batches or over all rows, and each source's if there are several."""
        each, total = -(-batches * self.source.batch // len(self.validation)), sum(map(len, self.validation))
        losses = {rows.name: self.mean_loss(rows, each) for rows in self.validation}
        # Not `sum`, which rounds differently from Python 3.12 on.
        mean = math.fsum(losses[rows.name] * (len(rows) / total) for rows in self.validation)
        return mean, losses if len(losses) > 1 else {}
