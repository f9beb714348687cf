"""Products with the Jacobian of one block, from activations that are computed once.

Autograd has to repeat the forward pass for each Jv. Written out, Jv and Jᵀv each cost about one pass.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from samestep.eqprop.field import Jacobian
from samestep.eqprop.transformer.block import (
    GELU_CUBIC,
    GELU_LINEAR,
    NORM_EPS,
    Block,
    gelu_gate,
    inverse_rms,
    project,
)


@dataclass
class BlockJacobian(Jacobian):
    """J = ∂G/∂z at one state. Use it under `no_grad`. Every tensor's first dim is the rows."""

    block: Block
    value: Tensor  # G(z) [rows, length, dim]
    normed: Tensor  # [rows, length, dim]
    norm_scale: Tensor  # [rows, length, 1]
    qkv: Tensor  # [rows, heads, 3, length, head_dim], after rotation and QK-norm
    qk_scale: Tensor | None  # [rows, heads, 2, length, 1]
    weights: Tensor  # [rows, heads, length, length]
    slope: Tensor  # of the activation, by each of its inputs [rows, length, columns of `up`]

    @classmethod
    def at(cls, block: Block, z: Tensor) -> Self:
        normed, _, norm_scale = torch.native_layer_norm(z, z.shape[-1:], None, None, NORM_EPS)
        qkv = block.split(project(normed, block.qkv).add_(block.qkv_bias))
        qk_scale = None
        if block.qk_norm:
            qk_scale = inverse_rms(qkv[:, :, :2])
            qkv[:, :, :2] *= qk_scale
        q, k, v = qkv.unbind(2)
        weights = block.attention_weights(q, k)
        h = project(normed, block.up).add_(block.up_bias)
        hidden, slope = _swiglu_and_slope(h) if block.gated else _gelu_and_slope(h)
        return cls(block, block.join(weights @ v, hidden), normed, norm_scale, qkv, qk_scale, weights, slope)

    def times(self, u: Tensor) -> Tensor:
        block = self.block
        q, k, v = self.qkv.unbind(2)
        d_normed = self._through_norm(u)
        dq, dk, dv = self._through_qk_norm(block.split(project(d_normed, block.qkv))).unbind(2)
        d_weights = self._through_softmax((dq @ k.mT).add_(q @ dk.mT))
        d_mixed = (d_weights @ v).add_(self.weights @ dv)
        d_hidden = project(d_normed, block.up).mul_(self.slope)
        return block.join(d_mixed, torch.add(*d_hidden.chunk(2, -1)) if block.gated else d_hidden)

    def transposed_times(self, u: Tensor) -> Tensor:
        block = self.block
        q, k, v = self.qkv.unbind(2)
        d_mixed = project(u, block.out.T).unflatten(2, (block.heads, -1)).transpose(1, 2).contiguous()
        d_scores = self._through_softmax(d_mixed @ v.mT)
        d_qkv = torch.stack([d_scores @ k, d_scores.mT @ q, self.weights.mT @ d_mixed], 2)
        d_qkv = block.merge(self._through_qk_norm(d_qkv))
        d_hidden = project(u, block.down.T)
        d_hidden = (torch.cat([d_hidden, d_hidden], -1) if block.gated else d_hidden).mul_(self.slope)
        return self._through_norm(project(d_qkv, block.qkv.T).add_(project(d_hidden, block.up.T)))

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
        return u.mul_(self.block.score_scale)


def _gelu_and_slope(h: Tensor) -> tuple[Tensor, Tensor]:
    gate = gelu_gate(h)
    hidden = h * gate
    inner_slope = torch.addcmul(h.new_full((), GELU_LINEAR), h, h, value=3 * GELU_CUBIC)
    return hidden, gate.addcmul(inner_slope.mul_(hidden), 1 - gate)


def _swiglu_and_slope(h: Tensor) -> tuple[Tensor, Tensor]:
    gate, linear = h.chunk(2, -1)
    share = gate.sigmoid()
    opened = gate * share
    return opened * linear, torch.cat([share.addcmul(opened, 1 - share).mul_(linear), opened], -1)
