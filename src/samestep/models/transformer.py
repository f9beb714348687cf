"""A decoder with the tensors and names of Hugging Face's Qwen3. Without QK-norm it is Llama."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from samestep.models.attention import Rotation, attention, rotation
from samestep.models.base import LanguageModel
from samestep.models.config import TransformerConfig
from samestep.models.kernels import linear, rms_norm, swiglu
from samestep.models.recompute import recompute
from samestep.models.vocabulary import Unsliced, cross_entropy, lookup

# The dim along which `--slices` cuts each matrix. Everything else is replicated.
SLICED_DIMS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "embed_tokens", "lm_head"), 0),
    **dict.fromkeys(("o_proj", "down_proj"), 1),
}


class Weight(nn.Module):
    """One uninitialised tensor, under the name that Hugging Face gives it."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))


class Attention(nn.Module):
    def __init__(self, config: TransformerConfig, flash: bool) -> None:
        super().__init__()
        self.config, self.flash = config, flash
        self.q_proj = Weight(config.heads * config.head_dim, config.dim)
        self.k_proj = Weight(config.kv_heads * config.head_dim, config.dim)
        self.v_proj = Weight(config.kv_heads * config.head_dim, config.dim)
        self.o_proj = Weight(config.dim, config.heads * config.head_dim)
        if config.qk_norm:
            self.q_norm, self.k_norm = Weight(config.head_dim), Weight(config.head_dim)

    def forward(self, x: Tensor, rotate: Rotation, cache: dict[Any, Any] | None = None) -> Tensor:
        gains = (self.q_norm.weight, self.k_norm.weight) if self.config.qk_norm else ()
        return self.heads(x, *gains, rotate=rotate, cache=cache)

    def heads(
        self, x: Tensor, *gains: Tensor, rotate: Rotation, cache: dict[Any, Any] | None = None
    ) -> Tensor:
        """[tokens, dim] -> [tokens, dim], given the QK-norm's gains, which all heads share."""
        qkv = linear(x, self.q_proj.weight, self.k_proj.weight, self.v_proj.weight)
        past = None if cache is None else cache.setdefault(self, [])
        return linear(attention(qkv, gains, rotate, self.config, self.flash, past), self.o_proj.weight)


class FeedForward(nn.Module):
    def __init__(self, dim: int, columns: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = Weight(columns, dim), Weight(columns, dim)
        self.down_proj = Weight(dim, columns)

    def forward(self, x: Tensor) -> Tensor:
        return linear(swiglu(linear(x, self.gate_proj.weight, self.up_proj.weight)), self.down_proj.weight)


class RMSNorm(Weight):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config.dim)
        self.eps = config.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, flash: bool) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.input_layernorm = RMSNorm(config)
        self.self_attn: nn.Module = Attention(config, flash)
        self.post_attention_layernorm = RMSNorm(config)
        self.mlp: nn.Module = FeedForward(config.dim, config.ffn)

    def forward(
        self, x: Tensor, rotate: Rotation, kept: Tensor | None = None, cache: dict[Any, Any] | None = None
    ) -> Tensor:
        """`kept` is dropout's mask for both branches, [2, tokens, dim]."""
        branch = self.self_attn(self.input_layernorm(x), rotate, cache)
        x = x + (branch if kept is None else branch * kept[0] / (1 - self.dropout))
        branch = self.mlp(self.post_attention_layernorm(x))
        return x + (branch if kept is None else branch * kept[1] / (1 - self.dropout))


class Table(Weight):
    """The embedding or the output head, [vocab, dim]."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config.vocab_size, config.dim)

    def forward(self, ids: Tensor, sparse: bool) -> Tensor:
        return lookup(self.weight, ids, sparse)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(x, [self.weight], targets, len(self.weight), Unsliced())


class Decoder(nn.Module):
    def __init__(self, config: TransformerConfig, flash: bool) -> None:
        super().__init__()
        self.embed_tokens: Any = Table(config)
        self.layers = nn.ModuleList(Block(config, flash) for _ in range(config.layers))
        self.norm = RMSNorm(config)


class Transformer(LanguageModel):
    kind = "transformer"
    config: TransformerConfig

    def __init__(
        self, config: TransformerConfig, *, flash: bool = True, recompute: bool = False, sparse: bool = False
    ) -> None:
        super().__init__()
        self.config, self.recompute, self.sparse = config, recompute, sparse
        self.model = Decoder(config, flash)
        self.lm_head: Any = None if config.tie else Table(config)

    def initial(self, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape)
        deviation = 0.02
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            deviation /= (2 * self.config.layers) ** 0.5  # so that depth does not swell the stream
        return torch.empty(shape).normal_(0, deviation, generator=generator)

    def is_embedding(self, name: str) -> bool:
        return name in ("model.embed_tokens.weight", "lm_head.weight")

    @property
    def head(self) -> Any:
        return self.model.embed_tokens if self.config.tie else self.lm_head

    def hidden(self, ids: Tensor, cache: dict[Any, Any] | None = None) -> Tensor:
        """[rows, length] -> [rows × length, dim]."""
        config, start = self.config, cache.get("length", 0) if cache else 0
        x = self.model.embed_tokens(ids.reshape(-1), self.sparse)
        rotate = rotation(start, start + ids.shape[1], config.head_dim, config.rope_theta, x.dtype, x.device)
        for block in self.model.layers:
            # Drawn outside the block, so that recomputing or compiling it cannot change the mask.
            noisy = self.training and config.dropout > 0
            kept = torch.rand((2, *x.shape), device=x.device) >= config.dropout if noisy else None
            if self.recompute and x.requires_grad:
                x = recompute(functools.partial(block, rotate=rotate, kept=kept, cache=None), x)
            else:
                x = block(x, rotate=rotate, kept=kept, cache=cache)
        if cache is not None:
            cache["length"] = start + ids.shape[1]
        return self.model.norm(x)

    def forward(self, ids: Tensor) -> Tensor:
        return linear(self.hidden(ids), self.head.weight).view(*ids.shape, -1)

    def loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy summed over the targets that are not negative."""
        return self.head.loss(self.hidden(ids), targets.reshape(-1))

    def extend(self, ids: Tensor, cache: dict[Any, Any]) -> Tensor:
        return linear(self.hidden(ids, cache).view(*ids.shape, -1)[:, -1], self.head.weight)
