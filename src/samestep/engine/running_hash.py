"""A hash of the weights after every step, cheap enough to log always. It catches accidents, not forgers."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import BLOCK, Partition


class Checksum:
    """Each block's bits are added as 64-bit integers and weighted by its place, so no layout changes the sum."""

    def __init__(self, mesh: Mesh, partition: Partition) -> None:
        self.world = mesh.world
        factors = np.zeros(partition.updated_numel(mesh.rank) // BLOCK, dtype=np.int64)  # 0 for a replica
        for part in partition.unique_shards(mesh.rank):
            blocks = np.arange(part.size // BLOCK)
            factors[part.offset // BLOCK + blocks] = 2 * (part.block + blocks) + 1
        self._factors = torch.from_numpy(factors).to(mesh.device)

    def __call__(self, master: Tensor) -> Tensor:
        """Collective, and waits for no device. The sum's two halves, as float64 like a step's other figures."""
        blocks = master.view(-1, BLOCK).view(torch.int64)
        total = self.world.all_gather((blocks.sum(1) * self._factors).sum()[None]).sum()
        return (torch.stack([total >> 32, total]) & 0xFFFFFFFF).double()


def as_number(halves: list[float]) -> int:
    return int(halves[0]) << 32 | int(halves[1])


def chain(previous: str, checksum: int) -> str:
    """The hash of a step, from that of the step before, which is "" before the first."""
    return hashlib.sha256(f"{previous}{checksum:016x}".encode()).hexdigest()[:16]
