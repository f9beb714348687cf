"""Backpropagation."""

from collections.abc import Mapping

from torch import Tensor

from samestep.engine.objective import IGNORE, MicroBatch, Objective
from samestep.models.transformer import Transformer


class Backprop(Objective):
    model: Transformer
    single_backward = True

    def __init__(self, model: Transformer) -> None:
        self.model, self.capturable = model, not model.ops.waits_for_device

    def gradients(self, batch: MicroBatch) -> Mapping[str, Tensor | float]:
        loss = self.loss(batch)
        loss.backward()
        return {"loss": loss, "targets": (batch.targets != IGNORE).sum()}

    def loss(self, batch: MicroBatch) -> Tensor:
        return self.model.loss(batch.inputs, batch.targets)
