"""Products with the Jacobian of one block, from activations that are computed once.

Autograd has to repeat the forward pass for each Jv. Written out, Jv and Jᵀv each cost about one pass.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from samestep.eqprop.model import (
    GELU_CUBIC,
    GELU_LINEAR,
    NORM_EPS,
    Block,
    attention_weights,
    gelu_gate,
    inverse_rms,
    project,
)


@dataclass(frozen=True)
class Jacobian:
    """J = ∂G/∂z at one state. Use it under `no_grad`. Every tensor's first dim is the rows."""

    block: Block
    value: Tensor  # G(z) [rows, length, dim]
    normed: Tensor  # [rows, length, dim]
    norm_scale: Tensor  # [rows, length, 1]
    qkv: Tensor  # [rows, heads, 3, length, head_dim], after QK-norm
    qk_scale: Tensor | None  # [rows, heads, 2, length, 1]
    weights: Tensor  # [rows, heads, length, length]
    slope: Tensor  # of GELU [rows, length, 4 * dim]

    @classmethod
    def at(cls, block: Block, z: Tensor) -> Self:
        normed, _, norm_scale = torch.native_layer_norm(z, z.shape[-1:], None, None, NORM_EPS)
        qkv = block.split(project(normed, block.qkv).add_(block.qkv_bias))
        qk_scale = None
        if block.qk_norm:
            qk_scale = inverse_rms(qkv[:, :, :2])
            qkv[:, :, :2] *= qk_scale
        q, k, v = qkv.unbind(2)
        weights = attention_weights(q, k)
        h = project(normed, block.up).add_(block.up_bias)
        gate = gelu_gate(h)
        hidden = h * gate
        inner_slope = torch.addcmul(h.new_full((), GELU_LINEAR), h, h, value=3 * GELU_CUBIC)
        slope = gate.addcmul(inner_slope.mul_(hidden), 1 - gate)
        return cls(block, block.join(weights @ v, hidden), normed, norm_scale, qkv, qk_scale, weights, slope)

    def select(self, rows: Tensor) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: t[rows] for name, t in values.items() if isinstance(t, Tensor)})  # type: ignore[arg-type]

    def times(self, u: Tensor) -> Tensor:
        """J u, for u [rows, length, dim]."""
        block = self.block
        q, k, v = self.qkv.unbind(2)
        d_normed = self._through_norm(u)
        dq, dk, dv = self._through_qk_norm(block.split(project(d_normed, block.qkv))).unbind(2)
        d_weights = self._through_softmax((dq @ k.mT).add_(q @ dk.mT))
        d_mixed = (d_weights @ v).add_(self.weights @ dv)
        return block.join(d_mixed, project(d_normed, block.up).mul_(self.slope))

    def transposed_times(self, u: Tensor) -> Tensor:
        """Jᵀ u."""
        block = self.block
        q, k, v = self.qkv.unbind(2)
        d_mixed = project(u, block.out.T).unflatten(2, (block.heads, -1)).transpose(1, 2).contiguous()
        d_scores = self._through_softmax(d_mixed @ v.mT)
        d_qkv = torch.stack([d_scores @ k, d_scores.mT @ q, self.weights.mT @ d_mixed], 2)
        d_qkv = self._through_qk_norm(d_qkv).permute(0, 3, 1, 2, 4).flatten(2)
        d_hidden = project(u, block.down.T).mul_(self.slope)
        return self._through_norm(project(d_qkv, block.qkv.T).add_(project(d_hidden, block.up.T)))

    def skew_times(self, u: Tensor) -> Tensor:
        """(J - Jᵀ) u, the correction. u may be complex."""
        if u.is_complex():
            return torch.complex(self.skew_times(u.real), self.skew_times(u.imag))
        return self.times(u).sub_(self.transposed_times(u))

    # These three Jacobians are symmetric, so each serves both directions.

    def _through_norm(self, u: Tensor) -> Tensor:
        along = (u * self.normed).mean(-1, keepdim=True)
        return (u - u.mean(-1, keepdim=True)).addcmul_(self.normed, along, value=-1).mul_(self.norm_scale)

    def _through_qk_norm(self, d_qkv: Tensor) -> Tensor:
        if self.qk_scale is not None:
            qk, d_qk = self.qkv[:, :, :2], d_qkv[:, :, :2]
            along = (qk * d_qk).sum(-1, keepdim=True)
            d_qk.addcmul_(qk, along, value=-1 / qk.shape[-1]).mul_(self.qk_scale)
        return d_qkv

    def _through_softmax(self, u: Tensor) -> Tensor:
        u = u.mul_(self.weights)
        u = u.addcmul_(self.weights, u.sum(-1, keepdim=True), value=-1)
        return u.mul_(self.qkv.shape[-1] ** -0.5)
