"""Cross-entropy over slices of the vocabulary, and log-probs."""

from typing import Any

import torch
from torch import Tensor

from samestep.mesh.slices import Slices
from samestep.ops.portable.arithmetic import exp, log, total, total_up_to_one
from samestep.ops.portable.fusion import Fuse
from samestep.ops.portable.products import fine_product, product

CHUNK = 2048  # tokens whose logits exist at once. Part of the definition.


def _logits(x: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """exp(logit - top) for one slice, and [3, tokens, 1]: the top logit, their sum, and the target's logit or 0."""
    logits = product(x, head.T)
    top = logits.amax(-1, keepdim=True)
    terms = exp(logits - top)
    inside = targets.clamp(0, len(head) - 1)
    score = torch.where(inside == targets, logits.gather(1, inside), 0.0)
    return terms, torch.stack([top, total_up_to_one(terms), score])


def _losses(every: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """From [slices, 3, tokens, 1]: each token's loss, and what turns each slice's terms into probabilities."""
    tops, sums, scores = every.unbind(1)
    top = tops.amax(0)
    shares = exp(tops - top)
    partition = total(sums * shares, 0)[0]
    losses = log(partition) + (top - scores.sum(0))  # all scores but one are zero
    return torch.where(counted, losses, 0.0), torch.where(counted, shares / partition, 0.0)


def _gradients(
    terms: Tensor, factor: Tensor, targets: Tensor, x: Tensor, head: Tensor, frozen: bool
) -> tuple[Tensor, Tensor | None]:
    grad = terms * factor - (torch.arange(len(head), device=x.device) == targets).float()
    # Beside the target's -1, most of a large vocabulary's probabilities would round to zero in 14 bits.
    return fine_product(grad, head), None if frozen else fine_product(grad.T, x)


class CrossEntropy(torch.autograd.Function):
    """Takes the gradient during the forward pass, chunk by chunk, so that all logits never exist."""

    @staticmethod
    def forward(
        ctx: Any,
        fuse: Fuse,
        slices: Slices,
        vocab_size: int,
        learning: bool,
        targets: Tensor,
        x: Tensor,
        *heads: Tensor,
    ) -> Tensor:
        frozen, starts = not any(ctx.needs_input_grad[6:]), slices.starts(vocab_size)
        losses, grad_x = [], []
        grad_heads: list[Tensor | None] = [None] * len(heads)
        for tokens, wanted in zip(x.split(CHUNK), targets[:, None].split(CHUNK), strict=True):
            ids = [wanted - start for start in starts]
            terms, facts = zip(*map(fuse(_logits), [tokens] * len(heads), heads, ids), strict=True)
            loss, factors = fuse(_losses)(slices.stack(list(facts)), wanted >= 0)
            losses.append(loss)
            if not learning:
                continue
            pieces = []
            for place, index in enumerate(slices.held):
                piece, of_head = fuse(_gradients)(
                    terms[place], factors[index], ids[place], tokens, heads[place], frozen
                )
                so_far = grad_heads[place]
                grad_heads[place] = of_head if so_far is None or of_head is None else so_far.add_(of_head)
                pieces.append(piece)
            grad_x.append(slices.total(pieces))
            del terms  # before the next chunk's are made
        ctx.grads = [torch.cat(grad_x), *grad_heads] if learning else None
        return total(torch.cat(losses), 0).view(()) + 0.0  # never -0

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *[None] * 5, *(None if each is None else each.mul_(grad) for each in grads)


class LogProbs(torch.autograd.Function):
    """Each row's log-probability of its target, from logits times `scale`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, scale: float) -> Tensor:
        shifted = (logits - logits.amax(-1, keepdim=True)) * scale
        terms, targets, ctx.scale = exp(shifted), targets[:, None], scale
        partition = total_up_to_one(terms)
        ctx.save_for_backward(terms, partition, targets)
        return torch.where(targets >= 0, shifted.gather(1, targets.clamp(min=0)) - log(partition), 0.0)[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        terms, partition, targets = ctx.saved_tensors
        chosen = (torch.arange(terms.shape[1], device=terms.device) == targets).float()
        factor = torch.where(targets >= 0, grad[:, None] * ctx.scale, 0.0)
        return (chosen - terms / partition) * factor, None, None
