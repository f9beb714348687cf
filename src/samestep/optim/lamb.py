"""LAMB on flat shards: Adam's direction, scaled by each whole tensor's trust ratio."""

from functools import cached_property

import torch
from torch import Tensor

from samestep.mesh.shard import Shard
from samestep.optim.base import Optimizer
from samestep.optim.lamb_rule import (
    BiasCorrection,
    adam_direction,
    moment_corrections,
    step_size,
    trust_ratios,
)
from samestep.optim.norms import Norms

CORRECTIONS: dict[str, BiasCorrection] = {"moments": True, "lr": "lr", "none": False}


class ShardedLamb(Optimizer):
    kinds = ("exp_avg", "exp_avg_sq")

    @cached_property
    def _norms(self) -> Norms:
        return Norms(self.held.mesh, self.held.partition, self.held.ops, buffers=2)

    def coefficients(self, tensor: Shard, lr: float, count: int) -> tuple[float, ...]:
        betas, correction = self.config.betas, CORRECTIONS[self.config.bias_correction]
        return (
            self.decay(tensor),
            *moment_corrections(count, betas, correction),
            step_size(lr, count, betas, correction),
        )

    def step(self, gradient: Tensor, coefficients: Tensor) -> None:
        self.apply(self._direction, gradient, coefficients, last=False)
        # In float64, so that the ratio rounds to the same fp32 number however the recipe slices a tensor.
        ratios = trust_ratios(*self._norms.squares([self.held.master, gradient], torch.float64))
        sizes = torch.stack([coefficients[:, 0], ratios * coefficients[:, -1]], 1)
        self.apply(self._descend, gradient, sizes, state=False)

    def _direction(
        self, weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, *coefficients: Tensor
    ) -> None:
        """Leaves the update in place of the gradient."""
        divisor, decay, *corrections, _ = coefficients
        config = self.config
        direction = adam_direction(
            gradient.div_(divisor), mean, square, config.betas, config.adam_eps, corrections
        )
        gradient.copy_(weight).mul_(decay).add_(direction)

    def _descend(self, weight: Tensor, update: Tensor, size: Tensor) -> None:
        weight.sub_(update * size)
