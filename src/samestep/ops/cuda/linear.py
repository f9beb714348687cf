"""A linear layer over several weight matrices, which keeps no joined copy of them for the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def stacked(weights: Sequence[Tensor]) -> Tensor:
    """The matrices one above the other: a view if they lie so in the flat buffer, else a passing copy."""
    first, rows = weights[0], 0
    for weight in weights:
        same_buffer = weight.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        follows = weight.storage_offset() == first.storage_offset() + rows * first.shape[1]
        if not (same_buffer and follows and weight.is_contiguous()):
            return torch.cat(list(weights))
        rows += len(weight)
    return first.as_strided((rows, first.shape[1]), (first.shape[1], 1))


# A custom operator, since the compiler would save the result of a `cat` that it could see.
@torch.library.custom_op("samestep::stacked_product", mutates_args=())
def _product(x: Tensor, weights: list[Tensor], transposed: bool) -> Tensor:
    matrix = stacked(weights)
    return x @ (matrix.T if transposed else matrix)


@_product.register_fake
def _(x: Tensor, weights: list[Tensor], transposed: bool) -> Tensor:
    return x.new_empty(len(x), sum(map(len, weights)) if transposed else weights[0].shape[1])


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, *weights)
        return _product(x, list(weights), True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        grad_weights: Sequence[Tensor | None] = [None] * len(weights)
        if x is not None:
            grad_weights = (grad.T @ x).split([len(weight) for weight in weights])
        return _product(grad, weights, False), *grad_weights
