"""Both ends of the vocabulary: the embedding, and the output head fused with the loss."""

from typing import Any

import torch
from torch import Tensor

from samestep.mesh.slices import Slices
from samestep.ops.cpu.kernels import product

# Logits alive at once, and how many of them go through softmax together, to stay in cache.
CHUNK_ELEMENTS = 1 << 25
CACHE_ELEMENTS = 1 << 17
# A bf16 product keeps an fp32 copy of its result, so the head's gradient goes this many ids at a time.
HEAD_ROWS = 2048


class Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape = table.shape
        return table.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (ids,) = ctx.saved_tensors
        # Added in fp32: a frequent token has hundreds of rows, and bf16 would drop the later ones.
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        if ctx.shape[0] <= len(ids):
            return wide.new_zeros(ctx.shape).index_add_(0, ids, wide).to(grad.dtype), None
        seen, places = ids.unique(return_inverse=True)
        rows = wide.new_zeros(len(seen), ctx.shape[1]).index_add_(0, places, wide).to(grad.dtype)
        sparse = torch.sparse_coo_tensor(
            seen[None], rows, ctx.shape, is_coalesced=True, check_invariants=False
        )
        return sparse, None


def _softmax_(logits: Tensor) -> Tensor:
    """Turn logits into probabilities in place, and return their log-sum-exp, [tokens], in fp32 or more."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    sums = []
    for rows in logits.split(max(1, CACHE_ELEMENTS // logits.shape[1])):
        wide = rows.to(dtype)
        probabilities = wide.softmax(-1)
        sums.append(wide.amax(-1) - probabilities.amax(-1).log())
        rows.copy_(probabilities)
    return torch.cat(sums)


def _head_gradient(grad: Tensor, x: Tensor, so_far: Tensor | None) -> Tensor:
    """[ids, dim] from [tokens, ids] and [tokens, dim], added to that of the chunks so far."""
    if grad.dtype == torch.float32:
        return product(grad.t(), x) if so_far is None else so_far.add_(product(grad.t(), x))
    total = x.new_empty(grad.shape[1], x.shape[1]) if so_far is None else so_far
    for rows, columns in zip(total.split(HEAD_ROWS), grad.split(HEAD_ROWS, 1), strict=True):
        torch.mm(columns.t(), x, out=rows) if so_far is None else rows.addmm_(columns.t(), x)
    return total


class CrossEntropy(torch.autograd.Function):
    """Takes the gradient during the forward pass, chunk by chunk, so that all logits never exist."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, targets: Tensor, vocab_size: int, slices: Slices, learning: bool, *heads: Tensor
    ) -> Tensor:
        chunks = -(-len(x) * vocab_size // CHUNK_ELEMENTS)
        starts = slices.starts(vocab_size)
        losses, grad_x = [], []
        grad_heads: list[Tensor | None] = [None] * len(heads)
        for tokens, wanted in zip(x.chunk(chunks), targets.chunk(chunks), strict=True):
            counted = wanted >= 0
            held = []
            for start, head in zip(starts, heads, strict=True):
                logits = product(tokens, head.t())  # [tokens, ids of this slice]
                here = (wanted >= start) & (wanted < start + len(head))
                # Indexing, since the CPU's scatter makes an fp32 copy of all the bf16 logits.
                place = torch.arange(len(tokens)), (wanted - start).clamp(0, len(head) - 1)
                held.append((logits, here, place, logits[place], _softmax_(logits)))
            every = slices.stack([torch.stack([score * here, lse]) for _, here, _, score, lse in held])
            total = every[:, 1].logsumexp(0)
            losses.append((total - every[:, 0].sum(0)) * counted)
            if not learning:
                continue
            pieces = []
            for index, (grad, here, place, score, lse) in enumerate(held):
                if len(every) > 1:
                    grad.mul_((lse - total).exp()[:, None])
                # p - 1 from the fp32 figures: in bf16 it would be all rounding once p is near 1.
                grad[place] = torch.where(here, (score - total).expm1().to(grad.dtype), grad[place])
                pieces.append(product(grad, heads[index]))
                if heads[index].requires_grad:
                    grad_heads[index] = _head_gradient(grad, tokens * counted[:, None], grad_heads[index])
            grad_x.append(slices.total(pieces) * counted[:, None])
            del held, logits, grad  # before the next chunk's logits are made
        if learning:
            ctx.grads = [torch.cat(grad_x), *grad_heads]
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        if grad != 1:
            torch._foreach_mul_([each for each in grads if each is not None], grad)
        return grads[0], None, None, None, None, *grads[1:]
