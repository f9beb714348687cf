"""Anderson acceleration, one sequence at a time.

Every coefficient and every decision to stop belongs to one row, so a sequence's answer does not depend,
beyond rounding, on which others share its micro-batch.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

MEMORY = 5
RIDGE = 1e-4


class Field(Protocol):
    """A force on states whose first dim is the rows."""

    def __call__(self, state: Tensor, /) -> Tensor: ...

    def select(self, rows: Tensor) -> Self:
        """The same force on some of the rows."""


class Solution(NamedTuple):
    state: Tensor  # the start, for a row that did not converge
    force: Tensor  # [rows] norm of the force at `state`, where it converged
    converged: Tensor  # [rows]
    iterations: Tensor  # [rows] evaluations of the force


def row_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(_flat(x), dim=1)


def anderson(
    field: Field,
    start: Tensor,
    tolerance: Callable[[Tensor, Tensor], Tensor],
    limit: int,
    damping: float,
    never_backwards: bool = False,
) -> Solution:
    """Find where `field` vanishes. `tolerance(state, rows)` is the force that is small enough for each.

    Extrapolation seeks a small force, so in a nonlinear field it can be trapped where the force dips without
    vanishing. With `never_backwards`, a step against the force gives way to a plain one, which goes through.
    """
    count, device = len(start), start.device
    u = _flat(start)
    solution = Solution(
        start.clone(),
        u.new_full((count,), torch.inf),
        torch.zeros(count, dtype=torch.bool, device=device),
        torch.full((count,), limit, device=device),
    )
    rows = torch.arange(count, device=device)
    live = torch.ones_like(solution.converged)
    history = _History(u)
    for iteration in range(1, limit + 1):
        state = _shaped(u, start)
        force = _flat(field(state))
        size = row_norms(force)
        done = (size <= tolerance(state, rows)) & size.isfinite() & live
        if done.any():
            finished = rows[done]
            solution.state[finished], solution.force[finished] = state[done], size[done]
            solution.converged[finished], solution.iterations[finished] = True, iteration
            live &= ~done
            kept = live.nonzero()[:, 0]
            if len(kept) == 0:
                break
            # Dropping rows copies every buffer, so wait until it saves a quarter of the work.
            if 4 * len(kept) <= 3 * len(rows):
                rows, live, u, force = rows[kept], live[kept], u[kept], force[kept]
                field = field.select(kept)
                history.keep(kept)
        plain = u.add(force, alpha=damping)
        mixed = history.extrapolate(plain, force)
        if never_backwards:
            mixed = torch.where((mixed - u).mul_(force).sum(1, keepdim=True) < 0, plain, mixed)
        u = mixed
    return solution


class _History:
    """The last few changes of force and of proposal, each pair scaled to a unit change of force."""

    def __init__(self, u: Tensor) -> None:
        rows, size = u.shape
        # A slot that is still zero gets a zero coefficient.
        self.forces = u.new_zeros(rows, MEMORY, size)
        self.proposals = u.new_zeros(rows, MEMORY, size)
        self.gram = u.new_zeros(rows, MEMORY, MEMORY)
        self.ridge = RIDGE * torch.eye(MEMORY, dtype=u.dtype, device=u.device)
        self.last: tuple[Tensor, Tensor] | None = None
        self.slot = 0

    def keep(self, rows: Tensor) -> None:
        self.forces, self.proposals, self.gram = self.forces[rows], self.proposals[rows], self.gram[rows]
        if self.last is not None:
            self.last = self.last[0][rows], self.last[1][rows]

    def extrapolate(self, proposal: Tensor, force: Tensor) -> Tensor:
        """Correct `proposal` by the mix of past changes that best cancels `force`."""
        last, self.last = self.last, (proposal, force)
        if last is None:
            return proposal
        slot, self.slot = self.slot, (self.slot + 1) % MEMORY
        change = force - last[1]
        scale = torch.linalg.vector_norm(change, dim=1, keepdim=True).reciprocal_().nan_to_num_(posinf=0.0)
        self.forces[:, slot] = change.mul_(scale)
        torch.sub(proposal, last[0], out=self.proposals[:, slot]).mul_(scale)
        self.gram[:, slot] = self.gram[:, :, slot] = change[:, None].bmm(self.forces.mT)[:, 0]
        # The _ex form does not raise: a row that has blown up must not stop the others.
        mix = torch.linalg.solve_ex(self.gram + self.ridge, force[:, None].bmm(self.forces.mT).mT).result
        return proposal - mix.mT.bmm(self.proposals)[:, 0]


def _flat(x: Tensor) -> Tensor:
    return (torch.view_as_real(x) if x.is_complex() else x).flatten(1)


def _shaped(flat: Tensor, like: Tensor) -> Tensor:
    if like.is_complex():
        return torch.view_as_complex(flat.view(-1, *like.shape[1:], 2))
    return flat.view(-1, *like.shape[1:])
