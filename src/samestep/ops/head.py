"""The output head, whole or in slices of the vocabulary: logits, log-probs and the loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.mesh.slices import Slices
from samestep.mesh.tree import split_evenly
from samestep.ops.reference import Ops

CHUNK_ELEMENTS = {"cpu": 1 << 24, "cuda": 1 << 28}  # logits that `log_probs` holds at once


@dataclass(frozen=True)
class Head:
    """Each method takes the last hidden states, [tokens, dim]. With slices on several ranks it is collective."""

    ops: Ops
    weights: Sequence[Tensor]  # this rank's slices, each [ids, dim]
    vocab_size: int
    slices: Slices

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy summed over the targets that are not negative."""
        return self.ops.cross_entropy(x, self.weights, targets, self.vocab_size, self.slices)

    def logits(self, x: Tensor) -> Tensor:
        """[tokens, vocab]. They are differentiable only if the head is whole."""
        return self._joined([self.ops.linear(x, weight) for weight in self.weights])

    def log_probs(self, x: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """`Ops.log_probs` of `logits`, chunk by chunk. The backward pass computes several chunks again."""
        if self.slices.count == 1 and len(x) <= self._rows_in_a_chunk(x):
            return self.ops.log_probs(self.logits(x), targets, temperature)
        return _LogProbs.apply(self, temperature, targets, x, *self.weights)

    def _rows_in_a_chunk(self, x: Tensor) -> int:
        return max(1, CHUNK_ELEMENTS["cpu" if x.is_cpu else "cuda"] // self.vocab_size)

    def _joined(self, held: list[Tensor]) -> Tensor:
        if self.slices.count == 1:
            return held[0]
        widths = [stop - start for start, stop in split_evenly(self.vocab_size, self.slices.count)]
        every = self.slices.stack([F.pad(each.detach(), (0, max(widths) - each.shape[1])) for each in held])
        return torch.cat([each[:, :width] for each, width in zip(every, widths, strict=True)], 1)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: Head, temperature: float, targets: Tensor, x: Tensor, *weights: Tensor
    ) -> Tensor:
        ctx.save_for_backward(targets, x, *weights)
        ctx.head, ctx.temperature = replace(head, weights=()), temperature
        ctx.rows = head._rows_in_a_chunk(x)
        chunks = zip(x.split(ctx.rows), targets.split(ctx.rows), strict=True)
        return torch.cat([head.ops.log_probs(head.logits(rows), ids, temperature) for rows, ids in chunks])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (targets, x, *saved), head = ctx.saved_tensors, ctx.head
        learning = any(ctx.needs_input_grad[4:])
        weights = [each.detach().requires_grad_(learning) for each in saved]
        grad_x = []
        for rows, ids, direction in zip(*(each.split(ctx.rows) for each in (x, targets, grad)), strict=True):
            with torch.enable_grad():
                copies = [rows.detach().requires_grad_() for _ in weights]
                held = [head.ops.linear(copy, weight) for copy, weight in zip(copies, weights, strict=True)]
                logits = head._joined(held).detach().requires_grad_()
                log_probs = head.ops.log_probs(logits, ids, ctx.temperature)
            (grad_logits,) = torch.autograd.grad(log_probs, logits, direction)
            starts = head.slices.starts(head.vocab_size)
            pieces = [grad_logits.narrow(1, start, len(w)) for start, w in zip(starts, weights, strict=True)]
            torch.autograd.backward(held, pieces)  # each weight's gradient adds up over the chunks
            grad_x.append(head.slices.total([copy.grad for copy in copies]))
        return None, None, None, torch.cat(grad_x), *(weight.grad for weight in weights)
