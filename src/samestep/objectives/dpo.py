"""Direct preference optimisation (Rafailov et al., 2023), with the sigmoid loss that is TRL's default."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.data.chat.corpus import Pairs
from samestep.data.micro_batches import MicroBatch, TokenBatches
from samestep.engine.objective import Sums
from samestep.objectives.policy import Policy, PolicyObjective, Totals, total


class Dpo(PolicyObjective):
    """A micro-batch has each pair's chosen row and then its rejected one. The loss is a mean over pairs."""

    sums = ("loss", "targets", "margin", "accuracy", "tokens")

    def __init__(self, policy: Policy, batches: TokenBatches, beta: float) -> None:
        super().__init__(policy)
        self.batches, self.beta = batches, beta
        self._reference: list[Tensor] = []  # for each micro-batch of the step, its rows' log-probs

    def prepare(self, step: int) -> None:
        batches = [self.batches.load(step, index) for index in range(len(self.batches.rows(step)))]
        # Added up on the device, as the policy's will be, so that the first margins are exactly 0.
        found = self.policy.score_by_reference(batches)
        self._reference = [each.to(self.policy.mesh.device).sum(1) for each in found]

    def _figures(self, log_probs: Tensor, reference: Tensor) -> dict[str, Tensor]:
        """Each is [pairs]. The arguments are the rows' summed log-probs."""
        chosen, rejected = (log_probs - reference).view(-1, 2).unbind(1)
        margin = self.beta * (chosen - rejected)
        return {"loss": -F.logsigmoid(margin), "margin": margin, "accuracy": (margin > 0).float()}

    def gradients(self, batch: MicroBatch) -> Sums:
        figures = self._figures(self.policy.log_probs(batch).sum(1), self._reference[batch.index])
        sums = {name: values.sum() for name, values in figures.items()}
        self.policy.spec.backward(sums["loss"])
        return {**sums, "targets": len(figures["loss"]), "tokens": (batch.targets >= 0).sum()}

    def finish_step(self, step: int, totals: Mapping[str, float]) -> dict[str, float]:
        means = {name: totals[name] / (totals["targets"] or 1) for name in ("margin", "accuracy")}
        return means | {"targets": int(totals["tokens"])}

    def measure(self, source: Pairs, chosen: np.ndarray) -> Totals:
        size = self.batches.size
        batches = [MicroBatch.of(source.rows(chosen[at : at + size])) for at in range(0, len(chosen), size)]
        now, first = (
            torch.cat([each.sum(1) for each in score(batches)])
            for score in (self.policy.score, self.policy.score_by_reference)
        )
        return {name: total(values.tolist()) for name, values in self._figures(now, first).items()}
