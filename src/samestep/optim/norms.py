"""Norms of whole tensors from their shards, with the same bits on any layout and one collective."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import BLOCK, Partition
from samestep.ops.reference import Ops


class Norms:
    """Each rank sends the sum of squares of each of its blocks, and all add those up in the same order."""

    def __init__(self, mesh: Mesh, partition: Partition, ops: Ops) -> None:
        self.world, self.ops = mesh.world, ops
        self._longest = max(map(partition.updated_numel, partition.ranks)) // BLOCK
        places = np.empty(partition.blocks, dtype=np.int64)  # of each tensor's blocks among those sent
        for rank in partition.ranks:
            for part in partition.counted(rank):
                first, count = rank * self._longest + part.offset // BLOCK, part.size // BLOCK
                places[part.block : part.block + count] = np.arange(first, first + count)
        self._places = torch.from_numpy(places).to(mesh.device)
        self._edges = torch.tensor([*partition.first_blocks, partition.blocks]).to(mesh.device)

    def squares(self, flats: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """Each tensor's squared norm in float64, for each of some buffers laid out like the master weights."""
        mine = flats[0].new_zeros((len(flats), self._longest), dtype=torch.float64)
        for row, flat in zip(mine, flats, strict=True):
            if len(flat):
                row[: len(flat) // BLOCK] = self.ops.block_squares(flat, dtype)
        everyone = self.world.all_gather(mine).transpose(0, 1).reshape(len(flats), -1)
        return [self.ops.segment_sums(row.index_select(0, self._places), self._edges) for row in everyone]
