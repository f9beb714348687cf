"""The block continued to complex states, for nudges that lie on a circle.

Torch's norms, softmax and GELU take no complex input. Nothing here conjugates or takes a modulus, since
the estimate rests on the state being an analytic function of the nudge.
"""

import math

import torch
from torch import Tensor

from samestep.eqprop.transformer.block import GELU_CUBIC, GELU_LINEAR, Block, inverse_rms


def complex_block(block: Block, z: Tensor) -> Tensor:
    """G(z) for complex z [rows, length, dim]."""
    centred = z - z.mean(-1, keepdim=True)
    normed = centred * inverse_rms(centred)
    q, k, v = block.split(times_real(normed, block.qkv) + block.qkv_bias).unbind(2)
    if block.qk_norm:
        q, k = q * inverse_rms(q), k * inverse_rms(k)
    future = torch.ones(z.shape[1], z.shape[1], dtype=torch.bool, device=z.device).triu(1)
    mixed = complex_softmax(q @ k.mT * block.score_scale, future) @ v
    h = times_real(normed, block.up) + block.up_bias
    # tanh, because the complex sigmoid overflows far from zero.
    if block.gated:
        gate, linear = h.chunk(2, -1)
        hidden = gate / 2 * (1 + torch.tanh(gate / 2)) * linear
    else:
        hidden = h / 2 * (1 + torch.tanh(h / 2 * (GELU_LINEAR + GELU_CUBIC * h * h)))
    return times_real(mixed.transpose(1, 2).flatten(2), block.out) + times_real(hidden, block.down)


def complex_softmax(scores: Tensor, hidden: Tensor | None = None) -> Tensor:
    """Softmax over the last dim, with no weight where `hidden` is true."""
    real = scores.real if hidden is None else scores.real.masked_fill(hidden, -math.inf)
    powers = torch.polar((real - real.amax(-1, keepdim=True)).exp(), scores.imag)
    return powers / powers.sum(-1, keepdim=True)


def times_real(z: Tensor, matrix: Tensor) -> Tensor:
    """z @ matrix, where only z may be complex."""
    return torch.complex(z.real @ matrix, z.imag @ matrix) if z.is_complex() else z @ matrix
