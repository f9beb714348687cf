"""SwiGLU's backward pass. The compiler's own kernel reads every input twice, once for each half of the result."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

TILE = 2048


@triton.jit
def _swiglu_backward(
    grad: tl.tensor,
    both: tl.tensor,
    grad_both: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside, gates = places < count, places // WIDTH * (2 * WIDTH) + places % WIDTH
    given = tl.load(grad + places, inside).to(tl.float32)
    gate, up = (
        tl.load(both + gates, inside).to(tl.float32),
        tl.load(both + gates + WIDTH, inside).to(tl.float32),
    )
    opening = tl.sigmoid(gate)
    tl.store(grad_both + gates, given * up * opening * (1 + gate * (1 - opening)), inside)
    tl.store(grad_both + gates + WIDTH, given * gate * opening, inside)


@torch.library.custom_op("samestep::swiglu_backward", mutates_args=())
def _backward(grad: Tensor, both: Tensor) -> Tensor:
    grad_both, count = torch.empty_like(both), grad.numel()
    _swiglu_backward[(triton.cdiv(count, TILE),)](
        grad, both, grad_both, count, grad.shape[1], TILE, num_warps=8
    )
    return grad_both


_backward.register_fake(lambda grad, both: torch.empty_like(both))


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both.contiguous())
        gate, up = both.chunk(2, 1)
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _backward(grad.contiguous(), *ctx.saved_tensors)
