"""Causal attention in which no token affects an earlier one, not even through a shared scale.

Queries are [batch, group, length, width], and keys and values [batch, length, width]. The batch is every row's
key heads, and a group is the query heads that share one.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.ops.attention import Cache, Heads, Rotary, Scaling, stretched
from samestep.ops.portable.arithmetic import divide, exp, on_grid, total, total_up_to_one
from samestep.ops.portable.fusion import Fuse, constants, unfused
from samestep.ops.portable.layers import rms_norm, rms_norm_backward
from samestep.ops.portable.products import BITS, product
from samestep.ops.portable.scalars import cos_of_turns, power

BAND = 256  # queries at a time, each band skipping the keys after it. Part of the definition.
# Longer rows are compiled band by band, and their backward pass computes the attention weights again.
SHORT = 1024


@functools.lru_cache(maxsize=64)
def rotary(
    start: int, stop: int, width: int, theta: float, device: torch.device, scaling: Scaling = ()
) -> Rotary:
    rates = np.array([power(theta, -pair / width) for pair in range(0, width, 2)])
    rates = stretched(rates, scaling)
    turns = np.arange(start, stop, dtype=np.float64)[:, None] * (rates / math.tau)
    cos, sin = (torch.from_numpy(cos_of_turns(each)).float() for each in (turns, turns - 0.25))
    return Rotary(torch.cat([cos, cos], -1).to(device), torch.cat([-sin, sin], -1).to(device))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = cos.chunk(2, -1)[1], sin.chunk(2, -1)[1]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _weights(q: Tensor, k: Tensor, positions: Tensor | None = None) -> Tensor:
    """[batch, group × queries, keys]. Without `positions`, the queries are the last of the keys."""
    keys = torch.arange(k.shape[1], device=k.device)
    seen = keys <= (keys[-q.shape[2] :, None] if positions is None else positions)
    scores = product(q.flatten(1, 2), k.mT).unflatten(1, q.shape[1:3])
    top = torch.where(seen, scores, -torch.inf).amax(-1, keepdim=True)
    terms = torch.where(seen, exp(scores - top), 0.0)
    return (terms * divide(1.0, total_up_to_one(terms))).flatten(1, 2)


def _band(q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
    weights = _weights(q, k, positions)
    # A grid for each column of the values would depend on later tokens. So each value has its own, and its
    # unit goes into the weights, which are zero for later tokens.
    whole, unit = on_grid(v, -1, BITS)
    return product(weights * unit.mT, whole, b_is_whole=True).view(q.shape), weights


def _band_backward(
    grad: Tensor, mixed: Tensor, q: Tensor, k: Tensor, v: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    grad, mixed = grad.flatten(1, 2), mixed.flatten(1, 2)
    weights = _weights(q, k) if weights is None else weights
    grad_scores = weights * (product(grad, v.mT) - total(grad * mixed, -1))
    grad_q = product(grad_scores, k).view(q.shape)
    return grad_q, product(grad_scores.mT, q.flatten(1, 2)), product(weights.mT, grad)


def _bands(length: int) -> list[slice]:
    edges = [BAND * index for index in range(-(-length // BAND))]
    return [slice(start, stop) for start, stop in zip(edges, [*edges[1:], length], strict=True)]


def _forward(
    fuse: Fuse, heads: tuple[int, int], qkv: Tensor, cos: Tensor, sin: Tensor, numbers: Tensor, *gains: Tensor
) -> tuple[Tensor | None, ...]:
    """From [rows, length, q and k and v heads, width]: the result, and what `_backward` needs."""
    (rows, length, _, width), (eps, inverse_width, inverse_root) = qkv.shape, numbers
    q, k, v = qkv.transpose(1, 2).split([*heads, heads[1]], 1)
    q, q_scale = rms_norm(q, gains[0], eps, inverse_width) if gains else (q, None)
    k, k_scale = rms_norm(k, gains[1], eps, inverse_width) if gains else (k, None)
    q = (_rotate(q, cos, sin) * inverse_root).reshape(rows * heads[1], -1, length, width)
    k, v = _rotate(k, cos, sin).flatten(0, 1), v.flatten(0, 1)
    bands, kept = [], []
    for band in _bands(length):
        mixed, weights = fuse(_band)(q[:, :, band], k[:, : band.stop], v[:, : band.stop])
        bands.append(mixed)
        kept.append(weights if length <= SHORT else None)
    mixed = torch.cat(bands, 2).view(rows, -1, length, width).transpose(1, 2).contiguous()
    return mixed, q, k, v, q_scale, k_scale, *kept


def _backward(fuse: Fuse, inputs: int, grad: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    """`saved` is the tensors that `_forward` took, of which there are `inputs`, and then those that it returned."""
    (qkv, cos, sin, numbers, *gains), (mixed, q, k, v, q_scale, k_scale, *kept) = (
        saved[:inputs],
        saved[inputs:],
    )
    (rows, length, _, width), (_, inverse_width, inverse_root) = qkv.shape, numbers
    grad, mixed = (x.transpose(1, 2).reshape(q.shape) for x in (grad, mixed))
    bands: list[Tensor] = []
    # The last band first: it sees every key, so the others can add to its gradients.
    for band, weights in list(zip(_bands(length), kept, strict=True))[::-1]:
        seen = slice(band.stop)
        of_q, of_k, of_v = fuse(_band_backward)(
            grad[:, :, band], mixed[:, :, band], q[:, :, band], k[:, seen], v[:, seen], weights
        )
        if not bands:
            grad_k, grad_v = of_k, of_v
        else:
            grad_k[:, seen] += of_k
            grad_v[:, seen] += of_v
        bands.insert(0, of_q)
    grad_q, grad_k, grad_v = (x.view(rows, -1, length, width) for x in (torch.cat(bands, 2), grad_k, grad_v))
    grad_q, grad_k, grad_gains = _rotate(grad_q * inverse_root, cos, -sin), _rotate(grad_k, cos, -sin), []
    if gains:
        raw_q, raw_k, _ = qkv.transpose(1, 2).split([x.shape[1] for x in (grad_q, grad_k, grad_v)], 1)
        grad_q, q_terms = rms_norm_backward(grad_q, raw_q, gains[0], q_scale, inverse_width)
        grad_k, k_terms = rms_norm_backward(grad_k, raw_k, gains[1], k_scale, inverse_width)
        grad_gains = [total(terms.transpose(1, 2).flatten(0, 2), 0)[0] for terms in (q_terms, k_terms)]
    return torch.cat([x.transpose(1, 2) for x in (grad_q, grad_k, grad_v)], 2), *grad_gains


def cached(qkv: Tensor, gains: tuple[Tensor, ...], rotate: Rotary, heads: Heads, cache: Cache) -> Tensor:
    """The forward pass for tokens that continue the rows of `cache`. Its sums are exact, so its bits are the same."""
    rows, width = len(cache.slots), heads.width
    positions = cache.positions(length := len(qkv) // rows)
    eps, inverse_width, inverse_root = constants(qkv.device, heads.eps, 1 / width, 1 / math.sqrt(width))
    q, k, v = (
        qkv.reshape(rows, length, -1, width).transpose(1, 2).split([heads.queries, *[heads.keys] * 2], 1)
    )
    if gains:
        q, k = (rms_norm(x, gain, eps, inverse_width)[0] for x, gain in zip((q, k), gains, strict=True))
    here = rotate.at(positions[:, None])
    q = (_rotate(q, here.cos, here.sin) * inverse_root).reshape(rows * heads.keys, -1, length, width)
    k, v = cache.extend(_rotate(k, here.cos, here.sin), v)
    k, v = (x.flatten(0, 1)[:, : int(positions.max()) + 1] for x in (k, v))
    positions = positions.repeat_interleave(heads.keys, 0)[:, None, :, None]
    bands = [_band(q[:, :, band], k, v, positions[:, :, band])[0] for band in _bands(length)]
    return torch.cat(bands, 2).view(rows, -1, length, width).transpose(1, 2).reshape(len(qkv), -1)


class Attention(torch.autograd.Function):
    """[tokens, q and k and v] -> [tokens, heads × width]. `gains` are the QK-norm's two, or none."""

    @staticmethod
    def forward(ctx: Any, fuse: Fuse, rotate: Rotary, heads: Heads, qkv: Tensor, *gains: Tensor) -> Tensor:
        (length, width), ctx.inputs = rotate.cos.shape, 4 + len(gains)
        ctx.whole, ctx.band = (fuse, unfused) if length <= SHORT else (unfused, fuse)
        numbers = constants(qkv.device, heads.eps, 1 / width, 1 / math.sqrt(width))
        inputs = qkv.reshape(len(qkv) // length, length, -1, width), rotate.cos, rotate.sin, numbers, *gains
        saved: Any = ctx.whole(_forward)(ctx.band, (heads.queries, heads.keys), *inputs)
        ctx.save_for_backward(*inputs, *saved)
        return saved[0].view(len(qkv), -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        by_head = grad.reshape(saved[ctx.inputs].shape)
        grad_qkv, *grad_gains = ctx.whole(_backward)(ctx.band, ctx.inputs, by_head, *saved)
        return None, None, None, grad_qkv.view(len(grad), -1), *grad_gains
