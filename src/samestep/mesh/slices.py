"""Tensor parallelism's collectives: sums over slices along the fixed tree, forward and backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.mesh.axis import Axis
from samestep.mesh.tree import Span, maximal_subtrees, split_evenly, tree_sum


class Slices:
    """The `count` slices of a layer, shared in equal runs among the ranks of `axis`."""

    def __init__(self, count: int, axis: Axis) -> None:
        self.count, self.axis = count, axis
        runs = split_evenly(count, axis.size)
        self.held = range(*runs[axis.index])
        self._subtrees = [maximal_subtrees(run, count) for run in runs]

    def starts(self, vocab_size: int) -> list[int]:
        """The first id of each slice of the vocabulary that this rank holds."""
        return [split_evenly(vocab_size, self.count)[index][0] for index in self.held]

    def stack(self, held: list[Tensor]) -> Tensor:
        """[slices, ...] from one tensor for each slice that this rank holds."""
        return self.axis.all_gather(torch.stack(held)).flatten(0, 1)

    def total(self, held: list[Tensor]) -> Tensor:
        """The sum over all slices, added in fp32 or more and rounded once."""
        if self.count == 1:
            return held[0]
        dtype = held[0].dtype
        wide = torch.promote_types(dtype, torch.float32)
        leaves = {(index, index + 1): tensor for index, tensor in zip(self.held, held, strict=True)}

        def plus(left: Tensor, right: Tensor) -> Tensor:
            return left.to(wide) + right

        mine = [tree_sum(leaves, node, plus) for node in self._subtrees[self.axis.index]]
        if self.axis.size == 1:
            return mine[0].to(dtype)
        if len(held) > 1:  # a lone slice travels in its own type, at half the size
            mine = [tensor.to(wide) for tensor in mine]
        # An all-reduce in its two halves: each rank finishes the tree for a share of the elements, and they gather.
        numel, ranks = held[0].numel(), self.axis.size
        length = -(-numel // ranks)
        nodes: dict[Span, Tensor] = {}
        for turn in range(max(map(len, self._subtrees))):
            senders = [turn < len(own) for own in self._subtrees]
            flat = _padded(mine[turn], length * ranks) if turn < len(mine) else mine[0].new_empty(0)
            sent = [own[turn] for own in self._subtrees if turn < len(own)]
            nodes.update(zip(sent, self.axis.scatter_runs(flat, length, senders)(), strict=True))
        total = held[0].new_empty(ranks, length)
        total[self.axis.index] = tree_sum(nodes, (0, self.count), plus)
        return self.axis.gather_runs(total.view(-1))()[:numel].view(held[0].shape)

    def copy_to_slices(self, *inputs: Tensor) -> list[tuple[Tensor, ...]]:
        """The inputs once for each slice held. Their gradients are added over all slices."""
        copies = _CopyToSlices.apply(self, *inputs)
        return [copies[start : start + len(inputs)] for start in range(0, len(copies), len(inputs))]

    def reduce_from_slices(self, outputs: list[Tensor]) -> Tensor:
        """The sum over all slices. Each slice held gets the whole gradient."""
        return _ReduceFromSlices.apply(self, *outputs)


UNSLICED = Slices(1, Axis())


def _padded(tensor: Tensor, numel: int) -> Tensor:
    flat = tensor.reshape(-1)
    return flat if len(flat) == numel else F.pad(flat, (0, numel - len(flat)))


class _CopyToSlices(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slices: Slices, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.slices, ctx.inputs = slices, len(inputs)
        return tuple(tensor.view_as(tensor) for _ in slices.held for tensor in inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # All inputs' gradients in one collective.
        groups = [grads[start : start + ctx.inputs] for start in range(0, len(grads), ctx.inputs)]
        total = ctx.slices.total([torch.cat([grad.reshape(-1) for grad in group]) for group in groups])
        pieces = total.split([grad.numel() for grad in groups[0]])
        return None, *(piece.view(grad.shape) for piece, grad in zip(pieces, groups[0], strict=True))


class _ReduceFromSlices(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slices: Slices, *outputs: Tensor) -> Tensor:
        ctx.outputs = len(outputs)
        return slices.total(list(outputs)).view_as(outputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[grad] * ctx.outputs
