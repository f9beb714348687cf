"""Forces whose fixed points give the adjoint a, the solution of (∂F/∂z)ᵀ a = -∇ℓ(z*)."""

import cmath
import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.field import Cost, Field, Jacobian, PerRow, row_norms
from samestep.eqprop.loop import tf32


@dataclass
class Anchor(PerRow):
    """The free state, and what the second phase needs to know there."""

    state: Tensor  # z* [rows, ...]
    field: Field
    jacobian: Jacobian
    cost: Cost


class Estimator(PerRow, ABC):
    """A force on states [rows, copies, ...] that start from zero. `euler` says which solver will relax it."""

    def __init__(self, anchor: Anchor, config: EqpropConfig, euler: bool) -> None:
        self.anchor, self.config = anchor, config
        self.rounds = config.rounds_correction and not euler and anchor.state.is_cuda
        self.keeps_steadiest = config.t2sel > 0  # or else Euler's last estimate

    @property
    def steps(self) -> int:
        """How many Euler takes."""
        return self.config.t2sel if self.keeps_steadiest else self.config.t2

    @abstractmethod
    def __call__(self, state: Tensor, /) -> Tensor: ...

    @abstractmethod
    def first_force(self) -> Tensor:
        """The force at zero, which costs no pass through the network."""

    @abstractmethod
    def noise(self) -> Tensor:
        """[rows] size of the force's rounding error, below which it cannot be driven."""

    @abstractmethod
    def estimate(self, state: Tensor, /) -> Tensor:
        """a [rows, ...]."""


class Adjoint(Estimator):
    """The linear equation itself. This is implicit differentiation, not equilibrium propagation."""

    def __init__(self, anchor: Anchor, config: EqpropConfig, euler: bool) -> None:
        super().__init__(anchor, config, euler)
        self.pull = anchor.cost.gradient(anchor.state[:, None]).contiguous()

    def __call__(self, a: Tensor) -> Tensor:
        with tf32(self.rounds):
            product = self.anchor.jacobian.transposed_times(a[:, 0])
        return product[:, None].sub_(a, alpha=self.anchor.field.decay).add_(self.pull)

    def first_force(self) -> Tensor:
        return self.pull

    def noise(self) -> Tensor:
        return self.pull.new_zeros(len(self.pull))  # its error is relative to the pull, however small

    def estimate(self, a: Tensor) -> Tensor:
        return a[:, 0]


class Nudged(Estimator):
    """Copies of the state, each pulled on by the loss with its own strength. Works on offsets u = z - z*.

    One copy is plain equilibrium propagation, two are a real pair, and more lie on a complex circle.
    """

    shared = ("nudges", "readout")

    def __init__(self, anchor: Anchor, config: EqpropConfig, euler: bool) -> None:
        super().__init__(anchor, config, euler)
        self.keeps_steadiest &= config.holo > 0
        pair = config.holo == 2
        self.tracks = pair and euler and config.track
        # Sharing is exact under tracking, so the fast step's fallback need not pay for both products either.
        self.shares = pair and (config.holofast or not euler or (self.tracks and config.solver != "euler"))
        # Anderson mixes past forces, so its force must be a function of the state alone.
        self.refresh = config.corr_every if euler else 1
        self.calls = 0
        self.held: Tensor | None = None

        count = max(config.holo, 1)
        radius = config.hr if config.holo else config.beta
        # The lower half of the circle mirrors the upper, so only the upper is relaxed, and counts twice.
        turns = range(count // 2 + 1)
        nudges = [radius * cmath.exp(2j * cmath.pi * k / count) for k in turns]
        shares = [(1 if 2 * k % count == 0 else 2) / count for k in turns]
        z = anchor.state
        table = torch.tensor([nudges, shares], dtype=z.dtype.to_complex(), device=z.device)
        table = table.view(2, -1, *[1] * (z.ndim - 1))
        self.nudges, shares_of_circle = table if count > 2 else table.real  # [copies, 1, ...]
        self.readout = -shares_of_circle / self.nudges

    def alone(self, index: int) -> Self:
        """One of the copies, without the others. Their estimates add up to the whole one."""
        one = copy.copy(self)
        one.nudges, one.readout, one.shares = self.nudges[index, None], self.readout[index, None], False
        return one

    def __call__(self, u: Tensor) -> Tensor:
        anchor = self.anchor
        z = anchor.state[:, None] + u
        # F(z) - F(z*): what the free phase left over must not pass for a response to the nudge.
        force = anchor.field.feedback(z.flatten(0, 1)).view_as(u)
        force.sub_(anchor.jacobian.value[:, None]).sub_(u, alpha=anchor.field.decay)
        force.addcmul_(self.nudges, anchor.cost.gradient(z), value=-1)
        if not self.config.correction:
            return force
        if self.held is None or self.calls % self.refresh == 0:
            # The correction is linear in u, so its rounding stays a small part of it. G's would swamp the nudge.
            with tf32(self.rounds):
                self.held = self._correction(u)
        self.calls += 1
        return force.sub_(self.held)

    def _correction(self, u: Tensor) -> Tensor:
        """(J - Jᵀ) times each offset. Subtracting it makes the copies respond through Jᵀ, as a must."""
        jacobian = self.anchor.jacobian
        if self.tracks:
            middle = u.mean(1)
            jacobian, u = self.anchor.field.linearise(self.anchor.state + middle), u - middle[:, None]
        if self.shares:
            half = jacobian.skew_times((u[:, 0] - u[:, 1]) / 2)
            return torch.stack([half, -half], 1)
        return torch.stack([jacobian.skew_times(offset) for offset in u.unbind(1)], 1)

    def first_force(self) -> Tensor:
        return -self.nudges * self.anchor.cost.gradient(self.anchor.state[:, None])

    def noise(self) -> Tensor:
        # The force is a difference between values of G, and cannot be more exact than they are.
        z, value = self.anchor.state, self.anchor.jacobian.value
        return 4 * torch.finfo(z.dtype).eps * len(self.nudges) ** 0.5 * (row_norms(z) + row_norms(value))

    def estimate(self, u: Tensor) -> Tensor:
        return (u * self.readout).sum(1).real
