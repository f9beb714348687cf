"""The summation tree in one pass, and the sums behind norms."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from samestep.mesh.partition import BLOCK
from samestep.mesh.tree import Terms


@triton.jit
def _subtree(terms: tl.tuple, places: tl.tensor) -> Any:
    """Unrolled when it is compiled. `terms` is a pointer, or a pair of terms."""
    if isinstance(terms, tl.tensor):
        return tl.load(terms + places).to(tl.float32)
    else:
        return _subtree(terms[0], places) + _subtree(terms[1], places)


@triton.jit
def _add_up(out: tl.tensor, terms: tl.tuple, BLOCK: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, _subtree(terms, places))


def add_up(out: Tensor, terms: Terms) -> None:
    if len(out):
        _add_up[(len(out) // BLOCK,)](out, terms, BLOCK)


@triton.jit
def _block_squares(flat: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr, TYPE: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64)
    values = tl.load(flat + block * BLOCK + tl.arange(0, BLOCK)).to(TYPE)
    tl.store(sums + block, tl.sum(values * values))


def block_squares(flat: Tensor, dtype: torch.dtype) -> Tensor:
    sums = flat.new_empty(len(flat) // BLOCK, dtype=torch.float64)
    _block_squares[(len(sums),)](
        flat, sums, BLOCK, tl.float64 if dtype == torch.float64 else tl.float32, num_warps=2
    )
    return sums


@triton.jit
def _segment_sums(values: tl.tensor, edges: tl.tensor, sums: tl.tensor, TILE: tl.constexpr) -> None:
    segment = tl.program_id(0)
    start, stop = tl.load(edges + segment), tl.load(edges + segment + 1)
    total = tl.zeros([TILE], tl.float64)
    while start < stop:
        places = start + tl.arange(0, TILE)
        total += tl.load(values + places, places < stop, 0.0)
        start += TILE
    tl.store(sums + segment, tl.sum(total))


def segment_sums(values: Tensor, edges: Tensor) -> Tensor:
    sums = values.new_empty(len(edges) - 1)
    _segment_sums[(len(sums),)](values, edges, sums, 1024)
    return sums
