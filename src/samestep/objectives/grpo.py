"""Group relative policy optimisation (Shao et al., 2024), with TRL's default loss and advantages.

Each step draws its own completions and makes one update, so the ratio of the new policy to the old is never clipped.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.config.objective import ObjectiveConfig
from samestep.data.micro_batches import MicroBatch, TokenBatches
from samestep.engine.objective import Sums
from samestep.engine.tensors import to_device
from samestep.generate.config import SamplingConfig
from samestep.generate.corpus import Prompts
from samestep.objectives.policy import PolicyObjective, Totals
from samestep.objectives.rewards import Scores
from samestep.objectives.rollouts import Group, Rollouts, figures_of
from samestep.seeds import seed_of

EPSILON = 1e-4  # added to a group's standard deviation
FLAT_STEPS = 10  # in a row with nothing to learn, before the user is told


def advantages_of(rewards: Scores) -> list[float]:
    """How far each reward lies above its group's mean, in standard deviations. A completion with none has 0."""
    scored = [reward for reward in rewards if reward is not None]
    if len(scored) < 2:
        return [0.0] * len(rewards)
    mean, deviation = statistics.mean(scored), statistics.stdev(scored)
    return [0.0 if reward is None else (reward - mean) / (deviation + EPSILON) for reward in rewards]


def rows_of(groups: Sequence[Group]) -> MicroBatch:
    """Each prompt with each of its completions, whose tokens are the targets."""
    rows = [
        [~token for token in group.example.ids] + each.ids for group in groups for each in group.completions
    ]
    length = max(map(len, rows))
    return MicroBatch.of(np.array([row + [~0] * (length - len(row)) for row in rows], np.int64))


class Grpo(PolicyObjective):
    """The engine's micro-batches are of prompts. The loss is a mean over all tokens of the step's completions."""

    sums = ("loss", "targets", "kl")

    def __init__(self, rollouts: Rollouts, batches: TokenBatches, config: ObjectiveConfig, seed: int) -> None:
        super().__init__(rollouts.policy)
        self.rollouts, self.batches, self.config, self.seed = rollouts, batches, config, seed
        self.groups: list[Group] = []  # of the step
        self._reference: list[Tensor] = []  # for each micro-batch, its tokens' log-probs
        self._gap, self._flat_steps = 0.0, 0

    def _groups_in(self, index: int) -> list[Group]:
        return self.groups[index * self.batches.size :][: self.batches.size]

    def prepare(self, step: int) -> None:
        config, picks = self.config, list[Any](self.batches.mixture.picks(step, 0, self.batches.batch))
        sampling = SamplingConfig(
            config.max_new_tokens, config.temperature, seed=seed_of(self.seed, "rollout", step)
        )
        self.groups, self._gap = self.rollouts.groups(picks, config.generations, sampling, step - 1), 0.0
        if config.kl:
            batches = [rows_of(self._groups_in(index)) for index in range(len(self.batches.rows(step)))]
            self._reference = self.policy.score_by_reference(batches, config.temperature)

    def gradients(self, batch: MicroBatch) -> Sums:
        groups, device = self._groups_in(batch.index), self.policy.mesh.device
        rows = to_device(rows_of(groups), device)
        counted = rows.targets >= 0
        log_probs = self.policy.log_probs(rows, self.config.temperature)[counted]  # [tokens], row after row

        written = [each for group in groups for each in group.completions]
        drawn_from = torch.tensor([value for each in written for value in each.log_probs], device=device)
        self._gap = max(self._gap, float((log_probs.detach() - drawn_from).abs().max()))

        by_row = torch.tensor(
            [each for group in groups for each in advantages_of(group.rewards)], device=device
        )
        advantages = by_row[:, None].expand_as(counted)[counted]
        ratio = (log_probs - log_probs.detach()).exp()  # 1, with the gradient of the log-prob
        losses, kl = -ratio * advantages, torch.zeros_like(ratio)
        if self.config.kl:
            # Schulman's estimator. The ratio adds the gradient that comes from the tokens' having been drawn.
            apart = self._reference[batch.index].to(device)[counted] - log_probs
            kl = (apart.exp() - apart - 1) * ratio
            losses = losses + self.config.kl * kl
        self.policy.spec.backward(loss := losses.sum())
        return {"loss": loss, "targets": len(losses), "kl": kl.sum()}

    def finish_step(self, step: int, totals: Mapping[str, float]) -> dict[str, float]:
        figures = {
            name: part / count if count else math.nan
            for name, (part, count) in figures_of(self.groups).items()
        }
        lengths = [len(each.ids) for group in self.groups for each in group.completions]
        unfinished = [
            not group.example.ending.is_reached(each.ids, self.rollouts.tokenizer)
            for group in self.groups
            for each in group.completions
        ]
        flat = [not any(advantages_of(group.rewards)) for group in self.groups]
        self._flat_steps = self._flat_steps + 1 if all(flat) else 0
        return figures | {
            "max_completion_length": max(lengths),
            "truncated": statistics.fmean(unfinished),
            "flat_groups": statistics.fmean(flat),
            **({"kl": totals["kl"] / (totals["targets"] or 1)} if self.config.kl else {}),
            "logprob_gap": max(self.policy.mesh.world.gather_json(self._gap)),
        }

    def advice(self) -> str | None:
        if self._flat_steps != FLAT_STEPS:
            return None
        return (
            f"for {FLAT_STEPS} steps, each prompt's completions have all had the same reward, so there is nothing to "
            "learn from. Unless the task is solved, give partial credit, easier prompts or a higher --temperature"
        )

    def measure(self, source: Prompts, chosen: np.ndarray) -> Totals:
        """Of the likeliest completions."""
        greedy = SamplingConfig(self.config.max_new_tokens, temperature=0)
        return self.rollouts.measure(source, chosen, greedy)
