"""Where every element lives: flat buffers of fixed-size blocks, dealt out to the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from samestep.mesh.shard import Shard
from samestep.mesh.tree import Span, split_evenly

# Slices start and shards are cut on block edges, so that no block's norm, and no vectorised kernel's
# scalar tail, depends on the layout.
BLOCK = 1024


def blocks_in(numel: int) -> int:
    return -(-numel // BLOCK)


@dataclass(frozen=True)
class FlatShard:
    """A shard at `offset` in some flat buffer, padded with zeros to whole blocks."""

    shard: Shard
    offset: int
    tensor: int  # index of the full tensor
    block: int  # index of its first block among all blocks of all tensors

    @property
    def size(self) -> int:
        return blocks_in(self.shard.numel) * BLOCK

    def padded(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.size]

    def values(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.shard.numel]


class Partition:
    """The same table on every rank, for all ranks.

    A rank *computes* with the slices of its tensor-parallel index, *owns* a run of them whose gradient
    it finishes, and *updates* that run under ZeRO or else all of them.
    """

    def __init__(self, tensors: Sequence[Shard], dp: int = 1, tp: int = 1, zero: bool = False) -> None:
        self.tensors, self.dp, self.tp, self.zero = list(tensors), dp, tp, zero
        self.first_blocks: list[int] = []  # of each tensor
        self.blocks = 0
        everything = []
        for index, tensor in enumerate(tensors):
            self.first_blocks.append(self.blocks)
            for shard in tensor.all_slices():
                everything.append(FlatShard(shard, 0, index, self.blocks))
                self.blocks += blocks_in(shard.numel)
        # Slice by slice, which puts q, k and v side by side for one product.
        everything.sort(key=lambda part: part.shard.slice if part.shard.slices > 1 else -1)
        self._computed: list[list[FlatShard]] = []
        for column in range(tp):
            parts, offset = [], 0
            for part in everything:
                if part.shard.slices == 1 or part.shard.slice * tp // part.shard.slices == column:
                    parts.append(replace(part, offset=offset))
                    offset += part.size
            self._computed.append(parts)

    @property
    def ranks(self) -> range:
        return range(self.dp * self.tp)

    def computed(self, rank: int) -> list[FlatShard]:
        """Whole slices, at their offsets in the rank's flat buffer."""
        return self._computed[rank % self.tp]

    def numel(self, rank: int) -> int:
        return sum(part.size for part in self.computed(rank))

    def owners(self, rank: int) -> list[Span]:
        """The run of that buffer that each rank on its data-parallel axis owns."""
        return [
            (start * BLOCK, stop * BLOCK) for start, stop in split_evenly(self.numel(rank) // BLOCK, self.dp)
        ]

    def owned_span(self, rank: int) -> Span:
        return self.owners(rank)[rank // self.tp]

    def updated_span(self, rank: int) -> Span:
        return self.owned_span(rank) if self.zero else (0, self.numel(rank))

    def updated(self, rank: int) -> list[FlatShard]:
        """What the rank's optimizer updates. Offsets count from the start of `updated_span`."""
        return self._cut(rank, self.updated_span(rank))

    def counted(self, rank: int) -> list[FlatShard]:
        """What the rank answers for in norms and checkpoints, with the same offsets as `updated`.

        Over all ranks this is every element once: of a replicated tensor only the first copy counts.
        """
        owned = self._cut(rank, self.owned_span(rank))
        return [part for part in owned if part.shard.slices > 1 or rank % self.tp == 0]

    def _cut(self, rank: int, span: Span) -> list[FlatShard]:
        origin, parts = self.updated_span(rank)[0], []
        for part in self.computed(rank):
            start, stop = max(span[0] - part.offset, 0), min(span[1] - part.offset, part.shard.numel)
            if start < stop:
                shard = replace(part.shard, run=(start, stop))
                parts.append(
                    FlatShard(shard, part.offset + start - origin, part.tensor, part.block + start // BLOCK)
                )
        return parts
