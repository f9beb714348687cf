"""QK-norm and rotary positions in one pass, each way.

The grid is [tiles, 2]: a program takes ROWS pairs of a token and a head, of the queries or of the keys, and holds
each head as the two halves that the rotation mixes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _locate(
    cos: tl.tensor,
    sin: tl.tensor,
    starts: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
) -> Any:
    """Each element's token and column, whether it exists, and its angle. HALF is WIDTH / 2 padded to a power of two."""
    heads = tl.where(tl.program_id(1) == 0, QUERIES, KEYS)
    pairs, half = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, HALF)[None, :]
    token, inside = pairs // heads, (pairs < tokens * heads) & (half < WIDTH // 2)
    column = (pairs % heads + tl.program_id(1) * QUERIES) * WIDTH + half
    position = token % length
    if starts is not None:
        position += tl.load(starts + token // length, token < tokens, 0).to(tl.int32)
    angle = position * WIDTH + WIDTH // 2 + half
    return (
        token.to(tl.int64),
        column,
        inside,
        tl.load(cos + angle, inside, 0.0),
        tl.load(sin + angle, inside, 0.0),
    )


@triton.jit
def _halves(at: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> Any:
    return tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + WIDTH // 2, inside, 0.0).to(tl.float32)


@triton.jit
def _gain(q_gain: tl.tensor, k_gain: tl.tensor, WIDTH: tl.constexpr, HALF: tl.constexpr) -> Any:
    half = tl.arange(0, HALF)[None, :]
    q1, q2 = _halves(q_gain + half, half < WIDTH // 2, WIDTH)
    k1, k2 = _halves(k_gain + half, half < WIDTH // 2, WIDTH)
    return tl.where(tl.program_id(1) == 0, q1, k1), tl.where(tl.program_id(1) == 0, q2, k2)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    qkv: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    starts: tl.tensor,
    qk: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    eps: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token, column, inside, c, s = _locate(cos, sin, starts, tokens, length, QUERIES, KEYS, WIDTH, HALF, ROWS)
    x1, x2 = _halves(qkv + token * ((QUERIES + 2 * KEYS) * WIDTH) + column, inside, WIDTH)
    if q_gain is not None:
        g1, g2 = _gain(q_gain, k_gain, WIDTH, HALF)
        scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / WIDTH + eps)[:, None]
        x1, x2 = x1 * scale * g1, x2 * scale * g2
    at = qk + token * ((QUERIES + KEYS) * WIDTH) + column
    tl.store(at, x1 * c - x2 * s, inside)
    tl.store(at + WIDTH // 2, x2 * c + x1 * s, inside)


@triton.jit
def _backward(
    qkv: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    grad: tl.tensor,
    grad_gains: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    eps: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token, column, inside, c, s = _locate(cos, sin, None, tokens, length, QUERIES, KEYS, WIDTH, HALF, ROWS)
    place = token * ((QUERIES + 2 * KEYS) * WIDTH) + column
    d1, d2 = _halves(grad + place, inside, WIDTH)
    d1, d2 = d1 * c + d2 * s, d2 * c - d1 * s
    if q_gain is not None:
        x1, x2 = _halves(qkv + place, inside, WIDTH)
        scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / WIDTH + eps)[:, None]
        x1, x2, half = x1 * scale, x2 * scale, tl.arange(0, HALF)
        share = grad_gains + (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * WIDTH + half
        tl.store(share, tl.sum(d1 * x1, 0), half < WIDTH // 2)
        tl.store(share + WIDTH // 2, tl.sum(d2 * x2, 0), half < WIDTH // 2)
        g1, g2 = _gain(q_gain, k_gain, WIDTH, HALF)
        d1, d2 = d1 * g1, d2 * g2
        along = tl.sum(d1 * x1 + d2 * x2, 1)[:, None] / WIDTH
        d1, d2 = (d1 - x1 * along) * scale, (d2 - x2 * along) * scale
    tl.store(grad + place, d1, inside)
    tl.store(grad + place + WIDTH // 2, d2, inside)


def tiling(tokens: int, queries: int, width: int) -> tuple[int, int, int]:
    """The count of tiles, then HALF and ROWS."""
    half = triton.next_power_of_2(width // 2)
    rows = min(128, 2048 // half)
    return -(-tokens * queries // rows), half, rows


def rotate(
    qkv: Tensor,
    gains: tuple[Any, Any],
    cos: Tensor,
    sin: Tensor,
    queries: int,
    keys: int,
    eps: float,
    starts: Tensor | None = None,
) -> Tensor:
    """[tokens, q and k and v] -> [tokens, q and k]. Rows begin at `starts`, or else fill the tables."""
    (length, width), tokens = cos.shape, len(qkv)
    if starts is not None:
        length = tokens // len(starts)
    tiles, *tile = tiling(tokens, queries, width)
    qk = qkv.new_empty(tokens, (queries + keys) * width)
    sizes = (tokens, length, eps, queries, keys, width, *tile)
    # Unfused, so that the kernels with and without `starts` cannot round differently.
    _forward[tiles, 2](qkv, *gains, cos, sin, starts, qk, *sizes, enable_fp_fusion=False)
    return qk


def rotate_backward_(
    grad: Tensor,
    qkv: Tensor,
    gains: tuple[Any, Any],
    cos: Tensor,
    sin: Tensor,
    queries: int,
    keys: int,
    eps: float,
) -> Tensor:
    """Takes `grad`, shaped like `qkv`, back through `rotate`. Returns the gains' gradients as [2, tiles, width]."""
    (length, width), tokens = cos.shape, len(qkv)
    tiles, *tile = tiling(tokens, queries, width)
    shares = qkv.new_empty(2, tiles, width, dtype=torch.float32)
    _backward[tiles, 2](qkv, *gains, cos, sin, grad, shares, tokens, length, eps, queries, keys, width, *tile)
    return shares
