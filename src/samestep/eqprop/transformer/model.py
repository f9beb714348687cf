"""A transformer of one block, whose output is the state at which that block comes to rest.

The state z feels the force F(z) = x - (1 + leak) z + G(z), where x is the embedded input and
G(z) = attention(norm(z)) + mlp(norm(z)). The logits are read from where the force vanishes.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.eqprop.transformer.block import Block, rotary_turns
from samestep.errors import UsageError
from samestep.models.base import LanguageModel


@dataclass(frozen=True)
class EquilibriumConfig:
    """What a model file stores. The defaults are the block of files that lack a key."""

    vocab_size: int
    dim: int = 64
    heads: int = 4
    seq: int = 32
    qk_norm: bool = True
    leak: float = 1.0
    eps: float = 0.1  # size of an Euler step
    t1: int = 150  # Euler steps in `forward` and `extend`
    rotary: bool = False
    gated: bool = False
    qk_gain: float = 1.0
    embed_std: float = 1.0

    def __post_init__(self) -> None:
        for name in ("vocab_size", "dim", "heads", "seq", "t1"):
            if getattr(self, name) < 1:
                raise UsageError(f"--{name} must be at least 1, not {getattr(self, name)}.")
        if self.dim % self.heads:
            raise UsageError(f"--heads {self.heads} must divide --dim {self.dim}.")
        if self.rotary and self.dim // self.heads % 2:
            raise UsageError(f"--rotary needs heads of even width, not {self.dim // self.heads}.")


class EquilibriumTransformer(LanguageModel):
    kind = "equilibrium"
    config: EquilibriumConfig

    def __init__(self, config: EquilibriumConfig) -> None:
        super().__init__()
        self.config = config
        dim = config.dim
        # A gated layer has three matrices, so about two thirds of the columns make as many weights.
        hidden = -(-dim // 6) * 16 if config.gated else 4 * dim

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape))

        self.tokens = parameter(config.vocab_size, dim)
        self.positions = None if config.rotary else parameter(config.seq, dim)
        self.attention_gain, self.attention_bias = parameter(dim), parameter(dim)
        self.qkv = parameter(3 * dim, dim)  # each head's query, key and value rows lie together
        self.out = parameter(dim, dim)
        self.mlp_gain, self.mlp_bias = parameter(dim), parameter(dim)
        self.up = parameter(2 * hidden if config.gated else hidden, dim)
        self.down = parameter(dim, hidden)
        self.head = parameter(config.vocab_size, dim)

    def initial(self, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith("gain")), dtype=torch.float32, device="cpu")
        noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        if name in ("tokens", "positions"):
            # The norms would magnify a small state, and with it G's Jacobian.
            return noise * self.config.embed_std
        # Small output projections start the block as a strong contraction.
        return noise * (0.1 if name in ("out", "down") else 1.0) * shape[1] ** -0.5

    def is_embedding(self, name: str) -> bool:
        return name in ("tokens", "positions", "head")

    def embed(self, ids: Tensor, start: int = 0) -> Tensor:
        x = F.embedding(ids, self.tokens)
        return x if self.positions is None else x + self.positions[start : start + ids.shape[1]]

    def block(self, length: int, start: int = 0) -> Block:
        """G at the present weights, for these positions. It is differentiable unless made under `no_grad`."""
        config = self.config
        head_dim = config.dim // config.heads
        return Block(
            qkv=(self.qkv * self.attention_gain).T.contiguous(),
            qkv_bias=self.qkv @ self.attention_bias,
            out=self.out.T.contiguous(),
            up=(self.up * self.mlp_gain).T.contiguous(),
            up_bias=self.up @ self.mlp_bias,
            down=self.down.T.contiguous(),
            turns=rotary_turns(start, length, head_dim, self.qkv) if config.rotary else None,
            heads=config.heads,
            qk_norm=config.qk_norm,
            score_scale=config.qk_gain * head_dim**-0.5,
            gated=config.gated,
        )

    def relax(self, ids: Tensor, start: int = 0, cache: dict[Any, Any] | None = None) -> Tensor:
        """The state after `t1` Euler steps. Unlike a faster solver's, these steps are causal."""
        config, block = self.config, self.block(ids.shape[1], start)
        z = x = self.embed(ids, start)
        for step in range(config.t1):
            past = None if cache is None else cache.setdefault(step, [])
            feedback = block(z, not torch.is_grad_enabled(), past)
            z = z.add((feedback + x).sub_(z, alpha=1 + config.leak), alpha=config.eps)
        return z

    def forward(self, ids: Tensor) -> Tensor:
        return F.linear(self.relax(ids), self.head)

    def extend(self, ids: Tensor, cache: dict[Any, Any]) -> Tensor:
        # Step t of a new position needs only step t of the earlier ones: each step is a layer to the cache.
        start = cache.get("length", 0)
        cache["length"] = start + ids.shape[1]
        return F.linear(self.relax(ids, start, cache)[:, -1], self.head)
