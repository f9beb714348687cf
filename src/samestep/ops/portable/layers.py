"""Embedding, linear layers, RMSNorm and SwiGLU. Backward passes are written out, since they are defined too."""

from typing import Any

import torch
from torch import Tensor

from samestep.ops.portable.arithmetic import SUM_BITS, divide, exp, on_grid, sqrt, total
from samestep.ops.portable.fusion import Fuse, constants
from samestep.ops.portable.products import product


class Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape = table.shape
        return table.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        seen, places = ctx.saved_tensors[0].unique(return_inverse=True)
        whole, unit = on_grid(grad, 0, SUM_BITS)
        sums = grad.new_zeros(len(seen), grad.shape[1], dtype=torch.float64).index_add_(
            0, places, whole.double()
        )
        return grad.new_zeros(ctx.shape).index_copy_(0, seen, sums.float() * unit), None


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fuse: Fuse, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        ctx.product = fuse(product)
        return ctx.product(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = ctx.product(grad, weight) if ctx.needs_input_grad[1] else None
        return None, grad_x, None if x is None else ctx.product(grad.T, x)


def rms_norm(x: Tensor, gain: Tensor, eps: Tensor, inverse_width: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the reciprocal of each row's root mean square."""
    scale = divide(1.0, sqrt(total(x * x, -1) * inverse_width + eps))
    return x * scale * gain, scale


def rms_norm_backward(
    grad: Tensor, x: Tensor, gain: Tensor, scale: Tensor, inverse_width: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and the terms whose sum over tokens is that of `gain`."""
    normed, inner = x * scale, grad * gain
    return (inner - normed * (total(inner * normed, -1) * inverse_width)) * scale, grad * normed


def _rms_norm_gradients(grad: Tensor, *saved: Tensor) -> tuple[Tensor, Tensor]:
    grad_x, terms = rms_norm_backward(grad, *saved)
    return grad_x, total(terms, 0)[0]


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fuse: Fuse, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        inverse_width = constants(x.device, 1 / x.shape[1])
        out, scale = fuse(rms_norm)(x, gain, constants(x.device, eps), inverse_width)
        ctx.save_for_backward(x, gain, scale, inverse_width)
        ctx.fuse = fuse
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.fuse(_rms_norm_gradients)(grad, *ctx.saved_tensors), None


def _swiglu(both: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = both.chunk(2, 1)
    sigmoid = divide(1.0, exp(-gate) + 1)
    return gate * sigmoid * up, sigmoid


def _swiglu_backward(grad: Tensor, both: Tensor, sigmoid: Tensor) -> Tensor:
    gate, up = both.chunk(2, 1)
    silu = gate * sigmoid
    return torch.cat([grad * up * (sigmoid + silu * (1 - sigmoid)), grad * silu], 1)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fuse: Fuse, both: Tensor) -> Tensor:
        out, sigmoid = fuse(_swiglu)(both)
        ctx.save_for_backward(both, sigmoid)
        ctx.fuse = fuse
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.fuse(_swiglu_backward)(grad, *ctx.saved_tensors)
