"""Which part of which full tensor a rank holds."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from samestep.mesh.tree import split_evenly


@dataclass(frozen=True)
class Shard:
    """A run of elements of one slice of a full tensor.

    The recipe cuts the tensor along `dim` into `slices`; the layout cuts a flattened slice into runs.
    """

    name: str
    full_shape: tuple[int, ...]
    dim: int = 0
    slices: int = 1
    slice: int = 0
    run: tuple[int, int] | None = None  # None is the whole slice

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole slice."""
        if self.slices == 1:
            return self.full_shape
        start, stop = split_evenly(self.full_shape[self.dim], self.slices)[self.slice]
        return (*self.full_shape[: self.dim], stop - start, *self.full_shape[self.dim + 1 :])

    @property
    def span(self) -> tuple[int, int]:
        return self.run or (0, math.prod(self.shape))

    @property
    def numel(self) -> int:
        return self.span[1] - self.span[0]

    def all_slices(self) -> list["Shard"]:
        return [replace(self, slice=index, run=None) for index in range(self.slices)]

    def slice_of(self, full: Tensor) -> Tensor:
        """A view of the whole slice in the full tensor."""
        if self.slices == 1:
            return full
        start, stop = split_evenly(self.full_shape[self.dim], self.slices)[self.slice]
        return full.narrow(self.dim, start, stop - start)

    def take(self, full: Tensor) -> Tensor:
        """This shard's elements of the full tensor, flat."""
        return self.slice_of(full).reshape(-1)[self.span[0] : self.span[1]]


def join(pieces: list[tuple[Shard, Tensor]], full: Tensor | None = None) -> Tensor:
    """The full tensor from flat shards that cover it once."""
    first, values = pieces[0]
    full = values.new_empty(first.full_shape) if full is None else full
    for whole in first.all_slices():
        target = whole.slice_of(full)
        flat = target.view(-1) if target.is_contiguous() else values.new_empty(whole.numel)
        for shard, part in pieces:
            if shard.slice == whole.slice:
                flat[shard.span[0] : shard.span[1]] = part
        if not target.is_contiguous():
            target.copy_(flat.view(whole.shape))
    return full
