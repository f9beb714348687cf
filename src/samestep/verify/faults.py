"""Mistakes that data-parallel code often makes, planted so that a user can watch them being caught."""

from dataclasses import replace

from samestep.data.micro_batches import MicroBatch, TokenBatches
from samestep.data.mixture import Mixture
from samestep.engine.callback import Callback
from samestep.engine.reducer import Reduced
from samestep.run.trainer import Trainer
from samestep.verify.config import Fault


class _SameSamples(TokenBatches):
    first = 0  # this rank's first micro-batch

    def load(self, step: int, index: int) -> MicroBatch:
        return super().load(step, index - self.first)


class _LastDropped(TokenBatches):
    def rows(self, step: int) -> list[int]:
        return [*super().rows(step)[:-1], 0]


class _SumForMean(Callback):
    def __init__(self, ranks: int) -> None:
        self.ranks = ranks

    def on_gradient(self, step: int, reduced: Reduced) -> None:
        reduced.gradient.mul_(self.ranks)


def plant(fault: Fault | None, trainer: Trainer) -> None:
    """Make the trainer commit this fault. Like the real mistakes, it spares a lone data-parallel rank."""
    dp, accumulator = trainer.mesh.dp, trainer.engine.accumulator
    mixture, batch, size = trainer.batches.mixture, trainer.batches.batch, trainer.batches.size
    if dp.size == 1:
        return
    if fault == "sampler-seed":
        phases = [replace(phase, seed=phase.seed + dp.index) for phase in mixture.phases]
        accumulator.batches = TokenBatches(Mixture(phases), batch, size)
    elif fault == "same-samples":
        accumulator.batches = batches = _SameSamples(mixture, batch, size)
        batches.first = accumulator.reducer.mine.start
    elif fault == "dropped-micro-batch":
        accumulator.batches = _LastDropped(mixture, batch, size)
    elif fault == "sum-for-mean":
        trainer.engine.callbacks.append(_SumForMean(dp.size))
    elif fault == "scaled-lr":
        schedule = trainer.schedule
        trainer.schedule = lambda step: schedule(step) * dp.size
