"""What the solvers need to know about a network: its force, that force's Jacobian, and its cost.

autodiff.py derives all three from ordinary modules. transformer/ writes them out by hand, for speed.
"""

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor


class PerRow:
    """Holds tensors whose first dim is the rows of a micro-batch, so that solvers can drop finished rows."""

    shared: ClassVar[tuple[str, ...]] = ()
    """Attributes that are tensors, but the same for every row."""

    def select(self, rows: Tensor) -> Self:
        """A copy with only these rows."""
        some = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, PerRow):
                setattr(some, name, value.select(rows))
            elif isinstance(value, Tensor) and name not in self.shared:
                setattr(some, name, value[rows])
        return some


class Jacobian(PerRow, ABC):
    """Products with J = ∂G/∂z at one state. They are new tensors with no graph."""

    value: Tensor  # G at that state

    @abstractmethod
    def times(self, u: Tensor) -> Tensor:
        """J u."""

    @abstractmethod
    def transposed_times(self, u: Tensor) -> Tensor:
        """Jᵀ u."""

    def skew_times(self, u: Tensor) -> Tensor:
        """(J - Jᵀ) u, the correction. u may be complex."""
        if u.is_complex():
            return torch.complex(self.skew_times(u.real), self.skew_times(u.imag))
        return self.times(u).sub_(self.transposed_times(u))


class Field(PerRow, ABC):
    """The force on states [rows, ...] under one micro-batch's input: F(z) = constant - decay·z + G(z)."""

    x: Tensor  # the input
    decay: float
    bounded: ClassVar[bool] = False
    """True if G is, so that no state can run away."""

    @abstractmethod
    def start(self) -> Tensor:
        """Where relaxation begins. Callers leave it unchanged."""

    @abstractmethod
    def feedback(self, z: Tensor) -> Tensor:
        """G(z), as a new tensor. z may hold several copies of each row, next to each other."""

    @abstractmethod
    def force(self, z: Tensor, feedback: Tensor) -> Tensor:
        """F(z), given G(z)."""

    @abstractmethod
    def linearise(self, z: Tensor) -> Jacobian:
        """The Jacobian of G at z."""

    def __call__(self, z: Tensor) -> Tensor:
        return self.force(z, self.feedback(z))


class Cost(PerRow, ABC):
    """The loss ℓ of a state, against one micro-batch's targets."""

    counts: Tensor  # [rows] targets in each row

    @abstractmethod
    def __call__(self, z: Tensor) -> Tensor:
        """[rows, targets] losses, zero for a target that does not count."""

    @abstractmethod
    def gradient(self, z: Tensor) -> Tensor:
        """∇ℓ for z [rows, copies, ...].

        ℓ is the *summed* loss. A mean would shrink the nudge by the number of targets, down into rounding.
        """


class ByHand(ABC):
    """A force or a cost that builds its own `Field` or `Cost`, whose derivatives need no autograd."""

    @abstractmethod
    def bind(self, tensor: Tensor, /) -> Any:
        """The `Field` for these inputs, or the `Cost` for these targets, at the present weights."""


def flat(x: Tensor) -> Tensor:
    """[rows, ...] -> real [rows, numbers]."""
    return (torch.view_as_real(x) if x.is_complex() else x).flatten(1)


def row_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(flat(x), dim=1)


def along_rows(values: Tensor, like: Tensor) -> Tensor:
    """[rows] -> [rows, 1, ...], to broadcast against `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))
