"""Where every element lives: flat buffers of fixed-size blocks, in buckets that the ranks share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from samestep.mesh.shard import Shard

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


@dataclass(frozen=True)
class Bucket:
    """Neighbouring tensors of a rank's flat buffer that are exchanged together. Each rank owns one run of it.

    It ends in padding that makes the runs equally long, so that the backend can all-gather it in place.
    """

    places: range  # of its shards in `Partition.computed`
    span: slice  # of the flat buffer
    owned: slice  # this rank's run, in the flat buffer
    updated: slice  # the same run, in the buffers that this rank's optimizer updates

    @property
    def numel(self) -> int:
        return self.span.stop - self.span.start


class Partition:
    """Which rank holds which elements. Every rank builds the same table, for all ranks.

    A rank *computes* with the slices of its tensor-parallel index, and *owns* a run of each bucket, whose
    gradient it finishes. Under ZeRO it *updates* those runs, laid end to end, and otherwise all that it
    computes with. `bucket_of` gives each tensor's bucket; by default there is one.
    """

    def __init__(
        self, tensors: Sequence[Shard], dp: int = 1, tp: int = 1, zero: int = 0, bucket_of: Sequence[int] = ()
    ) -> None:
        self.tensors, self.dp, self.tp, self.zero = list(tensors), dp, tp, zero
        self.first_blocks: list[int] = []  # of each tensor
        self.blocks = 0
        buckets: list[list[FlatShard]] = [[] for _ in range(max(bucket_of, default=0) + 1)]
        for index, tensor in enumerate(tensors):
            self.first_blocks.append(self.blocks)
            for shard in tensor.all_slices():
                buckets[bucket_of[index] if bucket_of else 0].append(FlatShard(shard, 0, index, self.blocks))
                self.blocks += blocks_in(shard.numel)
        for bucket in buckets:  # slice by slice, which puts q, k and v side by side for one product
            bucket.sort(key=lambda part: part.shard.slice if part.shard.slices > 1 else -1)

        self._computed: list[list[FlatShard]] = [[] for _ in range(tp)]
        self._extents: list[list[tuple[range, slice]]] = [[] for _ in range(tp)]  # of each bucket
        for column, parts in enumerate(self._computed):
            offset = 0
            for bucket in buckets:
                first, start = len(parts), offset
                for part in bucket:
                    if part.shard.slices == 1 or part.shard.slice * tp // part.shard.slices == column:
                        parts.append(replace(part, offset=offset))
                        offset += part.size
                offset += -offset % (dp * BLOCK)
                self._extents[column].append((range(first, len(parts)), slice(start, offset)))

    @property
    def ranks(self) -> range:
        return range(self.dp * self.tp)

    def computed(self, rank: int) -> list[FlatShard]:
        """Whole slices, at their offsets in the rank's flat buffer."""
        return self._computed[rank % self.tp]

    def numel(self, rank: int) -> int:
        return self._extents[rank % self.tp][-1][1].stop

    def buckets(self, rank: int) -> list[Bucket]:
        buckets = []
        for places, span in self._extents[rank % self.tp]:
            length = (span.stop - span.start) // self.dp
            start = span.start + rank // self.tp * length
            owned, sharded = slice(start, start + length), slice(span.start // self.dp, span.stop // self.dp)
            buckets.append(Bucket(places, span, owned, sharded if self.zero else owned))
        return buckets

    def updated_numel(self, rank: int) -> int:
        return self.buckets(rank)[-1].updated.stop if self.zero else self.numel(rank)

    def updated(self, rank: int) -> list[FlatShard]:
        """What the rank's optimizer updates, at its offsets in the master weights."""
        return self._owned(rank) if self.zero else self.computed(rank)

    def unique_shards(self, rank: int) -> list[FlatShard]:
        """This rank's shards without replicas, for norms and checkpoints, with the same offsets as `updated`.

        Over all ranks this is every element once: of a replicated tensor only the first copy counts.
        """
        return [part for part in self._owned(rank) if part.shard.slices > 1 or rank % self.tp == 0]

    def _owned(self, rank: int) -> list[FlatShard]:
        parts, computed = [], self.computed(rank)
        for bucket in self.buckets(rank):
            shift = bucket.updated.start - bucket.owned.start
            for part in (computed[place] for place in bucket.places):
                start = max(bucket.owned.start - part.offset, 0)
                stop = min(bucket.owned.stop - part.offset, part.shard.numel)
                if start < stop:
                    shard, block = replace(part.shard, run=(start, stop)), part.block + start // BLOCK
                    parts.append(FlatShard(shard, part.offset + start + shift, part.tensor, block))
        return parts
