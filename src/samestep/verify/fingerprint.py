"""A few numbers that stand for a tensor, and add up over its shards, so that nothing is gathered or kept."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from samestep.mesh.partition import BLOCK

SKETCH = 16  # numbers in a sketch
BLOCKS_AT_ONCE = 1024

_draw = np.random.default_rng(0)
# Odd, so that changing any one element always changes the hash.
_MULTIPLIERS = _draw.integers(1 << 64, size=BLOCK, dtype=np.uint64) | np.uint64(1)
_PROJECTION = torch.from_numpy(_draw.standard_normal((BLOCK, SKETCH)))


def _scramble(values: np.ndarray) -> np.ndarray:
    for multiplier in _MULTIPLIERS[:2]:
        values = (values ^ (values >> np.uint64(31))) * multiplier
    return values


def _blocks(values: Tensor, first: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """[blocks] places among all blocks, and [blocks, BLOCK] fp32 values, a bounded piece at a time."""
    for piece in values.split(BLOCKS_AT_ONCE * BLOCK):
        rows = np.zeros((-(-len(piece) // BLOCK), BLOCK), dtype=np.float32)
        rows.reshape(-1)[: len(piece)] = piece.cpu().float().numpy()
        yield np.arange(first + 1, first + 1 + len(rows), dtype=np.uint64), rows
        first += len(rows)


def hash_of(values: Tensor, first_block: int) -> int:
    """Of a flat shard's bits. A tensor's hash is the sum of its shards', modulo 2**64, however it is cut."""
    total = 0
    for places, rows in _blocks(values, first_block):
        total += int(_scramble(rows.view(np.uint32) @ _MULTIPLIERS + places * _MULTIPLIERS[2]).sum())
    return total % (1 << 64)


def sketch_of(values: Tensor, first_block: int) -> np.ndarray:
    """[SKETCH] random projections of a flat shard. They keep ratios exactly, and distances roughly."""
    total = torch.zeros(SKETCH, dtype=torch.float64)
    for places, rows in _blocks(values, first_block):
        signs = torch.from_numpy(1.0 - 2.0 * (_scramble(places) >> np.uint64(63)))
        total += signs @ torch.from_numpy(rows).double() @ _PROJECTION
    return total.numpy()
