"""AdamW: Adam's direction, with decoupled weight decay."""

from collections import defaultdict
from functools import cached_property

import torch
from torch import Tensor

from samestep.mesh.shard import Shard
from samestep.optim.base import Optimizer
from samestep.optim.lamb_rule import adam_direction, moment_corrections


class AdamW(Optimizer):
    kinds = ("exp_avg", "exp_avg_sq")

    def coefficients(self, tensor: Shard, lr: float, count: int) -> tuple[float, ...]:
        if self.held.ops.fused_adamw:
            return lr, self.decay(tensor), count
        return lr, 1 - lr * self.decay(tensor), *moment_corrections(count, self.config.betas, True)

    def step(self, gradient: Tensor, coefficients: Tensor) -> None:
        if self.held.ops.fused_adamw:
            self._by_torchs_kernel(gradient, coefficients.tolist())
        else:
            self.apply(self._rule, gradient, coefficients)

    def _rule(
        self, weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, *coefficients: Tensor
    ) -> None:
        divisor, lr, kept, *corrections = coefficients
        config = self.config
        direction = adam_direction(
            gradient / divisor, mean, square, config.betas, config.adam_eps, corrections
        )
        weight.mul_(kept).sub_(direction.mul_(lr))

    @cached_property
    def _views(self) -> list[tuple[Tensor, ...]]:
        return [
            (part.padded(self.held.master), *(place.padded(self.state[kind]) for kind in self.kinds))
            for part, place in zip(self.parts, self.places, strict=True)
        ]

    def _by_torchs_kernel(self, gradient: Tensor, coefficients: list[list[float]]) -> None:
        groups, held = defaultdict(list), self.held
        for part, views in zip(self.parts, self._views, strict=True):
            moves, *numbers = coefficients[part.tensor]
            if moves:
                groups[tuple(numbers)].append((part.padded(gradient), *views))
        for (divisor, lr, decay, count), members in groups.items():
            gradients, weights, means, squares = map(list, zip(*members, strict=True))
            # The kernel itself: building a torch.optim optimizer imports the compiler, which takes seconds.
            torch._fused_adamw_(
                weights,
                gradients,
                means,
                squares,
                [],
                [held.master.new_full((), count)] * len(members),
                lr=lr,
                beta1=self.config.betas[0],
                beta2=self.config.betas[1],
                weight_decay=decay,
                eps=self.config.adam_eps,
                amsgrad=False,
                maximize=False,
                grad_scale=held.master.new_full((), divisor),
            )
        if held.rounded is not held.master:
            for span, *_ in self._segments:
                held.rounded[span] = held.master[span]
