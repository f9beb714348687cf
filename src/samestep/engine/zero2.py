"""`--zero 2` and `3`: no rank keeps a whole gradient.

Ranks take micro-batches in turn, and send each bucket to its owners as soon as it is complete. An owner adds
what arrives along the same tree over micro-batch indices as a single process would, so no bit changes.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from samestep.engine.reducer import Compute, Reducer, write_gradient
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import Bucket, Partition
from samestep.mesh.tree import bracketed, maximal_subtrees
from samestep.ops.reference import Ops


class ShardedReducer(Reducer):
    """`each_pass(close_buckets)` surrounds a micro-batch, so that ZeRO-3 can gather its weights."""

    def __init__(
        self,
        mesh: Mesh,
        partition: Partition,
        parameters: Sequence[Tensor],
        micro_batches: int,
        sums: int,
        single_backward: bool,
        ops: Ops,
        each_pass: Callable[[Callable[[int], None]], AbstractContextManager[None]],
    ) -> None:
        ranks, self._each_pass = mesh.dp.size, each_pass
        assigned = [range(rank, micro_batches, ranks) for rank in range(ranks)]
        super().__init__(mesh, partition, parameters, assigned, sums, single_backward, ops)
        self._rounds = [range(first, min(first + ranks, micro_batches)) for first in assigned[0]]
        # This rank's shard of the sum of each subtree that is waiting for its right sibling.
        depth = max(len(maximal_subtrees((0, each.stop), micro_batches)) for each in self._rounds)
        self._shards = torch.zeros(
            depth, partition.updated_numel(mesh.rank), dtype=self.wide, device=mesh.device
        )
        self._round = self._rounds[0]
        self._held: dict[int, Tensor | None] = {}
        self._in_flight: tuple[Bucket, range, Callable[[], Tensor]] | None = None

    def _accumulate(self, compute: Compute) -> None:
        me = self.mesh.dp.index
        for each in self._rounds:
            self._round = each
            with self._each_pass(self.close_buckets):
                self._micro_batch(each[me] if me < len(each) else None, compute)
            self.close_buckets(0)

    def _take(self, place: int, gradient: Tensor | None) -> None:
        self._held[place] = gradient

    def _bucket_complete(self, index: int) -> None:
        bucket, dp = self.buckets[index], self.mesh.dp
        if not bucket.places:
            return
        self._add_arrivals()
        senders = [rank < len(self._round) for rank in range(dp.size)]
        flat = self._shards.new_empty(bucket.numel if senders[dp.index] else 0, dtype=self.dtype)
        if senders[dp.index]:
            for place in bucket.places:
                part = self.parts[place]
                start = part.offset - bucket.span.start
                values = flat.narrow(0, start, part.shard.numel)
                write_gradient(values.view(part.shard.shape), self._held.pop(place))
                padding_ends = None if place == bucket.places[-1] else start + part.size
                flat[start + part.shard.numel : padding_ends].zero_()
        self._in_flight = bucket, self._round, dp.scatter_runs(flat, bucket.numel // dp.size, senders)

    def _add_arrivals(self) -> None:
        """Wait for the bucket that was sent last, and join its leaves to the subtrees so far."""
        if self._in_flight is None:
            return
        (bucket, indices, received), self._in_flight = self._in_flight, None
        shards = self._shards[:, bucket.updated]
        before = dict(zip(maximal_subtrees((0, indices.start), self.micro_batches), shards, strict=False))
        nodes = before | {(index, index + 1): leaf for index, leaf in zip(indices, received(), strict=True)}
        for node, shard in zip(maximal_subtrees((0, indices.stop), self.micro_batches), shards, strict=False):
            if node not in before:
                self.ops.add_up(shard, bracketed(nodes, node))

    def _gradient(self) -> Tensor:
        self._add_arrivals()
        return self._shards[0]
