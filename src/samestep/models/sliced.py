"""Tensor parallelism: the transformer's attention, feed-forward and vocabulary as slices."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from samestep.mesh.slices import Slices
from samestep.mesh.tree import split_evenly
from samestep.models.prefixes import SharedPrefixes
from samestep.models.transformer import Attention, Caches, FeedForward, Transformer, Weight
from samestep.ops.attention import Rotary
from samestep.ops.head import Head
from samestep.ops.reference import Ops

# The dim along which `--slices` cuts each matrix. Everything else is replicated.
SLICED_DIMS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "embed_tokens", "lm_head"), 0),
    **dict.fromkeys(("o_proj", "down_proj"), 1),
}


class SlicedAttention(nn.Module):
    def __init__(self, whole: Attention, slices: Slices) -> None:
        super().__init__()
        self.joint, config = slices, whole.config
        heads, kv_heads = config.heads // slices.count, config.kv_heads // slices.count
        each = replace(config, heads=heads, kv_heads=kv_heads, qk_norm=False)  # the gains stay here
        self.slices: Any = nn.ModuleDict({str(index): Attention(each, whole.ops) for index in slices.held})
        self.qk_norm = config.qk_norm
        if config.qk_norm:
            self.q_norm, self.k_norm = whole.q_norm, whole.k_norm

    def forward(
        self, x: Tensor, rotate: Rotary, cache: Caches | None = None, shared: SharedPrefixes | None = None
    ) -> Tensor:
        gains = (self.q_norm.weight, self.k_norm.weight) if self.qk_norm else ()
        pairs = zip(self.slices.values(), self.joint.copy_to_slices(x, *gains), strict=True)
        return self.joint.reduce_from_slices(
            [piece.attend(*inputs, rotate=rotate, cache=cache, shared=shared) for piece, inputs in pairs]
        )


class SlicedFeedForward(nn.Module):
    def __init__(self, dim: int, columns: int, slices: Slices, ops: Ops) -> None:
        super().__init__()
        self.joint = slices
        widths = [stop - start for start, stop in split_evenly(columns, slices.count)]
        self.slices = nn.ModuleDict(
            {str(index): FeedForward(dim, widths[index], ops) for index in slices.held}
        )

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self.slices.values(), self.joint.copy_to_slices(x), strict=True)
        return self.joint.reduce_from_slices([piece(*inputs) for piece, inputs in pairs])


class SlicedTable(nn.Module):
    def __init__(self, vocab_size: int, dim: int, slices: Slices, ops: Ops) -> None:
        super().__init__()
        self.joint, self.vocab_size, self.ops = slices, vocab_size, ops
        rows = [stop - start for start, stop in split_evenly(vocab_size, slices.count)]
        self.slices: Any = nn.ModuleDict({str(index): Weight(rows[index], dim) for index in slices.held})

    def forward(self, ids: Tensor) -> Tensor:
        found = []
        for start, piece in zip(self.joint.starts(self.vocab_size), self.slices.values(), strict=True):
            rows = (ids - start).clamp(0, len(piece.weight) - 1)
            found.append(self.ops.embedding(piece.weight, rows) * (rows == ids - start)[:, None])
        return self.joint.reduce_from_slices(found)

    def as_head(self) -> Head:
        return Head(self.ops, [piece.weight for piece in self.slices.values()], self.vocab_size, self.joint)


def keep_slices(model: Transformer, slices: Slices) -> None:
    """Replace whole modules with the slices that this rank holds, on the meta device."""
    config = model.config
    with torch.device("meta"):
        model.model.embed_tokens = SlicedTable(config.vocab_size, config.dim, slices, model.ops)
        if not config.tie:
            model.lm_head = SlicedTable(config.vocab_size, config.dim, slices, model.ops)
        for block in model.model.layers:
            assert isinstance(block.self_attn, Attention)
            block.self_attn = SlicedAttention(block.self_attn, slices)
            block.mlp = SlicedFeedForward(config.dim, config.ffn, slices, model.ops)
