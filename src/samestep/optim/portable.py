"""The optimizers under `--ops portable`: the same formulas, with every rounding as docs/reference/portable.md has it.

They borrow only the sharding from their parents, whose own arithmetic is free to change for speed.
"""

import math

from torch import Tensor

from samestep.mesh.shard import Shard
from samestep.ops.portable import PortableOps
from samestep.ops.portable.arithmetic import flush, sqrt, total
from samestep.ops.portable.products import product
from samestep.ops.portable.scalars import power
from samestep.optim.base import Optimizer
from samestep.optim.config import OptimConfig
from samestep.optim.lamb import ShardedLamb
from samestep.optim.muon import ITERATIONS, QUINTIC, Muon
from samestep.optim.sgd import SGD


def _corrections(config: OptimConfig, count: int) -> tuple[float, float]:
    return 1 / (1 - power(config.betas[0], count)), 1 / math.sqrt(1 - power(config.betas[1], count))


def _adam_numbers(config: OptimConfig, corrections: tuple[float, float]) -> tuple[float, ...]:
    return *config.betas, *(1 - beta for beta in config.betas), config.adam_eps, *corrections


def _adam_direction(gradient: Tensor, mean: Tensor, square: Tensor, *numbers: Tensor) -> Tensor:
    beta1, beta2, rest1, rest2, eps, correction1, correction2 = numbers
    mean.copy_(flush(mean * beta1 + gradient * rest1))
    square.copy_(flush(square * beta2 + gradient * gradient * rest2))
    return mean * correction1 / (sqrt(square) * correction2 + eps)


def _descend(weight: Tensor, direction: Tensor, kept: Tensor, rate: Tensor) -> None:
    weight.copy_(flush(weight * kept - direction * rate))


class PortableAdamW(Optimizer):
    kinds = ("exp_avg", "exp_avg_sq")

    def coefficients(self, tensor: Shard, lr: float, count: int) -> tuple[float, ...]:
        return 1 - lr * self.decay(tensor), lr, *_adam_numbers(self.config, _corrections(self.config, count))

    def step(self, gradient: Tensor, coefficients: Tensor) -> None:
        self.apply(self._rule, gradient, coefficients)

    @staticmethod
    def _rule(weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, *coefficients: Tensor) -> None:
        divisor, kept, lr, *numbers = coefficients
        _descend(weight, _adam_direction(gradient / divisor, mean, square, *numbers), kept, lr)


class PortableLamb(ShardedLamb):
    def coefficients(self, tensor: Shard, lr: float, count: int) -> tuple[float, ...]:
        corrections, style = _corrections(self.config, count), self.config.bias_correction
        rate = lr * corrections[0] / corrections[1] if style == "lr" else lr
        return (
            self.decay(tensor),
            rate,
            *_adam_numbers(self.config, corrections if style == "moments" else (1, 1)),
        )

    def step(self, gradient: Tensor, coefficients: Tensor) -> None:
        self.apply(self._update, gradient, coefficients, last=False)
        weights, updates = (each.tolist() for each in self._norms.squares([self.held.master, gradient]))
        # On the host: torch's float64 square root is not correctly rounded on every processor.
        sizes = [
            (moves, 1.0, rate * (math.sqrt(weight / update) if weight > 0 and update > 0 else 1.0))
            for (moves, _, _, rate, *_), weight, update in zip(
                coefficients.tolist(), weights, updates, strict=True
            )
        ]
        self.apply(_descend, gradient, coefficients.new_tensor(sizes), state=False)

    @staticmethod
    def _update(
        weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, *coefficients: Tensor
    ) -> None:
        """Leaves the update in place of the gradient."""
        divisor, decay, _, *numbers = coefficients
        gradient.copy_(weight * decay + _adam_direction(gradient / divisor, mean, square, *numbers))


class PortableSGD(SGD):
    def coefficients(self, tensor: Shard, lr: float, count: int) -> tuple[float, ...]:
        return 1 - lr * self.decay(tensor), lr, self.config.momentum or 0.0

    @staticmethod
    def _rule(weight: Tensor, gradient: Tensor, *rest: Tensor) -> None:
        *state, divisor, kept, lr, momentum = rest
        direction = gradient / divisor
        if state:
            direction = state[0].copy_(flush(state[0] * momentum + direction))
        _descend(weight, direction, kept, lr)


class PortableMuon(Muon):
    def coefficients(self, tensor: Shard, lr: float, count: int) -> tuple[float, ...]:
        momentum, rate = self.config.momentum or 0.0, lr * 0.2 * math.sqrt(max(tensor.full_shape, default=1))
        return 1 - lr * self.decay(tensor), rate, momentum, 1 - momentum

    @staticmethod
    def _nesterov(weight: Tensor, gradient: Tensor, average: Tensor, *coefficients: Tensor) -> None:
        divisor, _, _, momentum, rest = coefficients
        fresh = gradient / divisor * rest
        average.copy_(flush(average * momentum + fresh))
        gradient.copy_(average * momentum + fresh)

    @staticmethod
    def _descend(weight: Tensor, direction: Tensor, *coefficients: Tensor) -> None:
        _descend(weight, direction, *coefficients[1:3])

    def _orthogonalise(self, matrices: Tensor) -> Tensor:
        assert isinstance(self.held.ops, PortableOps)
        times, tall = self.held.ops.fuse(product), matrices.shape[1] > matrices.shape[2]
        x = matrices.mT if tall else matrices
        x = (x / sqrt(total(total(x * x, 2), 1)).clamp(min=1e-7)).contiguous()
        for _ in range(ITERATIONS):
            gram = times(x, x.mT)
            x = x * QUINTIC[0] + times(gram * QUINTIC[1] + times(gram, gram) * QUINTIC[2], x)
        return x.mT if tall else x


OPTIMIZERS: dict[str, type[Optimizer]] = {
    "adamw": PortableAdamW,
    "lamb": PortableLamb,
    "muon": PortableMuon,
    "sgd": PortableSGD,
}
