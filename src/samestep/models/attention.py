"""From projected queries, keys and values to mixed values: QK-norm, rotary positions, causal attention."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.mesh.tree import split_evenly
from samestep.models.config import TransformerConfig
from samestep.models.kernels import by_hand, unit_rows, unit_rows_backward

# Queries go in up to this many bands, of at least this many, each skipping the keys after it.
BANDS, BAND_QUERIES = 4, 64


@dataclass(frozen=True, eq=False)
class Rotation:
    """Rotary positions, [length, head_dim]. The first half of `sin` is negated."""

    cos: Tensor
    sin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return (x * self.cos).addcmul_(x.roll(x.shape[-1] // 2, -1), self.sin)


@functools.lru_cache(maxsize=8)
def rotation(
    start: int, stop: int, width: int, theta: float, dtype: torch.dtype, device: torch.device
) -> Rotation:
    rates = 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    angles = torch.outer(torch.arange(start, stop, dtype=torch.float32), rates)
    cos, sin = angles.cos(), angles.sin()
    return Rotation(torch.cat([cos, cos], -1).to(device, dtype), torch.cat([-sin, sin], -1).to(device, dtype))


def attention(
    qkv: Tensor,
    gains: tuple[Tensor, ...],
    rotate: Rotation,
    config: TransformerConfig,
    flash: bool,
    past: list[Tensor] | None,
) -> Tensor:
    """[tokens, q and k and v] -> [tokens, heads × head_dim]. `past` collects keys and values for sampling."""
    if not flash and past is None and by_hand(qkv):
        return _Attention.apply(qkv, rotate, config, *gains)
    heads, kv_heads = config.heads, config.kv_heads
    qk, v = _by_head(qkv, rotate).split([heads + kv_heads, kv_heads])
    if gains:
        qk = F.rms_norm(qk, gains[0].shape, None, config.norm_eps) * _gain(gains, config)
    q, k = rotate(qk).split([heads, kv_heads])
    if past is not None:
        k, v = past[:] = [torch.cat(pair, 2) for pair in zip(past, (k, v), strict=True)] if past else [k, v]
    k, v = _repeat(k, heads), _repeat(v, heads)
    if flash and q.shape[2] in (1, k.shape[2]):
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1)
    else:
        mixed = _weights(q.flatten(0, 1), k.flatten(0, 1)).bmm(v.flatten(0, 1)).view(q.shape)
    return mixed.permute(1, 2, 0, 3).reshape(len(qkv), -1)


def _by_head(x: Tensor, rotate: Rotation) -> Tensor:
    """[tokens, heads × head_dim] -> [heads, rows, length, head_dim]."""
    length, width = rotate.cos.shape
    return x.reshape(len(x) // length, length, -1, width).permute(2, 0, 1, 3).contiguous()


def _gain(gains: tuple[Tensor, ...], config: TransformerConfig) -> Tensor:
    each = [gains[0]] * config.heads + [gains[1]] * config.kv_heads
    return torch.cat(each).view(-1, 1, 1, config.head_dim)


def _repeat(x: Tensor, heads: int) -> Tensor:
    """Each key or value head once for every query head of its group."""
    return x if len(x) == heads else x[:, None].expand(-1, heads // len(x), -1, -1, -1).flatten(0, 1)


def _future(queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((queries, keys), -torch.inf, dtype=dtype, device=device).triu(keys - queries + 1)


_known_future = functools.lru_cache(maxsize=16)(_future)


def _weights(q: Tensor, k: Tensor) -> Tensor:
    """[batch, queries, keys], where the queries are the last of the keys."""
    future = (_future if torch.compiler.is_compiling() else _known_future)(
        q.shape[1], k.shape[1], q.dtype, q.device
    )
    return torch.baddbmm(future, q, k.mT, alpha=q.shape[2] ** -0.5).softmax(-1)


class _Attention(torch.autograd.Function):
    """The same arithmetic as one node. On CPU, autograd's bookkeeping and copies cost as much as it does."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rotate: Rotation, config: TransformerConfig, *gains: Tensor) -> Tensor:
        heads, kv_heads, (length, width) = config.heads, config.kv_heads, rotate.cos.shape
        qk, v = _by_head(qkv, rotate).split([heads + kv_heads, kv_heads])
        normed: tuple[Tensor, ...] = ()
        if gains:
            raw, gain = qk.view(-1, width), _gain(gains, config)
            unit, norms = unit_rows(raw, config.norm_eps)
            qk, normed = unit.view(qk.shape) * gain, (raw, unit, norms, gain)
        q, k = rotate(qk).split([heads, kv_heads])
        q, k, v = (_repeat(x, heads).reshape(-1, length, width) for x in (q, k, v))

        bands = split_evenly(length, max(1, min(BANDS, length // BAND_QUERIES)))
        mixed, weights = qkv.new_empty(len(qkv) // length, length, heads, width), []
        for start, stop in bands:
            weights.append(_weights(q[:, start:stop], k[:, :stop]))
            band = weights[-1].bmm(v[:, :stop]).view(heads, -1, stop - start, width)
            mixed[:, start:stop] = band.permute(1, 2, 0, 3)
        ctx.save_for_backward(q, k, v, *weights, *normed)
        ctx.rotate, ctx.config, ctx.bands = rotate, config, bands
        return mixed.view(len(qkv), -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, *saved), rotate, heads, kv_heads = (
            ctx.saved_tensors,
            ctx.rotate,
            ctx.config.heads,
            ctx.config.kv_heads,
        )
        length, width = rotate.cos.shape
        grad_mixed = _by_head(grad, rotate).view(q.shape)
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
def _unrotation(rotate: Rotation) -> Rotation:
    """The inverse, with the scores' factor folded in."""
    scale = rotate.cos.shape[1] ** -0.5
    return Rotation((rotate.cos.float() * scale).to(rotate.cos), (rotate.sin.float() * -scale).to(rotate.sin))
