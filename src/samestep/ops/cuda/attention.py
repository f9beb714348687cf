"""Attention as two custom operators, which `torch.compile` calls as they are."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from samestep.ops.attention import Cache, Heads, Rotary
from samestep.ops.cuda import flash, qk_norm
from samestep.ops.cuda.gpu import current_gpu

# OWN, STEP, warps and pipeline stages, for 16-bit heads up to a width. They are fixed, since they decide the bits.
TILES = {
    flash.forward: {64: (64, 64, 4, 3), 128: (64, 64, 4, 3)},
    flash.query_backward: {64: (64, 32, 4, 3), 128: (64, 32, 4, 3)},
    flash.key_backward: {64: (64, 32, 4, 4), 128: (64, 64, 4, 2)},
}
TILES[flash.cached_forward] = TILES[flash.fill_cache] = TILES[
    flash.forward
]  # so that decoding equals training
SMALL_TILE = (32, 16, 4, 1)  # for fp32, for wider heads, and without matrix units


class Shape(NamedTuple):
    """What the kernels are compiled for."""

    queries: int  # heads
    keys: int
    width: int
    padded: int  # the width, as a power of two that the matrix units take
    q: int  # columns of the queries; with the keys; and with the values too
    qk: int
    qkv: int
    even: bool  # whether tiles cover a row and a head exactly, so that loads need no mask
    scale: float  # of the scores
    scale2: float  # the same, in base 2


def widest_head() -> int:
    """The widest head whose smallest tiles fit this GPU's shared memory."""
    gpu = current_gpu()
    return 128 if gpu.is_tight and not gpu.matrix_units else 256


def _tiles(kernel: Any, like: Tensor, padded: int) -> tuple[int, int, int, int]:
    gpu = current_gpu()
    if padded > 128 or like.element_size() > 2 or not gpu.matrix_units:
        return SMALL_TILE
    own, step, warps, stages = TILES[kernel][max(64, padded)]
    return own, step, warps, gpu.stages(stages)


def _launch(kernel: Any, inputs: tuple[Any, ...], length: int, width: int, queries: int, keys: int) -> None:
    padded, tokens = max(16, triton.next_power_of_2(width)), len(inputs[0])
    own, step, warps, stages = _tiles(kernel, inputs[0], padded)
    columns = (queries * width, (queries + keys) * width, (queries + 2 * keys) * width)
    even, scale = length % own == 0 and width == padded, width**-0.5
    shape = Shape(queries, keys, width, padded, *columns, even, scale, scale * math.log2(math.e))
    heads = keys if kernel in (flash.key_backward, flash.fill_cache) else queries
    fusing = kernel in (flash.query_backward, flash.key_backward)  # see `flash._mix`
    kernel[triton.cdiv(length, own), heads, tokens // length](
        *inputs, length, shape, own, step, num_warps=warps, num_stages=stages, enable_fp_fusion=fusing
    )


def attend_with_cache(
    qkv: Tensor, gains: tuple[Any, Any], rotate: Rotary, heads: Heads, cache: Cache
) -> Tensor:
    """Store the new keys and values, and give each query the bits that a training pass would."""
    qkv, counts = qkv.contiguous(), (heads.queries, heads.keys)
    qk = qk_norm.rotate(qkv, gains, rotate.cos, rotate.sin, *counts, heads.eps, cache.starts)
    mixed = qkv.new_empty(len(qkv), heads.queries * heads.width)
    held = (cache.keys, cache.values, cache.slots, cache.starts, cache.keys.shape[2])
    shape = (len(qkv) // len(cache.slots), heads.width, *counts)
    _launch(flash.fill_cache, (qk, qkv, *held), *shape)
    _launch(flash.cached_forward, (qk, mixed, *held), *shape)
    return mixed


def _outputs(qkv: Tensor, cos: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    """The mixed values, and each query's log-sum-exp as [rows, heads, length]."""
    (length, width), tokens = cos.shape, len(qkv)
    return qkv.new_empty(tokens, queries * width), qkv.new_empty(
        tokens // length, queries, length, dtype=torch.float32
    )


@torch.library.custom_op("samestep::attention", mutates_args=())
def _forward(
    qkv: Tensor,
    q_gain: Tensor | None,
    k_gain: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    queries: int,
    keys: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    qk = qk_norm.rotate(qkv, (q_gain, k_gain), cos, sin, queries, keys, eps)
    mixed, log_sums = _outputs(qkv, cos, queries)
    _launch(flash.forward, (qk, qkv, mixed, log_sums), len(cos), cos.shape[1], queries, keys)
    return mixed, log_sums, qk


@_forward.register_fake
def _(
    qkv: Tensor, q_gain: Any, k_gain: Any, cos: Tensor, sin: Tensor, queries: int, keys: int, eps: float
) -> Any:
    return *_outputs(qkv, cos, queries), qkv.new_empty(len(qkv), (queries + keys) * cos.shape[1])


@torch.library.custom_op("samestep::attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    outputs: list[Tensor],
    qkv: Tensor,
    q_gain: Tensor | None,
    k_gain: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    queries: int,
    keys: int,
    eps: float,
) -> tuple[Tensor, Tensor]:
    (mixed, log_sums, qk), shape = outputs, (len(cos), cos.shape[1], queries, keys)
    grad_qkv, deltas = torch.empty_like(qkv), torch.empty_like(log_sums)
    _launch(flash.query_backward, (qk, qkv, mixed, log_sums, grad, deltas, grad_qkv), *shape)
    _launch(flash.key_backward, (qk, qkv, log_sums, grad, deltas, grad_qkv), *shape)
    return grad_qkv, qk_norm.rotate_backward_(grad_qkv, qkv, (q_gain, k_gain), cos, sin, queries, keys, eps)


@_backward.register_fake
def _(
    grad: Tensor,
    outputs: Any,
    qkv: Tensor,
    q_gain: Any,
    k_gain: Any,
    cos: Tensor,
    sin: Any,
    queries: int,
    *_: Any,
) -> Any:
    tiles = qk_norm.tiling(len(qkv), queries, cos.shape[1])[0]
    return torch.empty_like(qkv), qkv.new_empty(2, tiles, cos.shape[1], dtype=torch.float32)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        q_gain: Any,
        k_gain: Any,
        cos: Tensor,
        sin: Tensor,
        queries: int,
        keys: int,
        eps: float,
    ) -> Tensor:
        inputs = (qkv.contiguous(), q_gain, k_gain, cos, sin)
        mixed, log_sums, qk = _forward(*inputs, queries, keys, eps)
        ctx.save_for_backward(mixed, log_sums, qk, *inputs)
        ctx.heads = queries, keys, eps
        return mixed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mixed, log_sums, qk, qkv, q_gain, *rest = ctx.saved_tensors
        grad_qkv, shares = _backward(grad.contiguous(), [mixed, log_sums, qk], qkv, q_gain, *rest, *ctx.heads)
        grad_gains = (None, None) if q_gain is None else shares.sum(1).to(q_gain.dtype).unbind()
        return grad_qkv, *grad_gains, None, None, None, None, None
