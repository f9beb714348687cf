"""Next-token cross-entropy, by backpropagation, for any kind of model."""

from torch import nn

from samestep.data.micro_batches import IGNORE, MicroBatch
from samestep.engine import noise
from samestep.engine.objective import Objective, Sums
from samestep.models.spec import ModelSpec, Settings


class CrossEntropy(Objective[MicroBatch]):
    single_backward = True

    def __init__(self, spec: ModelSpec, model: nn.Module, settings: Settings) -> None:
        self.spec, self.model = spec, model
        self.foreign, self.capturable = spec.foreign, spec.is_capturable(model)

    def gradients(self, batch: MicroBatch) -> Sums:
        loss = self.spec.loss(self.model, batch.inputs, batch.targets)
        self.spec.backward(loss)
        return {"loss": loss, "targets": (batch.targets != IGNORE).sum()}

    def evaluate(self, batch: MicroBatch) -> Sums:
        if self.foreign:  # a module that draws noise even in eval mode must draw the same on any rank
            noise.seed(batch.inputs.device, "evaluation")
        loss = self.spec.loss(self.model, batch.inputs, batch.targets)
        return {"loss": loss, "targets": (batch.targets != IGNORE).sum()}
