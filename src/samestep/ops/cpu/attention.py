"""Attention, whose kernel is in csrc/attention.h. It stores no scores, so a node keeps only its input."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.ops.attention import CACHE_BLOCK, Cache, Heads, Rotary
from samestep.ops.cpu.library import kernels, require_like, settings

OUTSIDE = "a row lies outside the key-value cache"
_ARGUMENTS = struct.Struct("9P9qd")  # `Attention` in csrc/attention.h


def arguments(
    qkv: Tensor, gains: Sequence[Tensor], rotate: Rotary, heads: Heads, cache: Cache | None = None
) -> bytes:
    """Check every shape but the columns of `qkv`, and pack the addresses. All tensors are contiguous."""
    positions, tokens, width = rotate.cos.shape[0], qkv.shape[0], heads.width
    rows = tokens // positions if cache is None else cache.slots.shape[0]
    length = positions if cache is None else tokens // rows
    assert rows * length == tokens and rotate.cos.dtype is torch.float32 and rotate.cos.shape[1] == width
    for gain in gains:
        require_like(qkv, gain, (width,))
    cached, slots = [0] * 4, 0
    if cache is not None:
        cached = [each.data_ptr() for each in (cache.keys, cache.values, cache.slots, cache.starts)]
        slots = cache.keys.shape[0]
        require_like(qkv, cache.keys, (slots, heads.keys, positions, width))
        assert positions % CACHE_BLOCK == 0 and cache.slots.dtype is cache.starts.dtype is torch.int64
    return _ARGUMENTS.pack(
        qkv.data_ptr(),
        *([gain.data_ptr() for gain in gains] or (0, 0)),
        *(rotate.cos.data_ptr(), rotate.sin.data_ptr(), *cached),
        *(slots, positions, rows, length, heads.queries, heads.keys, width, *settings(qkv), heads.eps),
    )


def attend(
    qkv: Tensor, gains: Sequence[Tensor], rotate: Rotary, heads: Heads, cache: Cache | None = None
) -> Tensor:
    qkv, gains, tokens = qkv.contiguous(), [gain.contiguous() for gain in gains], qkv.shape[0]
    require_like(qkv, qkv, (tokens, (heads.queries + 2 * heads.keys) * heads.width))
    mixed = qkv.new_empty((tokens, heads.queries * heads.width))
    if not kernels().attention(arguments(qkv, gains, rotate, heads, cache), mixed.data_ptr()):
        raise IndexError(OUTSIDE)
    return mixed


def attend_backward(
    grad: Tensor, qkv: Tensor, gains: Sequence[Tensor], rotate: Rotary, heads: Heads
) -> tuple[Tensor, ...]:
    """The gradients of `qkv` and of each gain."""
    grad, qkv, *gains = (each.contiguous() for each in (grad, qkv, *gains))
    grad_qkv, grad_gains = torch.empty_like(qkv), [torch.empty_like(gain) for gain in gains]
    kernels().attention_backward(
        arguments(qkv, gains, rotate, heads),
        *(grad.data_ptr(), grad_qkv.data_ptr()),
        *([each.data_ptr() for each in grad_gains] or (0, 0)),
    )
    return grad_qkv, *grad_gains


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rotate: Rotary, heads: Heads, *gains: Tensor) -> Tensor:
        ctx.save_for_backward(qkv, *gains)
        ctx.rotate, ctx.heads = rotate, heads
        return attend(qkv, gains, rotate, heads)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, *gains = ctx.saved_tensors
        grad_qkv, *grad_gains = attend_backward(grad, qkv, gains, ctx.rotate, ctx.heads)
        return grad_qkv, None, None, *grad_gains
