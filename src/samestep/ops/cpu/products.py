"""Matrix products: ours, in which a row ignores the others, and the vendor's."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.mesh import hardware
from samestep.ops import nf4
from samestep.ops.cpu.library import kernels, require_like, settings
from samestep.ops.stacking import stacked

_ONEDNN = hardware.onednn_beats_blas()
_HAS_BF16 = hardware.has_bf16("cpu")
_WEIGHT = struct.Struct("Pq")  # `Weight` in csrc/linear.h


def vendor_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b for two matrices, by the faster of torch's libraries. It rounds by the number of rows."""
    if _ONEDNN and a.dtype == torch.float32 and a.is_cpu and not torch.compiler.is_compiling():
        return torch.ops.mkldnn._linear_pointwise(a, b.t(), None, "none", [], "")
    return torch.mm(a, b)


def own_linear(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Through several [out, in] matrices by our kernel, their outputs side by side."""
    (rows, inputs), (bf16, threads) = x.shape, settings(x)
    weights, packed, columns = [weight.contiguous() for weight in weights], b"", 0
    for weight in weights:
        require_like(x, weight, (outputs := weight.shape[0], inputs))
        packed += _WEIGHT.pack(weight.data_ptr(), outputs)
        columns += outputs
    if not rows * inputs * columns:
        return x.new_zeros(rows, columns)
    wide = (x.float() if bf16 else x).contiguous()
    y = wide.new_empty((rows, columns))
    kernels().linear(wide.data_ptr(), packed, len(weights), y.data_ptr(), rows, inputs, bf16, threads)
    return y.bfloat16() if bf16 else y


def linear(x: Tensor, weights: tuple[Tensor, ...], own: bool) -> Tensor:
    """The forward pass. Our kernel widens bf16 to fp32, so it cannot match instructions that are made for bf16."""
    if not own and x.dtype is torch.bfloat16 and _HAS_BF16:
        return vendor_product(x, stacked(weights).t())
    return own_linear(x, weights)


def linear_backward(grad: Tensor, x: Tensor | None, weights: Sequence[Tensor]) -> tuple[Any, ...]:
    """The gradients of `x` and of each weight, which are None if all weights are frozen.

    Only the forward pass must ignore the other rows, so these products are the vendor's.
    """
    grad_x = vendor_product(grad, stacked(weights))
    if x is None or not any(weight.requires_grad for weight in weights):
        return grad_x, *[None] * len(weights)
    grads = vendor_product(grad.t(), x)
    if len(weights) == 1:
        return grad_x, grads
    return grad_x, *grads.split_with_sizes([weight.shape[0] for weight in weights])


def _nf4_arguments(matrices: Sequence[nf4.Packed], inputs: int) -> tuple[bytes, int]:
    """Check the matrices, of which the kernels get bare addresses."""
    for data, outputs, _ in matrices:
        size = nf4.packed_bytes(outputs, inputs)
        if (
            data.shape != (size,)
            or data.dtype is not torch.uint8
            or not (data.is_cpu and data.is_contiguous())
        ):
            raise RuntimeError(f"expected {size} bytes on the CPU, but got {data.type()}{list(data.shape)}")
    return b"".join(_WEIGHT.pack(each.data.data_ptr(), each.outputs) for each in matrices), len(matrices)


def nf4_linear(x: Tensor, matrices: Sequence[nf4.Packed]) -> Tensor:
    """`own_linear` in fp32, which dequantizes the matrices as it uses them."""
    x, (rows, inputs) = x.contiguous(), x.shape
    y = x.new_empty((rows, sum(matrix.outputs for matrix in matrices)))
    if rows:
        weights = _nf4_arguments(matrices, inputs)
        kernels().nf4_linear(x.data_ptr(), *weights, y.data_ptr(), rows, inputs, torch.get_num_threads())
    return y


def nf4_stacked(matrices: Sequence[nf4.Packed]) -> Tensor:
    """Dequantize matrices one above the other, in fp32."""
    inputs = matrices[0].inputs
    out = torch.empty((sum(matrix.outputs for matrix in matrices), inputs), dtype=torch.float32)
    kernels().nf4_dequantize(
        *_nf4_arguments(matrices, inputs), out.data_ptr(), inputs, torch.get_num_threads()
    )
    return out


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, own: bool, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2:]) else None, *weights)
        return linear(x, weights, own)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        grad_x, *grad_weights = linear_backward(grad, x, weights)
        return grad_x, None, *grad_weights
