"""A whole transformer block as one autograd node, or without gradients as one call. The bits are those of its parts."""

import struct
from typing import Any

import torch
from torch import Tensor

from samestep.ops.attention import Cache, Heads, Rotary
from samestep.ops.cpu import attention, layers, products
from samestep.ops.cpu.library import kernels, require_like
from samestep.ops.reference import BlockWeights

_BLOCK = struct.Struct("P" + "Pq" * 4 + "P" + "Pq" * 3 + "d")  # `Block` in csrc/block.h


def in_one_call(
    x: Tensor, weights: BlockWeights, rotate: Rotary, heads: Heads, cache: Cache | None
) -> Tensor:
    """The forward pass in fp32."""
    dim, ffn = x.shape[1], weights.gate.shape[0]
    inner, shared = heads.queries * heads.width, heads.keys * heads.width
    shapes = (
        (dim,),
        (inner, dim),
        (shared, dim),
        (shared, dim),
        (dim, inner),
        (dim,),
        (ffn, dim),
        (ffn, dim),
        (dim, ffn),
    )
    x, *tensors = (each.contiguous() for each in (x, *weights.tensors()))
    fields: list[int] = []
    for tensor, shape in zip(tensors, shapes, strict=False):
        require_like(x, tensor, shape)
        fields += (tensor.data_ptr(), shape[0])[: len(shape)]  # a matrix has its outputs too
    arguments, out = attention.arguments(x, tensors[len(shapes) :], rotate, heads, cache), torch.empty_like(x)
    if not kernels().block(_BLOCK.pack(*fields, heads.eps), arguments, x.data_ptr(), out.data_ptr()):
        raise IndexError(attention.OUTSIDE)
    return out


class Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, rotate: Rotary, heads: Heads, own_products: bool, *tensors: Tensor
    ) -> Tensor:
        w = BlockWeights.of(tensors)
        normed = layers.rms_norm(x, w.attention_gain, heads.eps)
        qkv = products.linear(normed, (w.q, w.k, w.v), own_products)
        mixed = attention.attend(qkv, w.qk_gains, rotate, heads)
        stream = products.linear(mixed, (w.output,), own_products).add_(x)
        renormed = layers.rms_norm(stream, w.mlp_gain, heads.eps)
        both = products.linear(renormed, (w.gate, w.up), own_products)
        gated = layers.swiglu(both)
        ctx.save_for_backward(x, normed, qkv, mixed, stream, renormed, both, gated, *tensors)
        ctx.rotate, ctx.heads = rotate, heads
        return products.linear(gated, (w.down,), own_products).add_(stream)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, normed, qkv, mixed, stream, renormed, both, gated, *tensors = ctx.saved_tensors
        w, rotate, heads = BlockWeights.of(tensors), ctx.rotate, ctx.heads
        inner, grad_down = products.linear_backward(grad, gated, (w.down,))
        inner = layers.swiglu_backward(inner, both)
        inner, *grad_gate_and_up = products.linear_backward(inner, renormed, (w.gate, w.up))
        inner, grad_mlp_gain = layers.rms_norm_backward(inner, stream, w.mlp_gain, heads.eps)
        grad = inner.add_(grad)
        inner, grad_output = products.linear_backward(grad, mixed, (w.output,))
        inner, *grad_qk_gains = attention.attend_backward(inner, qkv, w.qk_gains, rotate, heads)
        inner, *grad_qkv = products.linear_backward(inner, normed, (w.q, w.k, w.v))
        inner, grad_gain = layers.rms_norm_backward(inner, x, w.attention_gain, heads.eps)
        grads = grad_gain, *grad_qkv, grad_output, grad_mlp_gain, *grad_gate_and_up, grad_down, *grad_qk_gains
        return inner.add_(grad), None, None, None, *grads
