"""A linear layer over several weight matrices, which keeps no joined copy of them for the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.ops.cuda import rowwise
from samestep.ops.stacking import stacked


# Custom operators, since the compiler would save the result of a `cat` that it could see.
@torch.library.custom_op("samestep::linear", mutates_args=())
def _forward(x: Tensor, weights: list[Tensor], invariant: bool) -> Tensor:
    return rowwise.product(x, stacked(weights)) if invariant else x @ stacked(weights).T


@torch.library.custom_op("samestep::linear_input_gradient", mutates_args=())
def _input_gradient(grad: Tensor, weights: list[Tensor]) -> Tensor:
    return grad @ stacked(weights)


_forward.register_fake(lambda x, weights, invariant: x.new_empty(len(x), sum(map(len, weights))))
_input_gradient.register_fake(lambda grad, weights: grad.new_empty(len(grad), weights[0].shape[1]))


class Linear(torch.autograd.Function):
    """If `invariant`, the forward product is ours, and otherwise the vendor's, which rounds by the batch's shape."""

    @staticmethod
    def forward(ctx: Any, invariant: bool, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2:]) else None, *weights)
        return _forward(x, list(weights), invariant)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        grad_weights: Sequence[Tensor | None] = [None] * len(weights)
        if x is not None:
            grad_weights = (grad.T @ x).split([len(weight) for weight in weights])
        return None, _input_gradient(grad, weights), *grad_weights
