"""Norms of whole tensors from their shards, with the same bits on any layout."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from samestep.mesh.buffers import Channel
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import BLOCK, FlatShard, Partition
from samestep.ops.reference import Ops


class Norms:
    """Each tensor has one rank that adds it up: the sums of squares of its blocks go there, and are added in order.

    Only the tensors' totals are all-gathered. `squares` always takes `buffers` of them. Making one is collective.
    """

    def __init__(self, mesh: Mesh, partition: Partition, ops: Ops, buffers: int = 1) -> None:
        self.world, self.ops, self._buffers = mesh.world, ops, buffers
        edges = np.array([*partition.first_blocks, partition.blocks])
        # Runs of neighbouring tensors with about equally many blocks.
        adder = edges[:-1] * mesh.size // partition.blocks
        firsts = np.searchsorted(adder, np.arange(mesh.size + 1))  # each rank's first tensor
        parts = [
            sorted(partition.unique_shards(rank), key=lambda part: part.block) for rank in partition.ranks
        ]
        counts = np.zeros((mesh.size, mesh.size), dtype=np.int64)
        for rank, own in enumerate(parts):
            for part in own:
                counts[rank, adder[part.tensor]] += part.size // BLOCK
        self._channel = Channel(mesh.world, (counts * buffers).tolist(), torch.float64, mesh.device)

        arriving = [part for own in parts for part in own if adder[part.tensor] == mesh.rank]
        own_edges = edges[firsts[mesh.rank] : firsts[mesh.rank + 1] + 1]
        self._most = int(np.diff(firsts).max())  # tensors that any rank adds
        indices = (
            _blocks(parts[mesh.rank], [part.offset // BLOCK for part in parts[mesh.rank]]),
            _blocks(arriving, [part.block for part in arriving]).argsort(),
            own_edges - own_edges[0],
            adder * self._most + np.arange(len(adder)) - firsts[adder],
        )
        # The blocks to send; the order to add those that arrive; where each tensor's end; where its total will be.
        self._sent, self._order, self._edges, self._places = (
            torch.from_numpy(each).to(mesh.device) for each in indices
        )

    def squares(self, flats: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """Collective: each tensor's squared norm in float64, for buffers laid out like the master weights."""
        if len(self._sent):
            for column, flat in zip(self._channel.outbox.view(-1, self._buffers).T, flats, strict=True):
                column.copy_(self.ops.block_squares(flat, dtype).index_select(0, self._sent))
        self._channel.send()
        totals = self._channel.outbox.new_zeros(self._buffers, self._most)
        if len(self._order):
            for row, blocks in zip(
                totals, torch.cat(self._channel.inbox).view(-1, self._buffers).T, strict=True
            ):
                sums = self.ops.segment_sums(blocks.index_select(0, self._order), self._edges)
                row[: len(sums)] = sums
        everyone = self.world.all_gather(totals).transpose(0, 1).reshape(self._buffers, -1)
        return list(everyone.index_select(1, self._places))


def _blocks(parts: Sequence[FlatShard], firsts: Sequence[int]) -> np.ndarray:
    """The index of every block of `parts`, given that of each one's first."""
    runs = [np.arange(first, first + part.size // BLOCK) for part, first in zip(parts, firsts, strict=True)]
    return np.concatenate([np.empty(0, dtype=np.int64), *runs])
