"""Forces whose fixed points give the adjoint a, the solution of (∂F/∂z)ᵀ a = -∇ℓ(z*)."""

import cmath
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import torch
from torch import Tensor

from samestep.engine.objective import IGNORE
from samestep.eqprop.anderson import Field
from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.holomorphic import complex_block, complex_softmax, times_real
from samestep.eqprop.jacobian import Jacobian


@dataclass(frozen=True)
class Anchor:
    """The free state, and what the second phase needs to know there."""

    state: Tensor  # z* [rows, length, dim]
    jacobian: Jacobian
    head: Tensor  # [vocab, dim]
    targets: Tensor  # [rows, length]

    def select(self, rows: Tensor) -> Self:
        return replace(
            self, state=self.state[rows], jacobian=self.jacobian.select(rows), targets=self.targets[rows]
        )

    def loss_gradient(self, z: Tensor) -> Tensor:
        """∇ℓ for z [rows, copies, length, dim].

        ℓ is the *summed* loss. A mean would shrink the nudge by the number of tokens, down into rounding.
        """
        logits = times_real(z, self.head.T)
        chances = complex_softmax(logits) if z.is_complex() else logits.softmax(-1)
        wanted, counted = self._labels
        return times_real(chances, self.head).sub_(wanted).mul_(counted)

    @cached_property
    def _labels(self) -> tuple[Tensor, Tensor]:
        """Each target's row of the head, and 1 where the target counts."""
        targets = self.targets[:, None]
        return self.head[targets.clamp(min=0)], (targets != IGNORE)[..., None].to(self.head.dtype)


class Estimator(Field, Protocol):
    """A force on states [rows, copies, length, dim] that start from zero."""

    steps: int  # that Euler takes
    keeps_steadiest: bool  # or else Euler's last estimate

    def first_force(self) -> Tensor:
        """The force at zero, which costs no pass through the block."""

    def noise(self) -> Tensor:
        """[rows] size of the force's rounding error, below which it cannot be driven."""

    def estimate(self, state: Tensor) -> Tensor:
        """a [rows, length, dim]."""


class Adjoint:
    """The linear equation itself. This is implicit differentiation, not equilibrium propagation."""

    def __init__(self, anchor: Anchor, config: EqpropConfig, euler: bool) -> None:
        self.anchor, self.config, self.euler = anchor, config, euler
        self.steps, self.keeps_steadiest = config.t2sel or config.t2, config.t2sel > 0
        self.pull = anchor.loss_gradient(anchor.state[:, None])

    def __call__(self, a: Tensor) -> Tensor:
        jacobian = self.anchor.jacobian
        return jacobian.transposed_times(a[:, 0])[:, None].sub_(a, alpha=jacobian.block.decay).add_(self.pull)

    def select(self, rows: Tensor) -> Self:
        return type(self)(self.anchor.select(rows), self.config, self.euler)

    def first_force(self) -> Tensor:
        return self.pull

    def noise(self) -> Tensor:
        return self.pull.new_zeros(len(self.pull))  # its error is relative to the pull, however small

    def estimate(self, a: Tensor) -> Tensor:
        return a[:, 0]


class Nudged:
    """Copies of the state, each pulled on by the loss with its own strength. Works on offsets u = z - z*.

    One copy is plain equilibrium propagation, two are a real pair, and more lie on a complex circle.
    """

    def __init__(self, anchor: Anchor, config: EqpropConfig, euler: bool) -> None:
        self.anchor, self.config, self.euler = anchor, config, euler
        self.keeps_steadiest = config.holo > 0 and config.t2sel > 0
        self.steps = config.t2sel if self.keeps_steadiest else config.t2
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
        table = torch.tensor([nudges, shares], dtype=z.dtype.to_complex(), device=z.device)[:, :, None, None]
        self.nudges, shares_of_circle = table if count > 2 else table.real  # [copies, 1, 1]
        self.readout = -shares_of_circle / self.nudges

    def __call__(self, u: Tensor) -> Tensor:
        anchor, block = self.anchor, self.anchor.jacobian.block
        z = anchor.state[:, None] + u
        flat = z.flatten(0, 1)
        moved = complex_block(block, flat) if z.is_complex() else block(flat, self.config.sdpa)
        # F(z) - F(z*): what the free phase left over must not pass for a response to the nudge.
        force = moved.view_as(u).sub_(anchor.jacobian.value[:, None]).sub_(u, alpha=block.decay)
        force.addcmul_(self.nudges, anchor.loss_gradient(z), value=-1)
        if self.config.correction:
            if self.held is None or self.calls % self.refresh == 0:
                self.held = self._correction(u)
            self.calls += 1
            force.sub_(self.held)
        return force

    def _correction(self, u: Tensor) -> Tensor:
        """(J - Jᵀ) times each offset. Subtracting it makes the copies respond through Jᵀ, as a must."""
        jacobian = self.anchor.jacobian
        if self.tracks:
            middle = u.mean(1)
            jacobian, u = Jacobian.at(jacobian.block, self.anchor.state + middle), u - middle[:, None]
        if self.shares:
            half = jacobian.skew_times((u[:, 0] - u[:, 1]) / 2)
            return torch.stack([half, -half], 1)
        return torch.stack([jacobian.skew_times(offset) for offset in u.unbind(1)], 1)

    def select(self, rows: Tensor) -> Self:
        return type(self)(self.anchor.select(rows), self.config, self.euler)

    def first_force(self) -> Tensor:
        return -self.nudges * self.anchor.loss_gradient(self.anchor.state[:, None])

    def noise(self) -> Tensor:
        # The force is a difference between values of G, and cannot be more exact than they are.
        z, value = self.anchor.state, self.anchor.jacobian.value
        size = z.flatten(1).norm(dim=1) + value.flatten(1).norm(dim=1)
        return 4 * torch.finfo(z.dtype).eps * len(self.nudges) ** 0.5 * size

    def estimate(self, u: Tensor) -> Tensor:
        return (u * self.readout).sum(1).real
