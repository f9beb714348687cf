"""A decoder with the tensors and names of Hugging Face's Qwen3. Without QK-norm it is Llama or Qwen2.

Activations are [tokens, dim], a micro-batch's rows one after the other. `ops/reference.py` defines each operation.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from samestep.mesh.slices import UNSLICED
from samestep.models.base import LanguageModel
from samestep.models.config import TransformerConfig
from samestep.models.prefixes import SharedPrefixes
from samestep.models.recompute import recompute
from samestep.ops.attention import Cache, Heads, Rotary
from samestep.ops.head import Head
from samestep.ops.nf4 import Packed
from samestep.ops.reference import BlockWeights, Ops


class Caches(Protocol):
    """Every layer's keys and values so far, during generation."""

    capacity: int  # positions

    def layer(self, attention: nn.Module, heads: Heads, like: Tensor) -> Cache: ...


class Weight(nn.Module):
    """One uninitialised tensor, under the name that Hugging Face gives it."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))


class Projection(Weight):
    """A linear layer's [out, in] matrix, for `project`. `lora.py` may give it an adapter."""

    lora_A: Weight
    lora_B: Weight
    lora_scale = 0.0
    packed: Packed | None = None  # the matrix, if `quantized.py` has put it in 4 bits

    def __init__(self, outputs: int, inputs: int, bias: bool = False) -> None:
        super().__init__(outputs, inputs)
        self.outputs = outputs
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None


def _products(ops: Ops, x: Tensor, layers: Sequence[Projection]) -> Tensor:
    packed = [layer.packed for layer in layers if layer.packed is not None]
    if not packed:
        return ops.linear(x, *(layer.weight for layer in layers))
    if len(packed) == len(layers):
        return ops.nf4_linear(x, *packed)
    return torch.cat([_products(ops, x, [layer]) for layer in layers], 1)  # a model's files may mix both


def project(ops: Ops, x: Tensor, *layers: Projection) -> Tensor:
    """Through several layers in one product, their outputs side by side."""
    y = _products(ops, x, layers)
    if biases := [layer.bias for layer in layers if layer.bias is not None]:
        y = y + torch.cat(tuple(biases))
    if adapted := [layer for layer in layers if layer.lora_scale]:
        low = ops.linear(x, *(layer.lora_A.weight for layer in adapted)) * adapted[0].lora_scale
        ups = [each.lora_B.weight if each.lora_scale else x.new_empty(each.outputs, 0) for each in layers]
        y = y + ops.linear(low, torch.block_diag(*ups))
    return y


class RMSNorm(Weight):
    def __init__(self, config: TransformerConfig, ops: Ops) -> None:
        super().__init__(config.dim)
        self.eps, self.ops = config.norm_eps, ops

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, config: TransformerConfig, ops: Ops) -> None:
        super().__init__()
        self.config, self.ops = config, ops
        self.heads = Heads(config.heads, config.kv_heads, config.head_dim, config.norm_eps)
        self.q_proj = Projection(config.heads * config.head_dim, config.dim, config.qkv_bias)
        self.k_proj = Projection(config.kv_heads * config.head_dim, config.dim, config.qkv_bias)
        self.v_proj = Projection(config.kv_heads * config.head_dim, config.dim, config.qkv_bias)
        self.o_proj = Projection(config.dim, config.heads * config.head_dim)
        if config.qk_norm:
            self.q_norm, self.k_norm = Weight(config.head_dim), Weight(config.head_dim)

    def forward(
        self, x: Tensor, rotate: Rotary, cache: Caches | None = None, shared: SharedPrefixes | None = None
    ) -> Tensor:
        return self.attend(x, *self.gains(), rotate=rotate, cache=cache, shared=shared)

    def gains(self) -> tuple[Tensor, ...]:
        return (self.q_norm.weight, self.k_norm.weight) if self.config.qk_norm else ()

    def attend(
        self, x: Tensor, *gains: Tensor, rotate: Rotary, cache: Caches | None, shared: SharedPrefixes | None
    ) -> Tensor:
        """The QK-norm's gains are arguments because tensor parallelism shares them among slices."""
        qkv = project(self.ops, x, self.q_proj, self.k_proj, self.v_proj)
        past = None if cache is None else cache.layer(self, self.heads, qkv)
        mixed = self.ops.attention(shared.spread(qkv) if shared else qkv, gains, rotate, self.heads, past)
        return project(self.ops, shared.distinct(mixed) if shared else mixed, self.o_proj)


class FeedForward(nn.Module):
    def __init__(self, dim: int, columns: int, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.gate_proj, self.up_proj = Projection(columns, dim), Projection(columns, dim)
        self.down_proj = Projection(dim, columns)

    def forward(self, x: Tensor) -> Tensor:
        both = project(self.ops, x, self.gate_proj, self.up_proj)
        return project(self.ops, self.ops.swiglu(both), self.down_proj)


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, ops: Ops) -> None:
        super().__init__()
        self.dropout, self.ops = config.dropout, ops
        self.input_layernorm = RMSNorm(config, ops)
        self.self_attn: nn.Module = Attention(config, ops)
        self.post_attention_layernorm = RMSNorm(config, ops)
        self.mlp: nn.Module = FeedForward(config.dim, config.ffn, ops)

    def forward(
        self,
        x: Tensor,
        rotate: Rotary,
        kept: Tensor | None = None,
        cache: Caches | None = None,
        shared: SharedPrefixes | None = None,
    ) -> Tensor:
        """`kept` is dropout's mask for both branches, [2, tokens, dim]."""
        if self.ops.fuses_blocks and kept is None and not shared and (weights := self._plain_weights()):
            attention: Any = self.self_attn
            past = None if cache is None else cache.layer(attention, attention.heads, x)
            return self.ops.block(x, weights, rotate, attention.heads, past)
        branch = self.self_attn(self.input_layernorm(x), rotate, cache, shared)
        x = x + (branch if kept is None else self.ops.dropout(branch, kept[0], self.dropout))
        branch = self.mlp(self.post_attention_layernorm(x))
        return x + (branch if kept is None else self.ops.dropout(branch, kept[1], self.dropout))

    def _plain_weights(self) -> BlockWeights | None:
        """None if the block is sliced, or if any of its layers is more than a matrix."""
        attention, mlp = self.self_attn, self.mlp
        if type(attention) is not Attention or type(mlp) is not FeedForward:
            return None
        layers = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
        layers += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        if any(
            type(layer) is not Projection or layer.bias is not None or layer.lora_scale for layer in layers
        ):
            return None
        q, k, v, output, gate, up, down = (layer.weight for layer in layers)
        first, second = self.input_layernorm.weight, self.post_attention_layernorm.weight
        return BlockWeights(first, q, k, v, output, second, gate, up, down, attention.gains())


class Table(Weight):
    """The embedding or the output head, [vocab, dim]."""

    def __init__(self, config: TransformerConfig, ops: Ops) -> None:
        super().__init__(config.vocab_size, config.dim)
        self.ops = ops

    def forward(self, ids: Tensor) -> Tensor:
        return self.ops.embedding(self.weight, ids)

    def as_head(self) -> Head:
        return Head(self.ops, [self.weight], len(self.weight), UNSLICED)


class Decoder(nn.Module):
    def __init__(self, config: TransformerConfig, ops: Ops) -> None:
        super().__init__()
        self.embed_tokens: Any = Table(config, ops)
        self.layers = nn.ModuleList(Block(config, ops) for _ in range(config.layers))
        self.norm = RMSNorm(config, ops)


class Transformer(LanguageModel):
    config: TransformerConfig

    def __init__(self, config: TransformerConfig, ops: Ops | None = None, *, recompute: bool = False) -> None:
        super().__init__()
        self.config, self.ops, self.recompute = config, ops or Ops(flash=True), recompute
        self.model = Decoder(config, self.ops)
        self.lm_head: Any = None if config.tie else Table(config, self.ops)

    def initial(self, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith(".bias") else torch.ones(shape)
        deviation = 0.02
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            deviation /= math.sqrt(2 * self.config.layers)  # so that depth does not swell the stream
        return self.ops.normal(shape, deviation, generator)

    def is_embedding(self, name: str) -> bool:
        return name in ("model.embed_tokens.weight", "lm_head.weight")

    @property
    def head(self) -> Head:
        return (self.model.embed_tokens if self.config.tie else self.lm_head).as_head()

    def hidden(
        self, ids: Tensor, cache: Caches | None = None, shared: SharedPrefixes | None = None
    ) -> Tensor:
        """[rows, length] -> [rows × length, dim]."""
        config, positions = self.config, ids.shape[1] if cache is None else cache.capacity
        x = self.model.embed_tokens(shared.distinct(ids.reshape(-1)) if shared else ids.reshape(-1))
        if torch.is_grad_enabled():
            x.requires_grad_()  # a frozen embedding would otherwise hide the first block from `recompute`
        rotate = self.ops.rotary(0, positions, config.head_dim, config.rope_theta, x, config.rope_scaling)
        for block in self.model.layers:
            # Drawn outside the block, so that recomputing or compiling it cannot change the mask.
            noisy = self.training and config.dropout > 0
            kept = self.ops.dropout_mask((2, *x.shape), config.dropout, x.device) if noisy else None
            if self.recompute and torch.is_grad_enabled():
                x = recompute(
                    functools.partial(block, rotate=rotate, kept=kept, cache=None, shared=shared), x
                )
            else:
                x = block(x, rotate=rotate, kept=kept, cache=cache, shared=shared)
        return shared.spread(self.model.norm(x)) if shared else self.model.norm(x)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head.logits(self.hidden(ids)).view(*ids.shape, -1)

    def loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy summed over the targets that are not negative."""
        x, targets = self.hidden(ids), targets.reshape(-1)
        if (counted := self._counted(targets)) is not None:
            x, targets = x.index_select(0, counted), targets[counted]
        return self.head.loss(x, targets)

    def log_probs(
        self, ids: Tensor, targets: Tensor, temperature: float = 1.0, shared: SharedPrefixes | None = None
    ) -> Tensor:
        """Each target's log-probability, in the shape of `targets`, with 0 where one is negative."""
        x, flat = self.hidden(ids, shared=shared), targets.reshape(-1)
        if (counted := self._counted(flat)) is None:
            return self.head.log_probs(x, flat, temperature).view(targets.shape)
        found = self.head.log_probs(x.index_select(0, counted), flat[counted], temperature)
        return found.new_zeros(len(flat)).index_copy(0, counted, found).view(targets.shape)

    def _counted(self, targets: Tensor) -> Tensor | None:
        """The places that need logits, which a prompt's do not. None to compute them all."""
        if self.ops.waits_for_device and 0 < len(counted := (targets >= 0).nonzero()[:, 0]) < len(targets):
            return counted
        return None
