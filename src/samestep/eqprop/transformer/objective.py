"""The equilibrium transformer as a force and a cost, for the same `Objective` that users have."""

from dataclasses import asdict, dataclass, fields

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.data.micro_batches import IGNORE, MicroBatch
from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.field import ByHand, Cost, Field, Jacobian
from samestep.eqprop.objective import Objective, Rule, Sums
from samestep.eqprop.transformer.block import Block
from samestep.eqprop.transformer.holomorphic import complex_block, complex_softmax, times_real
from samestep.eqprop.transformer.jacobian import BlockJacobian
from samestep.eqprop.transformer.model import EquilibriumTransformer
from samestep.models.spec import ModelSpec, Settings


class TransformerObjective(Objective):
    """Differs from a user's only in how it validates, and in that its advice names the command's flags."""

    model: EquilibriumTransformer

    def __init__(
        self, model: EquilibriumTransformer, rule: Rule, config: EqpropConfig, seed: int, graphs: bool = True
    ) -> None:
        force, cost = BlockForce(model, config.sdpa), NextToken(model)
        super().__init__(force, cost, embed=model.embed, rule=rule, seed=seed, **asdict(config))
        self.model = model
        if not graphs:
            self._graphs = None

    def evaluate(self, batch: MicroBatch) -> Sums:
        # By Euler steps, because Anderson's coefficients let later tokens reach earlier states.
        loss = _token_losses(self.model(batch.inputs), batch.targets).sum()
        return {"loss": loss, "targets": (batch.targets != IGNORE).sum()}

    def advice(self) -> str | None:
        return self.monitor.advice


def from_settings(spec: ModelSpec, model: EquilibriumTransformer, settings: Settings) -> TransformerObjective:
    """The objective that a run's flags describe."""
    if not settings:  # for evaluation, since the rules differ only in their gradients
        return TransformerObjective(model, "bptt", EqpropConfig(), 0)
    config = EqpropConfig(**{each.name: settings[each.name] for each in fields(EqpropConfig)})
    graphs = settings["ops"] == "tuned" and settings["graphs"]
    return TransformerObjective(model, settings["rule"], config, settings["seed"], graphs)


@dataclass
class BlockForce(ByHand):
    model: EquilibriumTransformer
    sdpa: bool

    def bind(self, x: Tensor) -> Field:
        fused = self.sdpa and not torch.is_grad_enabled()
        return BlockField(self.model.block(x.shape[1]), x, 1 + self.model.config.leak, fused)


@dataclass
class NextToken(ByHand):
    model: EquilibriumTransformer

    def bind(self, targets: Tensor) -> Cost:
        return CrossEntropy(self.model.head if torch.is_grad_enabled() else self.model.head.detach(), targets)


@dataclass
class BlockField(Field):
    """F(z) = x - decay·z + G(z), on states [rows, length, dim]."""

    block: Block
    x: Tensor
    decay: float
    fused: bool
    bounded = True  # by its norm

    def start(self) -> Tensor:
        return self.x

    def feedback(self, z: Tensor) -> Tensor:
        return complex_block(self.block, z) if z.is_complex() else self.block(z, self.fused)

    def force(self, z: Tensor, feedback: Tensor) -> Tensor:
        return (feedback + self.x).sub_(z, alpha=self.decay)

    def linearise(self, z: Tensor) -> Jacobian:
        return BlockJacobian.at(self.block, z)


class CrossEntropy(Cost):
    """Of the logits z·headᵀ against targets [rows, length]."""

    shared = ("head",)

    def __init__(self, head: Tensor, targets: Tensor) -> None:
        counted = targets != IGNORE
        self.head, self.targets, self.counts = head, targets, counted.sum(1)
        self.wanted = head.detach()[targets.clamp(min=0)][:, None]  # [rows, 1, length, dim]
        self.counted = counted[:, None, :, None].to(head.dtype)

    def __call__(self, z: Tensor) -> Tensor:
        return _token_losses(F.linear(z, self.head), self.targets)

    def gradient(self, z: Tensor) -> Tensor:
        logits = times_real(z, self.head.T)
        chances = complex_softmax(logits) if z.is_complex() else logits.softmax(-1)
        return times_real(chances, self.head).sub_(self.wanted).mul_(self.counted)


def _token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """[rows, length], zero where the target is ignored."""
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORE, reduction="none")
    return losses.view(targets.shape)
