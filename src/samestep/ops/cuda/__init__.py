"""`--ops tuned` on a GPU. No method waits for the device, and no kernel uses atomics or is chosen by timing.

In plain training, products are the vendor's, and RMSNorm, SwiGLU and dropout are left for `torch.compile` to fuse.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.mesh.slices import Slices
from samestep.mesh.tree import Terms
from samestep.ops.attention import Cache, Heads, Rotary, Scaling, rotary
from samestep.ops.cuda import rowwise, sums
from samestep.ops.cuda.attention import Attention, attend_with_cache, widest_head
from samestep.ops.cuda.linear import Linear
from samestep.ops.cuda.vocabulary import CrossEntropy, Embedding
from samestep.ops.reference import FlatSegment, Ops, inverse


def _update(
    rule: Callable[..., None],
    arrays: list[Tensor],
    rounded: Tensor | None,
    coefficients: Tensor,
    of_block: Tensor,
) -> None:
    """As the compiler sees it, this is one pass: the copies never exist."""
    moves, *columns = (column[of_block, None] for column in coefficients.float().unbind(1))
    updated = [array.clone() for array in arrays]
    rule(*updated, *columns)
    for array, new in zip(arrays, updated, strict=True):
        array.copy_(torch.where(moves != 0, new, array))
    if rounded is not None:
        rounded.copy_(arrays[0])


class CudaOps(Ops):
    waits_for_device = False

    def __init__(self, flash: bool = True) -> None:
        super().__init__(flash)
        self._widest_head = widest_head()
        self._captured: set[Rotary] = set()  # kept alive, since a CUDA graph goes on reading them

    def invariant(self) -> Ops:
        return InvariantCudaOps()

    def embedding(self, table: Tensor, ids: Tensor) -> Tensor:
        return Embedding.apply(table, ids)

    def linear(self, x: Tensor, *weights: Tensor) -> Tensor:
        return Linear.apply(False, x, *weights) if len(weights) > 1 else super().linear(x, *weights)

    def rotary(
        self, start: int, stop: int, width: int, theta: float, like: Tensor, scaling: Scaling = ()
    ) -> Rotary:
        tables = rotary(start, stop, width, theta, torch.float32, like.device, scaling)
        if like.is_cuda and torch.cuda.is_current_stream_capturing():
            self._captured.add(tables)
        return tables

    def attention(
        self, qkv: Tensor, gains: tuple[Tensor, ...], rotate: Rotary, heads: Heads, cache: Cache | None = None
    ) -> Tensor:
        if not self.flash or heads.width > self._widest_head:
            return super().attention(qkv, gains, Rotary(rotate.cos.to(qkv), rotate.sin.to(qkv)), heads, cache)
        q_gain, k_gain = gains or (None, None)
        if cache is not None:
            return attend_with_cache(qkv, (q_gain, k_gain), rotate, heads, cache)
        return Attention.apply(
            qkv, q_gain, k_gain, rotate.cos, rotate.sin, heads.queries, heads.keys, heads.eps
        )

    def log_probs(self, logits: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        return rowwise.LogProbs.apply(logits, targets, inverse(temperature))

    def cross_entropy(
        self, x: Tensor, heads: Sequence[Tensor], targets: Tensor, vocab_size: int, slices: Slices
    ) -> Tensor:
        return CrossEntropy.apply(x, targets, vocab_size, slices, torch.is_grad_enabled(), *heads)

    def compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        # Both of these would time their candidates.
        return super().compile(
            function, **{"triton.autotune_pointwise": False, "shape_padding": False}, **options
        )

    def add_up(self, out: Tensor, terms: Terms) -> None:
        sums.add_up(out, terms)

    def block_squares(self, flat: Tensor, dtype: torch.dtype) -> Tensor:
        return sums.block_squares(flat, dtype)

    def segment_sums(self, values: Tensor, edges: Tensor) -> Tensor:
        return sums.segment_sums(values, edges)

    def root_of_sum(self, values: Tensor) -> Tensor:
        return values.sum().sqrt()

    @functools.cached_property
    def _compiled_update(self) -> Callable[..., None]:
        # Each length of shard gets its own kernel. This stops them from fusing different multiplies and adds.
        return self.compile(_update, emulate_precision_casts=True)

    def update(
        self, rule: Callable[..., None], segments: Sequence[FlatSegment], coefficients: Tensor
    ) -> None:
        for each in segments:
            self._compiled_update(rule, each.arrays, each.rounded, coefficients, each.tensor_of_block)


class InvariantCudaOps(CudaOps):
    """A token ignores its neighbours. That costs the vendor's product, and the compiler's fusing of the norms."""

    def is_invariant(self, head_width: int) -> bool:
        return head_width <= self._widest_head

    def linear(self, x: Tensor, *weights: Tensor) -> Tensor:
        return Linear.apply(True, x, *weights)

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return rowwise.rms_norm(x, gain, eps)

    def swiglu(self, both: Tensor) -> Tensor:
        return rowwise.swiglu(both)

    def compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        # What is left to fuse are additions and scalings, which must round as they do when decoding runs them.
        return super().compile(function, **options | {"emulate_precision_casts": True})
