"""Both ends of the vocabulary: the embedding's gradient in a fixed order, and the loss fused with its gradient."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from samestep.mesh.slices import Slices

CHUNK_ELEMENTS = 1 << 30  # logits alive at once
ALIGNMENT = 64  # cuBLAS is several times slower on a vocabulary that is not a multiple of this


@triton.jit
def _sum_rows_by_id(
    grad: tl.tensor,
    order: tl.tensor,
    edges: tl.tensor,
    table: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One id each. Its tokens are `order[edges[id]:edges[id + 1]]`, and their rows are added in fp32."""
    token_id, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = tl.load(edges + token_id), tl.load(edges + token_id + 1)
    total = tl.zeros([COLUMNS], tl.float32)
    while start < stop:
        places = start + tl.arange(0, ROWS)
        tokens = tl.load(order + places, places < stop, 0)
        inside = (places < stop)[:, None] & (columns < DIM)[None, :]
        total += tl.sum(
            tl.load(grad + tokens[:, None] * DIM + columns[None, :], inside, 0.0).to(tl.float32), 0
        )
        start += ROWS
    tl.store(table + token_id * DIM + columns, total, columns < DIM)


class Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape = table.shape
        return table.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (vocab_size, dim), (ids, order) = ctx.shape, ctx.saved_tensors[0].int().sort(stable=True)
        edges = torch.searchsorted(ids, torch.arange(vocab_size + 1, dtype=ids.dtype, device=ids.device))
        # A few ids have many tokens each, and many ids have few.
        rows, columns = (128, 32) if vocab_size <= 1024 else (16, 256)
        table, grid = grad.new_empty(ctx.shape), (vocab_size, triton.cdiv(dim, columns))
        _sum_rows_by_id[grid](grad.contiguous(), order, edges, table, dim, rows, columns)
        return table, None


@triton.jit
def _softmax_loss(
    logits: tl.tensor,
    targets: tl.tensor,
    scores: tl.tensor,
    log_sums: tl.tensor,
    FIRST_ID: tl.constexpr,
    IDS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    MEASURE: tl.constexpr,
    DIFFERENTIATE: tl.constexpr,
) -> None:
    """One token each, for one slice of the vocabulary.

    MEASURE writes the target's logit (0 if it is in another slice) and the logits' log-sum-exp.
    DIFFERENTIATE replaces the logits by their gradient; alone, it reads the log-sum-exp over all slices.
    """
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * PADDED, tl.load(targets + token)
    counted, column = target >= 0, target - FIRST_ID
    if MEASURE:
        top, total = -float("inf"), 0.0
        for start in range(0, PADDED, TILE):
            columns = start + tl.arange(0, TILE)
            x = tl.where(
                columns < IDS, tl.load(row + columns, columns < PADDED).to(tl.float32), -float("inf")
            )
            higher = tl.maximum(top, tl.max(x))
            total = total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher))
            top = higher
        log_sum = top + tl.log(total)
        tl.store(scores + token, tl.load(row + column, (column >= 0) & (column < IDS), 0.0))
        tl.store(log_sums + token, log_sum)
        tl.debug_barrier()  # the target's logit is read before another warp overwrites it
    else:
        log_sum = tl.load(log_sums + token)
    if DIFFERENTIATE:
        for start in range(0, PADDED, TILE):
            columns = start + tl.arange(0, TILE)
            x = tl.load(row + columns, columns < PADDED).to(tl.float32)
            gradient = tl.exp(x - log_sum) - (columns == column).to(tl.float32)
            tl.store(row + columns, tl.where(counted & (columns < IDS), gradient, 0.0), columns < PADDED)


def _launch(logits: Tensor, targets: Tensor, stats: tuple[Tensor, ...], ids: range, *stages: bool) -> None:
    tile = min(8192, triton.next_power_of_2(logits.shape[1]))
    _softmax_loss[(len(logits),)](
        logits,
        targets,
        *stats,
        ids.start,
        len(ids),
        logits.shape[1],
        tile,
        *stages,
        num_warps=max(1, tile // 512),
    )


class CrossEntropy(torch.autograd.Function):
    """Takes the gradient during the forward pass, chunk by chunk, in the logits' own memory."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, targets: Tensor, vocab_size: int, slices: Slices, learning: bool, *heads: Tensor
    ) -> Tensor:
        chunks, whole = -(-len(x) * vocab_size // CHUNK_ELEMENTS), slices.count == 1
        held = [
            range(start, start + len(head))
            for start, head in zip(slices.starts(vocab_size), heads, strict=True)
        ]
        padded = [
            F.pad(head, (0, 0, 0, spare)) if (spare := -len(head) % ALIGNMENT) else head for head in heads
        ]
        losses, grad_x = [], []
        grad_heads: dict[int, Tensor] = {}
        for tokens, wanted in zip(x.chunk(chunks), targets.contiguous().chunk(chunks), strict=True):
            logits = [tokens @ head.T for head in padded]
            stats = [x.new_empty(2, len(tokens), dtype=torch.float32) for _ in heads]
            for each, own, ids in zip(logits, stats, held, strict=True):
                _launch(each, wanted, own.unbind(), ids, True, learning and whole)
            score, log_sum = stats[0]
            if not whole:
                every = slices.stack(stats)  # [slices, 2, tokens]
                score, log_sum = every[:, 0].sum(0), every[:, 1].logsumexp(0)
                if learning:
                    for each, ids in zip(logits, held, strict=True):
                        _launch(each, wanted, (score, log_sum), ids, False, True)
            losses.append(torch.where(wanted >= 0, log_sum - score, 0).sum())
            if learning:
                grad_x.append(slices.total([each @ head for each, head in zip(logits, padded, strict=True)]))
                for index, each in enumerate(logits):
                    if index in grad_heads:
                        grad_heads[index].addmm_(each.T, tokens)
                    elif heads[index].requires_grad:
                        grad_heads[index] = each.T @ tokens
            del logits, each  # before the next chunk's are made
        if learning:
            ctx.grads = [torch.cat(grad_x) if len(grad_x) > 1 else grad_x[0]]
            ctx.grads += [
                grad_heads[i][: len(ids)] if i in grad_heads else None for i, ids in enumerate(held)
            ]
        return torch.stack(losses).sum() if len(losses) > 1 else losses[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (grad_x, *grad_heads), ctx.grads = (
            (each if each is None else each.mul_(grad) for each in ctx.grads),
            None,
        )
        return grad_x, None, None, None, None, *grad_heads
