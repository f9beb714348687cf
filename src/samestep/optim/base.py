"""An optimizer over the flat master weights that one rank updates. A single process holds them all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import BLOCK, FlatShard, Partition
from samestep.mesh.shard import Shard
from samestep.ops.reference import FlatSegment, Ops
from samestep.optim.config import OptimConfig


@dataclass(frozen=True)
class HeldWeights:
    """The weights that this rank updates, laid out as `partition.updated` says."""

    mesh: Mesh
    partition: Partition
    ops: Ops
    master: Tensor  # fp32
    rounded: Tensor  # the same in the working type, or `master` itself


class Optimizer(ABC):
    """Updates the full tensors numbered in `tensors`, as far as this rank holds them.

    A subclass works out each tensor's `coefficients` on the host, and in `step` passes elementwise rules to
    `apply`. A rule runs in cache-sized pieces on a CPU and as one compiled kernel on a GPU, so it may not read
    a value. Where a shard was cut must not change its result.
    """

    kinds: tuple[str, ...] = ()  # of state, each with one fp32 number for each weight

    def __init__(self, config: OptimConfig, held: HeldWeights, tensors: set[int]) -> None:
        self.config, self.held, self.tensors = config, held, tensors
        self.parts = [part for part in held.partition.updated(held.mesh.rank) if part.tensor in tensors]
        self.places: list[FlatShard] = []  # the same parts, at their offsets in the state
        neighbours: dict[int, list[FlatShard]] = {}  # by their distance from their state
        numel = 0
        for part in self.parts:
            self.places.append(replace(part, offset=numel))
            neighbours.setdefault(part.offset - numel, []).append(part)
            numel += part.size
        self.state = {kind: held.master.new_zeros(numel) for kind in self.kinds}

        self._segments = []
        for shift, parts in neighbours.items():
            start, stop = parts[0].offset, parts[-1].offset + parts[-1].size
            counts = [(part.tensor, part.size // BLOCK) for part in parts]
            indices, blocks = zip(*counts, strict=True)
            of_block = torch.from_numpy(np.repeat(indices, blocks)).to(held.master.device)
            self._segments.append((slice(start, stop), slice(start - shift, stop - shift), counts, of_block))

    def decay(self, tensor: Shard) -> float:
        return self.config.wd if len(tensor.full_shape) > 1 else 0.0

    @abstractmethod
    def coefficients(self, tensor: Shard, lr: float, count: int) -> tuple[float, ...]:
        """The numbers that the `count`th update of `tensor` needs."""

    @abstractmethod
    def step(self, gradient: Tensor, coefficients: Tensor) -> None:
        """`gradient` is a sum, laid out like the master weights, and may be overwritten.

        `coefficients` has a row for each tensor: whether it moves, the gradient's divisor, then its own numbers.
        """

    def apply(
        self,
        rule: Callable[..., None],
        gradient: Tensor,
        coefficients: Tensor,
        state: bool = True,
        last: bool = True,
    ) -> None:
        """Call `rule(weight, gradient, *state, divisor, *coefficients)`, which works in place.

        After the `last` rule of a step, the weights are also rounded to the working type.
        """
        held, segments = self.held, []
        for span, place, tensors, of_block in self._segments:
            arrays = [
                held.master[span],
                gradient[span],
                *(each[place] for each in self.state.values() if state),
            ]
            rounded = held.rounded[span].view(-1, BLOCK) if last and held.rounded is not held.master else None
            segments.append(
                FlatSegment([array.view(-1, BLOCK) for array in arrays], rounded, tensors, of_block)
            )
        held.ops.update(rule, segments, coefficients)

    def shards(self, kind: str, parts: Sequence[FlatShard]) -> list[tuple[Shard, Tensor]]:
        """Views of one kind of state, for those of `parts` that this optimizer updates."""
        shifts = {
            (p.tensor, p.shard.slice): s.offset - p.offset
            for p, s in zip(self.parts, self.places, strict=True)
        }
        return [
            (part.shard, self.state[kind].narrow(0, part.offset + shifts[key], part.shard.numel))
            for part in parts
            if (key := (part.tensor, part.shard.slice)) in shifts
        ]
