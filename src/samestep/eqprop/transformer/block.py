"""G(z) = attention(norm(z)) + mlp(norm(z)), the feedback of the equilibrium transformer."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.ops.cpu.products import vendor_product

NORM_EPS = 1e-5
ROTARY_BASE = 10_000.0
# The tanh form of GELU is h * sigmoid(h * (GELU_LINEAR + GELU_CUBIC * h²)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


@dataclass(frozen=True)
class Block:
    """G, with its weights arranged once for the hundreds of calls that one relaxation makes.

    The norms' gains and biases are folded into the matrices that follow, so both branches share one
    normalisation. Matrices are [in, out].
    """

    qkv: Tensor  # [dim, heads * 3 * head_dim]
    qkv_bias: Tensor
    out: Tensor  # [dim, dim]
    up: Tensor  # [dim, hidden], or [dim, 2 * hidden] if gated
    up_bias: Tensor
    down: Tensor  # [hidden, dim]
    turns: Tensor | None  # rotary positions, as unit complex numbers [3, length, head_dim / 2]
    heads: int
    qk_norm: bool
    score_scale: float
    gated: bool

    def __call__(self, z: Tensor, fused: bool = False, past: list[Tensor] | None = None) -> Tensor:
        """G(z) for z [rows, length, dim]. Fused attention has no second derivative.

        `past` holds the keys and values of earlier positions, and is extended in place.
        """
        normed = F.layer_norm(z, z.shape[-1:], eps=NORM_EPS)
        qkv = self.split(project(normed, self.qkv).add_(self.qkv_bias))
        qk, v = qkv[:, :, :2], qkv[:, :, 2]
        q, k = (qk * inverse_rms(qk) if self.qk_norm else qk).unbind(2)
        if past is not None:
            if past:
                k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
            past[:] = k, v
        if fused and past is None:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.score_scale)
        else:
            mixed = self.attention_weights(q, k) @ v
        h = project(normed, self.up).add_(self.up_bias)
        return self.join(mixed, _swiglu(h) if self.gated else _gelu(h))

    def split(self, qkv: Tensor) -> Tensor:
        """[rows, length, 3 * dim] -> [rows, heads, 3, length, head_dim], rotated by position."""
        qkv = qkv.unflatten(2, (self.heads, 3, -1)).permute(0, 2, 3, 1, 4).contiguous()
        return qkv if self.turns is None else _rotate(qkv, self.turns)

    def merge(self, qkv: Tensor) -> Tensor:
        """The inverse of `split`, which is also its transpose."""
        qkv = qkv if self.turns is None else _rotate(qkv, self.turns.conj())
        return qkv.permute(0, 3, 1, 2, 4).flatten(2)

    def attention_weights(self, q: Tensor, k: Tensor) -> Tensor:
        """Causal softmax [rows, heads, queries, keys]. The queries are the last positions of the keys."""
        queries, keys = q.shape[2], k.shape[2]
        mask = q.new_full((queries, keys), -math.inf).triu_(keys - queries + 1)
        scores = torch.baddbmm(mask, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=self.score_scale)
        return scores.softmax(-1).unflatten(0, q.shape[:2])

    def join(self, mixed: Tensor, hidden: Tensor) -> Tensor:
        """Project and add the heads [rows, heads, length, head_dim] and the layer [rows, length, hidden]."""
        return project(mixed.transpose(1, 2).flatten(2), self.out).add_(project(hidden, self.down))


def project(x: Tensor, matrix: Tensor) -> Tensor:
    """x @ matrix. The faster library has no derivative, and its set-up outweighs a small product."""
    if x.requires_grad or matrix.requires_grad or x.numel() * matrix.shape[1] < 2**20:
        return x @ matrix
    return vendor_product(x.flatten(0, -2), matrix).view(*x.shape[:-1], -1)


def inverse_rms(x: Tensor) -> Tensor:
    return (x * x).sum(-1, keepdim=True).div_(x.shape[-1]).add_(NORM_EPS).rsqrt_()


def rotary_turns(start: int, length: int, head_dim: int, like: Tensor) -> Tensor:
    """For queries, keys and values at these positions. Values do not turn."""
    steps = torch.arange(max(start + length, head_dim), dtype=torch.float64, device=like.device)
    angles = steps[start : start + length, None] * ROTARY_BASE ** (-steps[:head_dim:2] / head_dim)
    angles = torch.stack([angles, angles, 0 * angles])
    return torch.complex(angles.cos(), angles.sin()).to(like.dtype.to_complex())


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turn each neighbouring pair along the last dim."""
    if x.is_complex():
        return torch.complex(_rotate(x.real.contiguous(), turns), _rotate(x.imag.contiguous(), turns))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)


def _swiglu(h: Tensor) -> Tensor:
    gate, linear = h.chunk(2, -1)
    return F.silu(gate) * linear


def gelu_gate(h: Tensor) -> Tensor:
    """GELU(h) / h. In place, so not for autograd."""
    return torch.addcmul(h.new_full((), GELU_LINEAR), h, h, value=GELU_CUBIC).mul_(h).sigmoid_()


def _gelu(h: Tensor) -> Tensor:
    if h.requires_grad or h.device.type != "cpu":
        return F.gelu(h, approximate="tanh")
    return gelu_gate(h).mul_(h)  # the CPU's sigmoid is much faster than its tanh
