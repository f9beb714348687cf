"""An optimizer over the run of the flat weights that a rank updates. One process is the longest run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import FlatShard, Partition
from samestep.mesh.shard import Shard
from samestep.optim.config import OptimConfig


class Optimizer(ABC):
    """Updates the full tensors numbered in `tensors`, as far as this rank holds them."""

    kinds: tuple[str, ...] = ()  # of state, each with one fp32 number for each weight

    def __init__(
        self, config: OptimConfig, mesh: Mesh, partition: Partition, master: Tensor, tensors: set[int]
    ) -> None:
        self.config, self.mesh, self.partition = config, mesh, partition
        self.master, self.tensors = master, tensors
        self.parts = [part for part in partition.updated(mesh.rank) if part.tensor in tensors]
        self.places: list[FlatShard] = []  # the same parts, at their offsets in the state
        numel = 0
        for part in self.parts:
            self.places.append(replace(part, offset=numel))
            numel += part.size
        self.state = {kind: master.new_zeros(numel) for kind in self.kinds}

    def decay(self, part: FlatShard) -> float:
        return self.config.wd if len(part.shard.full_shape) > 1 else 0.0

    @abstractmethod
    def step(self, gradient: Tensor, lr: float, counts: Sequence[int]) -> None:
        """`counts[tensor]` is which update of that tensor this is, or 0 to leave it alone.

        `gradient` is laid out like `master`, and may be overwritten.
        """

    def shards(self, kind: str, parts: Sequence[FlatShard]) -> list[tuple[Shard, Tensor]]:
        """Views of the state for those of `parts`, which lie within the updated run, that have any."""
        shifts = {
            (p.tensor, p.shard.slice): s.offset - p.offset
            for p, s in zip(self.parts, self.places, strict=True)
        }
        return [
            (part.shard, self.state[kind].narrow(0, part.offset + shifts[key], part.shard.numel))
            for part in parts
            if (key := (part.tensor, part.shard.slice)) in shifts
        ]
