"""SGD with optional momentum and decoupled weight decay."""

from torch import Tensor

from samestep.mesh.shard import Shard
from samestep.optim.base import Optimizer


class SGD(Optimizer):
    @property
    def kinds(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("momentum",) if self.config.momentum else ()

    def coefficients(self, tensor: Shard, lr: float, count: int) -> tuple[float, ...]:
        return 1 - lr * self.decay(tensor), -lr

    def step(self, gradient: Tensor, coefficients: Tensor) -> None:
        self.apply(self._rule, gradient, coefficients)

    def _rule(self, weight: Tensor, gradient: Tensor, *rest: Tensor) -> None:
        *state, divisor, kept, rate = rest
        direction = gradient / divisor
        if self.config.momentum:
            direction = state[0].mul_(self.config.momentum).add_(direction)
        weight.mul_(kept).addcmul_(direction, rate)
