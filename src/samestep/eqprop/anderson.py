"""Anderson acceleration, one row at a time.

Every coefficient and every decision to stop belongs to one row, so a row's answer does not depend, beyond
rounding, on which others share its micro-batch.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from samestep.eqprop import loop
from samestep.eqprop.field import flat, row_norms

RIDGE = 1e-4


class Anderson(loop.Solver):
    """Finds where `field` vanishes, by mixing the last `memory` plain steps u + damping · field(u).

    Args:
        tolerance: [rows] norms of the force that are small enough, or one fraction of the state's norm.
        never_backwards: Replace a step against the force with a plain one. Mixing seeks a small force, so in a
            nonlinear field it can be trapped where the force dips without vanishing.
        one_more_step: Let a row that has met its tolerance take the step that is already computed.
    """

    shared = ("ridge",)
    drop_at = 0.75  # dropping rows copies every buffer

    def __init__(
        self,
        field: Callable[[Tensor], Tensor],
        start: Tensor,
        tolerance: Tensor | float,
        damping: float,
        memory: int,
        never_backwards: bool = False,
        one_more_step: bool = False,
    ) -> None:
        super().__init__(start)
        self.field, self.tolerance, self.damping, self.memory = field, tolerance, damping, memory
        self.never_backwards, self.one_more_step = never_backwards, one_more_step
        u = flat(self.state)
        rows, size = u.shape
        self.last_force, self.last_plain = torch.empty_like(u), torch.empty_like(u)
        # Changes from one iteration to the next, each pair scaled to a unit change of force. A slot that is
        # still zero gets a zero coefficient.
        self.force_changes = u.new_zeros(rows, memory, size)
        self.plain_changes = u.new_zeros(rows, memory, size)
        self.gram = u.new_zeros(rows, memory, memory)
        self.ridge = RIDGE * torch.eye(memory, dtype=u.dtype, device=u.device)

    def phase(self, iteration: int) -> int:
        return iteration and 1 + (iteration - 1) % self.memory

    def step(self, iteration: int) -> None:
        u, force = flat(self.state), flat(self.field(self.state))
        size = row_norms(force)
        enough = self.tolerance if isinstance(self.tolerance, Tensor) else self.tolerance * row_norms(u)
        going_on = self.moving & ~((size <= enough) & (size < torch.inf))
        torch.where(self.moving, size, self.force, out=self.force)
        self.iterations += self.moving

        new = plain = u.add(force, alpha=self.damping)
        if iteration:
            new = plain - self._mix(plain, force, self.phase(iteration) - 1)
            if self.never_backwards:
                new = torch.where((new - u).mul_(force).sum(1, keepdim=True) < 0, plain, new)
        self.last_force.copy_(force)
        self.last_plain.copy_(plain)
        torch.where((self.moving if self.one_more_step else going_on)[:, None], new, u, out=u)
        self.moving.copy_(going_on)

    def _mix(self, plain: Tensor, force: Tensor, slot: int) -> Tensor:
        """Record the newest change in `slot`, and return the mix of past changes that best cancels `force`."""
        change = force - self.last_force
        scale = torch.linalg.vector_norm(change, dim=1, keepdim=True).reciprocal_().nan_to_num_(posinf=0.0)
        self.force_changes[:, slot] = change.mul_(scale)
        torch.sub(plain, self.last_plain, out=self.plain_changes[:, slot]).mul_(scale)
        self.gram[:, slot] = self.gram[:, :, slot] = _dots(self.force_changes, change)
        weights = _solve(self.gram + self.ridge, _dots(self.force_changes, force)[:, :, None])
        if loop.masks(force):
            return (weights * self.plain_changes).sum(1)
        return weights.mT.bmm(self.plain_changes)[:, 0]


def _dots(vectors: Tensor, other: Tensor) -> Tensor:
    """[rows, memory, size] · [rows, size] -> [rows, memory]."""
    if loop.masks(other):  # a product with so few outputs would leave most of a GPU idle
        return (vectors * other[:, None]).sum(2)
    return other[:, None].bmm(vectors.mT)[:, 0]


def _solve(matrices: Tensor, sides: Tensor) -> Tensor:
    """Small positive definite systems. Neither way raises: a row that has blown up must not stop the others."""
    if not loop.masks(sides):
        return torch.linalg.solve_ex(matrices, sides).result
    # Gauss-Jordan, since torch may pick a library that a CUDA graph cannot capture.
    table = torch.cat([matrices, sides], 2)
    for i in range(table.shape[1]):
        pivot_row = table[:, i] / table[:, i, i, None]
        table = table.addcmul(table[:, :, i, None], pivot_row[:, None], value=-1)
        table[:, i] = pivot_row
    return table[:, :, -1:]
