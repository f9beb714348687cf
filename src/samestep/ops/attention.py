"""Causal attention with QK-norm and rotary positions, in plain PyTorch."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Empty, or Llama 3's factor, its low and high counts of turns, and the context in which those are counted.
Scaling = tuple[float, ...]
# A cache is allocated and copied in blocks of this many positions. Inside one, a kernel may keep its own order.
CACHE_BLOCK = 64


@dataclass(frozen=True)
class Heads:
    """How the columns of a q, k and v projection divide into heads."""

    queries: int
    keys: int  # and as many values; each serves queries / keys query heads
    width: int
    eps: float  # of the QK-norm


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rotary positions as two tables of [length, head width]. The first half of `sin` is negated."""

    cos: Tensor
    sin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return (x * self.cos).addcmul_(x.roll(x.shape[-1] // 2, -1), self.sin)

    def at(self, positions: Tensor) -> "Rotary":
        return Rotary(self.cos[positions], self.sin[positions])


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's keys and values for generation, and where among them the rows of one call belong.

    The rows of a call are equally long, so a short one is padded on the right. Whatever a slot holds beyond a
    query's position is finite, and is ignored.
    """

    keys: Tensor  # [slots, key heads, capacity, width], contiguous; after the QK-norm and the rotation
    values: Tensor  # the same. The capacity is a multiple of CACHE_BLOCK
    slots: Tensor  # int64 [rows], on the device; no two are the same
    starts: Tensor  # int64 [rows], on the device: the position of each row's first token

    def positions(self, length: int) -> Tensor:
        """[rows, length]."""
        return self.starts[:, None] + torch.arange(length, device=self.starts.device)

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store a call's [rows, key heads, length, width], and return its rows' whole slots."""
        place = self.slots[:, None], slice(None), self.positions(keys.shape[2])
        self.keys[place], self.values[place] = keys.transpose(1, 2), values.transpose(1, 2)
        return self.keys[self.slots], self.values[self.slots]


def stretched(rates: Any, scaling: Scaling) -> Any:
    """Llama 3's rates, as a tensor or an array: slow ones are divided, fast ones kept, and those between blended."""
    if not scaling:
        return rates
    factor, low, high, context = scaling
    kept = ((rates * context / math.tau - low) / (high - low)).clip(0, 1)
    return rates * (kept + (1 - kept) / factor)


@functools.lru_cache(maxsize=8)
def rotary(
    start: int,
    stop: int,
    width: int,
    theta: float,
    dtype: torch.dtype,
    device: torch.device,
    scaling: Scaling = (),
) -> Rotary:
    rates = 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    rates = stretched(rates, scaling)
    angles = torch.outer(torch.arange(start, stop, dtype=torch.float32), rates)
    cos, sin = angles.cos(), angles.sin()
    return Rotary(torch.cat([cos, cos], -1).to(device, dtype), torch.cat([-sin, sin], -1).to(device, dtype))


def attention(
    qkv: Tensor, gains: tuple[Tensor, ...], rotate: Rotary, heads: Heads, cache: Cache | None, flash: bool
) -> Tensor:
    length = len(rotate.cos) if cache is None else len(qkv) // len(cache.slots)
    qk, v = by_head(qkv, length, heads.width).split([heads.queries + heads.keys, heads.keys])
    if gains:
        qk = F.rms_norm(qk, gains[0].shape, None, heads.eps) * gain_by_head(gains, heads)
    if cache is None:
        q, k = rotate(qk).split([heads.queries, heads.keys])
        mixed = _causal(q, repeat_heads(k, heads.queries), repeat_heads(v, heads.queries), flash)
    else:
        positions = cache.positions(length)
        q, k = rotate.at(positions)(qk).split([heads.queries, heads.keys])
        k, v = (x.transpose(0, 1) for x in cache.extend(k.transpose(0, 1), v.transpose(0, 1)))
        seen = torch.arange(k.shape[2], device=k.device) <= positions[:, :, None]
        k, v = repeat_heads(k, heads.queries), repeat_heads(v, heads.queries)
        mixed = F.scaled_dot_product_attention(q, k, v, seen)
    return mixed.permute(1, 2, 0, 3).reshape(len(qkv), -1)


def _causal(q: Tensor, k: Tensor, v: Tensor, flash: bool) -> Tensor:
    """Mix the values of whole rows. All are [heads, rows, length, width]."""
    if flash:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    heads, _, length, width = q.shape
    q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    future = causal_mask(length, length, q.dtype, q.device)
    weights = torch.baddbmm(future, q, k.mT, alpha=width**-0.5).softmax(-1)
    return weights.bmm(v).unflatten(0, (heads, -1))


def by_head(x: Tensor, length: int, width: int) -> Tensor:
    """[tokens, heads × width] -> [heads, rows, length, width]."""
    return x.reshape(len(x) // length, length, -1, width).permute(2, 0, 1, 3).contiguous()


def gain_by_head(gains: tuple[Tensor, ...], heads: Heads) -> Tensor:
    """[query and key heads, 1, 1, width]."""
    return torch.cat([gains[0]] * heads.queries + [gains[1]] * heads.keys).view(-1, 1, 1, heads.width)


def repeat_heads(x: Tensor, count: int) -> Tensor:
    """Each key or value head once for every query head that it serves."""
    return x if len(x) == count else x[:, None].expand(-1, count // len(x), -1, -1, -1).flatten(0, 1)


def causal_mask(queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[queries, keys], -inf at the keys that follow a query. The queries are the last of the keys."""
    return torch.full((queries, keys), -torch.inf, dtype=dtype, device=device).triu(keys - queries + 1)
