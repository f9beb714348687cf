"""Products, RMSNorm and SwiGLU, with hand-written backward passes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.mesh.hardware import onednn_beats_blas

_ONEDNN = onednn_beats_blas()


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b for two matrices, by the faster library."""
    if _ONEDNN and a.dtype == torch.float32 and a.is_cpu and not torch.compiler.is_compiling():
        return torch.ops.mkldnn._linear_pointwise(a, b.t(), None, "none", [], "")
    return torch.mm(a, b)


def _stacked(weights: tuple[Tensor, ...]) -> Tensor:
    """The matrices one above the other: a view if they lie so in the flat buffer, else a copy."""
    first = weights[0]
    if len(weights) == 1:
        return first
    rows, end = 0, first.data_ptr()
    for weight in weights:
        if weight.data_ptr() != end or not weight.is_contiguous():
            return torch.cat(weights)
        rows, end = rows + len(weight), end + weight.nbytes
    storage = first.untyped_storage()
    if end > storage.data_ptr() + storage.nbytes():  # neighbours by chance
        return torch.cat(weights)
    return first.as_strided((rows, first.shape[1]), (first.shape[1], 1))


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, *weights)
        return product(x, _stacked(weights).t())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        grad_weights: Sequence[Tensor | None] = [None] * len(weights)
        if any(ctx.needs_input_grad[1:]):
            grad_weights = product(grad.t(), x).split([len(weight) for weight in weights])
        return product(grad, _stacked(tuple(weights))), *grad_weights


@functools.lru_cache(maxsize=64)
def _column(rows: int, value: float, dtype: torch.dtype) -> Tensor:
    return torch.full((rows, 1), value, dtype=dtype)


def unit_rows(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Rows over their root mean square, and the fp32 norms for `unit_rows_backward`."""
    rows, width = x.shape
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32)
    norms.hypot_(_column(rows, (eps * width) ** 0.5, torch.float32))
    return x * (_column(rows, width**0.5, torch.float32) / norms).to(x.dtype), norms


def unit_rows_backward(grad: Tensor, x: Tensor, norms: Tensor) -> Tensor:
    # Without its gain, RMSNorm is weight normalisation of each row, which has a fused backward.
    length = _column(len(x), x.shape[1] ** 0.5, x.dtype)
    return torch.ops.aten._weight_norm_interface_backward.default(grad, x, length, norms, 0)[0]


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        unit, norms = unit_rows(x, eps)
        ctx.save_for_backward(x, gain, unit, norms)
        return unit * gain

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain, unit, norms = ctx.saved_tensors
        return unit_rows_backward((grad * gain).contiguous(), x, norms), (grad * unit).sum(0), None


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, 1)
        opened = F.silu(gate)
        ctx.save_for_backward(both, opened)
        return opened * up

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        both, opened = ctx.saved_tensors
        grad_both = torch.empty_like(both)  # filled in place, where autograd would concatenate
        (gate, up), (grad_gate, grad_up) = both.chunk(2, 1), grad_both.chunk(2, 1)
        torch.mul(grad, opened, out=grad_up)
        torch.ops.aten.silu_backward.grad_input(grad * up, gate, grad_input=grad_gate)
        return grad_both
