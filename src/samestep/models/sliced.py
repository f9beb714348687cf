"""Tensor parallelism: the transformer's attention, feed-forward and vocabulary as slices."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from samestep.engine.slices import Slices
from samestep.mesh.shard import Shard
from samestep.mesh.tree import split_evenly
from samestep.models.attention import Rotation
from samestep.models.transformer import SLICED_DIMS, Attention, FeedForward, Transformer, Weight
from samestep.models.vocabulary import cross_entropy, lookup


class SlicedAttention(nn.Module):
    def __init__(self, whole: Attention, slices: Slices) -> None:
        super().__init__()
        self.joint, config = slices, whole.config
        heads, kv_heads = config.heads // slices.count, config.kv_heads // slices.count
        each = replace(config, heads=heads, kv_heads=kv_heads, qk_norm=False)  # the gains stay here
        self.slices: Any = nn.ModuleDict({str(index): Attention(each, whole.flash) for index in slices.held})
        self.qk_norm = config.qk_norm
        if config.qk_norm:
            self.q_norm, self.k_norm = whole.q_norm, whole.k_norm

    def forward(self, x: Tensor, rotate: Rotation, cache: dict[Any, Any] | None = None) -> Tensor:
        gains = (self.q_norm.weight, self.k_norm.weight) if self.qk_norm else ()
        pairs = zip(self.slices.values(), self.joint.copy_to_slices(x, *gains), strict=True)
        return self.joint.reduce_from_slices(
            [piece.heads(*inputs, rotate=rotate, cache=cache) for piece, inputs in pairs]
        )


class SlicedFeedForward(nn.Module):
    def __init__(self, dim: int, columns: int, slices: Slices) -> None:
        super().__init__()
        self.joint = slices
        widths = [stop - start for start, stop in split_evenly(columns, slices.count)]
        self.slices = nn.ModuleDict({str(index): FeedForward(dim, widths[index]) for index in slices.held})

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self.slices.values(), self.joint.copy_to_slices(x), strict=True)
        return self.joint.reduce_from_slices([piece(*inputs) for piece, inputs in pairs])


class SlicedTable(nn.Module):
    def __init__(self, vocab_size: int, dim: int, slices: Slices) -> None:
        super().__init__()
        self.joint, self.vocab_size = slices, vocab_size
        rows = [stop - start for start, stop in split_evenly(vocab_size, slices.count)]
        self.slices: Any = nn.ModuleDict({str(index): Weight(rows[index], dim) for index in slices.held})

    def forward(self, ids: Tensor, sparse: bool) -> Tensor:
        found = []
        for start, piece in zip(self.joint.starts(self.vocab_size), self.slices.values(), strict=True):
            rows = (ids - start).clamp(0, len(piece.weight) - 1)
            found.append(lookup(piece.weight, rows, sparse) * (rows == ids - start)[:, None])
        return self.joint.reduce_from_slices(found)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        heads = [piece.weight for piece in self.slices.values()]
        return cross_entropy(x, heads, targets, self.vocab_size, self.joint)


def tensors_of(model: nn.Module, slices: int = 1) -> list[Shard]:
    """The full tensors of a model that has not been sliced, and how `slices` would cut them."""
    tensors = []
    for name, parameter in model.named_parameters():
        dim = SLICED_DIMS.get(name.split(".")[-2]) if slices > 1 else None
        shape = tuple(parameter.shape)
        tensors.append(Shard(name, shape) if dim is None else Shard(name, shape, dim, slices))
    return tensors


def keep_slices(model: Transformer, slices: Slices) -> None:
    """Replace whole modules with the slices that this rank holds, on the meta device."""
    config = model.config
    with torch.device("meta"):
        model.model.embed_tokens = SlicedTable(config.vocab_size, config.dim, slices)
        if not config.tie:
            model.lm_head = SlicedTable(config.vocab_size, config.dim, slices)
        for block in model.model.layers:
            assert isinstance(block.self_attn, Attention)
            block.self_attn = SlicedAttention(block.self_attn, slices)
            block.mlp = SlicedFeedForward(config.dim, config.ffn, slices)


def bind(model: nn.Module, views: list[tuple[Shard, Tensor]]) -> list[nn.Parameter]:
    """Make `views` the model's parameters, and return those in the same order."""
    paths = {}
    for path, _ in model.named_parameters():
        sliced = re.search(r"\.slices\.(\d+)", path)
        paths[(path.replace(sliced[0], ""), int(sliced[1])) if sliced else (path, 0)] = path
    parameters = []
    for shard, view in views:
        owner, _, attribute = paths[shard.name, shard.slice].rpartition(".")
        parameters.append(nn.Parameter(view))
        setattr(model.get_submodule(owner), attribute, parameters[-1])
    return parameters
