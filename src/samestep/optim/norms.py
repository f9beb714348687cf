"""Norms of whole tensors from their shards, with the same bits on any layout and one collective."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import BLOCK, Partition

ROWS_AT_ONCE = {"cpu": 64, "cuda": 1 << 14}


def _block_squares(flat: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of squares of each block, added in `dtype`, as float64. No row affects another's bits."""
    rows = flat.view(-1, BLOCK)
    if flat.is_cpu and dtype == flat.dtype:
        return torch.linalg.vector_norm(rows, dim=1).double().square_()
    sums = []
    for some in rows.split(ROWS_AT_ONCE["cpu" if flat.is_cpu else "cuda"]):
        squares = some.to(dtype, copy=True).square_()
        # A GPU's own reduction arranges its threads by the number of rows, so halve by hand there.
        while not flat.is_cpu and squares.shape[1] > 1:
            squares = torch.add(*squares.chunk(2, 1))
        sums.append(squares.sum(1))
    return torch.cat(sums).double()


class Norms:
    def __init__(self, mesh: Mesh, partition: Partition) -> None:
        self.world = mesh.world
        origin = partition.updated_span(mesh.rank)[0]
        self._owned = slice(*(edge - origin for edge in partition.owned_span(mesh.rank)))
        spans = [partition.owned_span(rank) for rank in partition.ranks]
        self._longest = max(stop - start for start, stop in spans) // BLOCK
        # For each block of each tensor, its place among the rows that the ranks send.
        self._places = np.empty(partition.blocks, dtype=np.int64)
        for rank, (start, _) in enumerate(spans):
            shift = partition.updated_span(rank)[0] - start
            for part in partition.counted(rank):
                first, count = rank * self._longest + (part.offset + shift) // BLOCK, part.size // BLOCK
                self._places[part.block : part.block + count] = np.arange(first, first + count)
        self._first_blocks = np.array(partition.first_blocks)

    def squares(self, flats: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> np.ndarray:
        """[len(flats), tensors] squared norms, for buffers laid out like this rank's updated run."""
        mine = flats[0].new_zeros((len(flats), self._longest), dtype=torch.float64)
        for row, flat in zip(mine, flats, strict=True):
            if len(owned := flat[self._owned]):
                row[: len(owned) // BLOCK] = _block_squares(owned, dtype)
        everyone = self.world.all_gather(mine).transpose(0, 1).reshape(len(flats), -1).cpu().numpy()
        return np.stack([np.add.reduceat(row[self._places], self._first_blocks) for row in everyone])
