"""The exact product on a GPU's int8 units, as one Triton kernel.

`torch._int_mm` takes no batches, and would write three int32 matrices for each float32 one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samestep.ops.cuda.gpu import current_gpu

TILE = {"ROWS": 128, "COLUMNS": 64, "TERMS": 64, "num_warps": 8}
STAGES = 4
GROUP = 8  # tiles of rows that run side by side, and so share their columns in the cache


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]
    a_high, a_low, b_high, b_low, row_units, column_units, out, m, n, k,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    matrix, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    first, within = tile // (GROUP * across) * GROUP, tile % (GROUP * across)
    height = min(down - first, GROUP)
    top, left = (first + within % height) * ROWS, within // height * COLUMNS
    row, column = matrix.to(tl.int64) * m + top, matrix.to(tl.int64) * n + left
    # Past the edge, a tile reads the last line again and stores nothing.
    i, j = tl.minimum(tl.arange(0, ROWS), m - 1 - top), tl.minimum(tl.arange(0, COLUMNS), n - 1 - left)
    in_a, in_b = i[:, None] * k + tl.arange(0, TERMS)[None, :], j[None, :] * k + tl.arange(0, TERMS)[:, None]
    a_high, a_low, b_high, b_low = a_high + row * k, a_low + row * k, b_high + column * k, b_low + column * k

    highs = tl.zeros((ROWS, COLUMNS), tl.int32)
    middles = tl.zeros((ROWS, COLUMNS), tl.int32)
    lows = tl.zeros((ROWS, COLUMNS), tl.int32)
    for start in range(0, k, TERMS):
        # Four products from two planes: Karatsuba's third plane costs more to read than it saves.
        a1, a0 = tl.load(a_high + start + in_a), tl.load(a_low + start + in_a)
        b1, b0 = tl.load(b_high + start + in_b), tl.load(b_low + start + in_b)
        highs = tl.dot(a1, b1, highs, out_dtype=tl.int32)
        middles = tl.dot(a1, b0, middles, out_dtype=tl.int32)
        lows = tl.dot(a0, b0, lows, out_dtype=tl.int32)
        middles = tl.dot(a0, b1, middles, out_dtype=tl.int32)
    exact = (highs.to(tl.int64) << 14) + (middles.to(tl.int64) << 7) + lows.to(tl.int64)
    scaled = exact.to(tl.float32) * tl.load(row_units + row + i)[:, None]
    scaled *= tl.load(column_units + column + j)[None, :]
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    tl.store(out + row * n + left + (i * n + j), scaled, (top + i < m) & (left + j < n))


def _empty_result(
    a_high: Tensor, a_low: Tensor, b_high: Tensor, b_low: Tensor, row: Tensor, column: Tensor
) -> Tensor:
    return row.new_empty(*a_high.shape[:-1], b_high.shape[-2])


@torch.library.custom_op("samestep::gpu_product", mutates_args=())
def gpu_product(
    a_high: Tensor, a_low: Tensor, b_high: Tensor, b_low: Tensor, row: Tensor, column: Tensor
) -> Tensor:
    """[..., m, n] from int8 limbs [..., m, k] and [..., n, k], where k is a multiple of the tile's terms."""
    inputs = [tensor.contiguous() for tensor in (a_high, a_low, b_high, b_low, row, column)]
    out = _empty_result(*inputs)
    (m, n), k = out.shape[-2:], a_high.shape[-1]
    tiles = out.numel() // (m * n) * triton.cdiv(m, TILE["ROWS"]) * triton.cdiv(n, TILE["COLUMNS"])
    _kernel[tiles,](*inputs, out, m, n, k, GROUP=GROUP, num_stages=current_gpu().stages(STAGES), **TILE)
    return out


gpu_product.register_fake(_empty_result)
