"""Mistakes that data-parallel code often makes, planted so that a user can watch them being caught."""

from collections.abc import Sequence

from torch import Tensor

from samestep.data.mixture import Mixture
from samestep.engine.objective import MicroBatch
from samestep.engine.reducer import Reduced
from samestep.mesh.mesh import Mesh
from samestep.run.spec import RunSpec
from samestep.run.trainer import Trainer
from samestep.verify.config import Fault


class Faulty(Trainer):
    """A `Trainer` when `fault` is None. Like the real mistakes, these spare a lone data-parallel rank."""

    def __init__(self, spec: RunSpec, mesh: Mesh, fault: Fault | None) -> None:
        super().__init__(spec, mesh)
        self._fault = fault if mesh.dp.size > 1 else None
        if self._fault == "sampler-seed":
            seed = self.config.step.seed + mesh.dp.index
            self.source = Mixture(spec.data.phases, self.source.batch, seed)

    def continues_after(self, step: int) -> bool:
        return False  # what a step read is recorded with that step

    def micro_batch(self, step: int, index: int) -> MicroBatch:
        if self._fault == "same-samples":
            index -= self.reducer.mine.start
        return super().micro_batch(step, index)

    def compute(self, step: int, index: int) -> list[Tensor | float]:
        if self._fault == "dropped-micro-batch" and index == self.spec.micro_batches - 1:
            return [0.0] * len(self.rule.sums)
        return super().compute(step, index)

    def gradient(self, step: int, flags: Sequence[float] = ()) -> Reduced:
        reduced = super().gradient(step, flags)
        if self._fault == "sum-for-mean":
            reduced.gradient.mul_(self.mesh.dp.size)
        return reduced

    def learning_rate(self, step: int) -> float:
        return super().learning_rate(step) * (self.mesh.dp.size if self._fault == "scaled-lr" else 1)
