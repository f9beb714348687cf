"""RMSNorm and SwiGLU, whose kernels are in csrc/rows.h."""

from typing import Any

import torch
from torch import Tensor

from samestep.ops.cpu.library import kernels, require_like, settings


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    x, gain, (rows, width) = x.contiguous(), gain.contiguous(), x.shape
    require_like(x, gain, (width,))
    out = torch.empty_like(x)
    kernels().rms_norm(x.data_ptr(), gain.data_ptr(), out.data_ptr(), rows, width, eps, *settings(x))
    return out


def rms_norm_backward(grad: Tensor, x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    grad, x, gain = grad.contiguous(), x.contiguous(), gain.contiguous()
    require_like(x, gain, x.shape[1:])
    grad_x, grad_gain = torch.empty_like(x), torch.empty_like(gain)
    addresses = [each.data_ptr() for each in (grad, x, gain, grad_x, grad_gain)]
    kernels().rms_norm_backward(*addresses, *x.shape, eps, *settings(x))
    return grad_x, grad_gain


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.eps = eps
        return rms_norm(x, gain, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain = ctx.saved_tensors
        return *rms_norm_backward(grad, x, gain, ctx.eps), None


def swiglu(both: Tensor) -> Tensor:
    both, (rows, columns) = both.contiguous(), both.shape
    out = both.new_empty((rows, columns // 2))
    kernels().swiglu(both.data_ptr(), out.data_ptr(), rows, columns // 2, *settings(both))
    return out


def swiglu_backward(grad: Tensor, both: Tensor) -> Tensor:
    grad, both = grad.contiguous(), both.contiguous()
    grad_both = torch.empty_like(both)
    kernels().swiglu_backward(
        grad.data_ptr(), both.data_ptr(), grad_both.data_ptr(), *grad.shape, *settings(both)
    )
    return grad_both


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return swiglu(both)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return swiglu_backward(grad, *ctx.saved_tensors)
