"""Attention as one autograd node, with queries in bands that skip the keys after them."""

import functools
from typing import Any

import torch
from torch import Tensor

from samestep.mesh.tree import split_evenly
from samestep.ops.attention import Heads, Rotary, by_head, causal_mask, gain_by_head, repeat_heads
from samestep.ops.cpu.kernels import unit_rows, unit_rows_backward

# Queries go in up to this many bands, of at least this many.
BANDS, BAND_QUERIES = 4, 64

_causal_mask = functools.lru_cache(maxsize=16)(causal_mask)


def _weights(q: Tensor, k: Tensor) -> Tensor:
    """[batch, queries, keys], where the queries are the last of the keys."""
    future = _causal_mask(q.shape[1], k.shape[1], q.dtype, q.device)
    return torch.baddbmm(future, q, k.mT, alpha=q.shape[2] ** -0.5).softmax(-1)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rotate: Rotary, shape: Heads, *gains: Tensor) -> Tensor:
        heads, kv_heads, (length, width) = shape.queries, shape.keys, rotate.cos.shape
        qk, v = by_head(qkv, length, width).split([heads + kv_heads, kv_heads])
        normed: tuple[Tensor, ...] = ()
        if gains:
            raw, gain = qk.view(-1, width), gain_by_head(gains, shape)
            unit, norms = unit_rows(raw, shape.eps)
            qk, normed = unit.view(qk.shape) * gain, (raw, unit, norms, gain)
        q, k = rotate(qk).split([heads, kv_heads])
        q, k, v = (repeat_heads(x, heads).reshape(-1, length, width) for x in (q, k, v))

        bands = split_evenly(length, max(1, min(BANDS, length // BAND_QUERIES)))
        mixed, weights = qkv.new_empty(len(qkv) // length, length, heads, width), []
        for start, stop in bands:
            weights.append(_weights(q[:, start:stop], k[:, :stop]))
            band = weights[-1].bmm(v[:, :stop]).view(heads, -1, stop - start, width)
            mixed[:, start:stop] = band.permute(1, 2, 0, 3)
        ctx.save_for_backward(q, k, v, *weights, *normed)
        ctx.rotate, ctx.shape, ctx.bands = rotate, shape, bands
        return mixed.view(len(qkv), -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *saved = ctx.saved_tensors
        rotate, heads, kv_heads = ctx.rotate, ctx.shape.queries, ctx.shape.keys
        length, width = rotate.cos.shape
        grad_mixed = by_head(grad, length, width).view(q.shape)
        every = q.new_empty(3, *q.shape)
        grad_q, grad_k, grad_v = every
        # The last band first: it sees every key, so it can write where the others add.
        for (start, stop), weights in reversed(list(zip(ctx.bands, saved, strict=False))):
            band = grad_mixed[:, start:stop].contiguous()
            scores = torch._softmax_backward_data(band.bmm(v[:, :stop].mT), weights, -1, weights.dtype)
            grad_q[:, start:stop] = scores.bmm(k[:, :stop])
            if stop == length:
                torch.bmm(scores.mT, q[:, start:stop], out=grad_k)
                torch.bmm(weights.mT, band, out=grad_v)
            else:
                grad_k[:, :stop] += scores.mT.bmm(q[:, start:stop])
                grad_v[:, :stop] += weights.mT.bmm(band)
        every = every.view(3 * heads, -1, length, width)
        if kv_heads != heads:
            every = torch.cat([every[:heads], every[heads:].unflatten(0, (2 * kv_heads, -1)).sum(1)])
        grad_qk, grad_v = every.split([heads + kv_heads, kv_heads])
        grad_qk, grad_gains = _unrotation(rotate)(grad_qk), []
        if normed := saved[len(ctx.bands) :]:
            raw, unit, norms, gain = normed
            products = (grad_qk.view(unit.shape) * unit).split([heads * len(grad), kv_heads * len(grad)])
            grad_gains = [product.sum(0) for product in products]
            grad_qk = unit_rows_backward(grad_qk.mul_(gain).view(unit.shape), raw, norms).view(grad_qk.shape)
        grad_qkv = torch.cat([grad_qk.permute(1, 2, 0, 3), grad_v.permute(1, 2, 0, 3)], 2)
        return grad_qkv.reshape(len(grad), -1), None, None, *grad_gains


@functools.lru_cache(maxsize=8)
def _unrotation(rotate: Rotary) -> Rotary:
    """The inverse, with the scores' factor folded in."""
    scale = rotate.cos.shape[1] ** -0.5
    return Rotary((rotate.cos.float() * scale).to(rotate.cos), (rotate.sin.float() * -scale).to(rotate.sin))
