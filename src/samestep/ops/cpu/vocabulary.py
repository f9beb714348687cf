"""Both ends of the vocabulary: the embedding, log-probs, and the output head fused with the loss."""

from typing import Any

import torch
from torch import Tensor

from samestep.mesh.slices import Slices
from samestep.mesh.tree import split_evenly
from samestep.ops.cpu.library import kernels, settings
from samestep.ops.cpu.products import linear, vendor_product

CHUNK_ELEMENTS = 1 << 25  # logits alive at once
# The vendor's bf16 product keeps an fp32 copy of its result, so the head's gradient goes this many ids at a time.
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


def _softmax_facts(logits: Tensor, targets: Tensor, scale: float) -> Tensor:
    """Fp32 [3, tokens]: the top logit, the log of the sum of exp((logit - top) × scale), and the target's log-prob.

    A target that is no column of `logits` has a log-prob of 0. Both tensors are contiguous.
    """
    if targets.shape != logits.shape[:1] or targets.dtype is not torch.int64 or not targets.is_cpu:
        raise RuntimeError(
            f"expected {len(logits)} int64 targets on the CPU, but got {targets.type()}{targets.shape}"
        )
    facts = logits.new_empty((3, len(logits)), dtype=torch.float32)
    addresses = (each.data_ptr() for each in (logits, targets, facts))
    kernels().log_probs(*addresses, *logits.shape, scale, *settings(logits))
    return facts


def _logits_gradient(
    logits: Tensor, targets: Tensor, facts: Tensor, weights: Tensor, scale: float, out: Tensor
) -> Tensor:
    """The gradient of the sum of fp32 `weights` × log-probs. `out` may be `logits`."""
    addresses = (each.data_ptr() for each in (logits, targets, facts, weights, out))
    kernels().log_probs_backward(*addresses, *logits.shape, scale, *settings(logits))
    return out


class LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, scale: float) -> Tensor:
        if (targets >= logits.shape[1]).any():
            raise IndexError(f"target {int(targets.max())} is outside a vocabulary of {logits.shape[1]}")
        logits, targets, ctx.scale = logits.contiguous(), targets.contiguous(), scale
        facts = _softmax_facts(logits, targets, scale)
        ctx.save_for_backward(logits, targets, facts)
        return facts[2].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, targets, facts = ctx.saved_tensors
        weights = torch.where(targets >= 0, grad, 0)
        return (
            _logits_gradient(logits, targets, facts, weights, ctx.scale, torch.empty_like(logits)),
            None,
            None,
        )


def _over_slices(held: list[Tensor], targets: Tensor, vocab_size: int, slices: Slices) -> Tensor:
    """Collective: the targets' log-probs. The sums in the facts of each slice `held` become the whole vocabulary's."""
    tops, log_sums, within = slices.stack(held).unbind(1)  # each [slices, tokens]
    shares = (tops - tops.amax(0) + log_sums).log_softmax(0)  # the log of each slice's probability
    for facts, index in zip(held, slices.held, strict=True):
        facts[1] -= shares[index]
    starts, stops = torch.tensor(split_evenly(vocab_size, slices.count)).T[:, :, None]
    return torch.where((starts <= targets) & (targets < stops), within + shares, 0).sum(0)


def _head_gradient(grad: Tensor, x: Tensor, so_far: Tensor | None) -> Tensor:
    """[ids, dim] from [tokens, ids] and [tokens, dim], added to that of the chunks so far."""
    if grad.dtype == torch.float32:
        return vendor_product(grad.t(), x) if so_far is None else so_far.add_(vendor_product(grad.t(), x))
    total = x.new_empty(grad.shape[1], x.shape[1]) if so_far is None else so_far
    for rows, columns in zip(total.split(HEAD_ROWS), grad.split(HEAD_ROWS, 1), strict=True):
        if so_far is None:
            torch.mm(columns.t(), x, out=rows)
        else:
            rows.addmm_(columns.t(), x)
    return total


class CrossEntropy(torch.autograd.Function):
    """Takes the gradient during the forward pass, chunk by chunk, so that all logits never exist."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        targets: Tensor,
        vocab_size: int,
        slices: Slices,
        own_products: bool,
        learning: bool,
        *heads: Tensor,
    ) -> Tensor:
        chunks = -(-len(x) * vocab_size // CHUNK_ELEMENTS)
        log_probs, grad_x = [], []
        grad_heads: list[Tensor | None] = [None] * len(heads)
        for tokens, wanted in zip(x.chunk(chunks), targets.chunk(chunks), strict=True):
            logits = [linear(tokens, (head,), own_products) for head in heads]  # each [tokens, a slice's ids]
            ids = [wanted - start for start in slices.starts(vocab_size)]
            facts = [_softmax_facts(*pair, 1.0) for pair in zip(logits, ids, strict=True)]
            log_probs.append(
                facts[0][2] if slices.count == 1 else _over_slices(facts, wanted, vocab_size, slices)
            )
            if learning:
                weights, pieces = (wanted >= 0).float().neg_(), []
                for index, head in enumerate(heads):
                    _logits_gradient(logits[index], ids[index], facts[index], weights, 1.0, logits[index])
                    pieces.append(vendor_product(logits[index], head))
                    if head.requires_grad:
                        grad_heads[index] = _head_gradient(logits[index], tokens, grad_heads[index])
                grad_x.append(slices.total(pieces))
            del logits  # before the next chunk's are made
        if learning:
            ctx.grads = [torch.cat(grad_x), *grad_heads]
        return 0 - torch.cat(log_probs).sum()  # never -0

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        if grad != 1:
            torch._foreach_mul_([each for each in grads if each is not None], grad)
        return grads[0], *[None] * 5, *grads[1:]
