"""A transformer of one block, whose output is the state at which that block comes to rest.

The state z feels the force F(z) = x - (1 + leak) z + G(z), where x is the embedded input and
G(z) = attention(norm(z)) + mlp(norm(z)). The logits are read from where the force vanishes.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.errors import UsageError
from samestep.models.base import LanguageModel
from samestep.models.kernels import product

NORM_EPS = 1e-5
# The tanh form of GELU is h * sigmoid(h * (GELU_LINEAR + GELU_CUBIC * h²)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


@dataclass(frozen=True)
class EquilibriumConfig:
    vocab_size: int
    dim: int = 64
    heads: int = 4
    seq: int = 32
    qk_norm: bool = True
    leak: float = 1.0
    eps: float = 0.1  # size of an Euler step
    t1: int = 150  # Euler steps in `forward` and `extend`

    def __post_init__(self) -> None:
        for name in ("vocab_size", "dim", "heads", "seq", "t1"):
            if getattr(self, name) < 1:
                raise UsageError(f"--{name} must be at least 1, not {getattr(self, name)}.")
        if self.dim % self.heads:
            raise UsageError(f"--heads {self.heads} must divide --dim {self.dim}.")


@dataclass(frozen=True)
class Block:
    """G, with its weights arranged once for the hundreds of calls that one relaxation makes.

    The norms' gains and biases are folded into the matrices that follow, so both branches share one
    normalisation. Matrices are [in, out].
    """

    qkv: Tensor  # [dim, heads * 3 * head_dim]
    qkv_bias: Tensor
    out: Tensor  # [dim, dim]
    up: Tensor  # [dim, 4 * dim]
    up_bias: Tensor
    down: Tensor  # [4 * dim, dim]
    heads: int
    qk_norm: bool
    decay: float  # 1 + leak

    def __call__(self, z: Tensor, fused: bool = False, past: list[Tensor] | None = None) -> Tensor:
        """G(z) for z [rows, length, dim]. Fused attention has no second derivative.

        `past` holds the keys and values of earlier positions, and is extended in place.
        """
        normed = F.layer_norm(z, z.shape[-1:], eps=NORM_EPS)
        qkv = self.split(project(normed, self.qkv).add_(self.qkv_bias))
        qk, v = qkv[:, :, :2], qkv[:, :, 2]
        q, k = (qk * inverse_rms(qk) if self.qk_norm else qk).unbind(2)
        if past is not None:
            if past:
                k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
            past[:] = k, v
        if fused and past is None:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            mixed = attention_weights(q, k) @ v
        return self.join(mixed, _gelu(project(normed, self.up).add_(self.up_bias)))

    def force(self, z: Tensor, x: Tensor, fused: bool = False, past: list[Tensor] | None = None) -> Tensor:
        return (self(z, fused, past) + x).sub_(z, alpha=self.decay)

    def split(self, qkv: Tensor) -> Tensor:
        """[rows, length, 3 * dim] -> [rows, heads, 3, length, head_dim], which matmul takes uncopied."""
        return qkv.unflatten(2, (self.heads, 3, -1)).permute(0, 2, 3, 1, 4).contiguous()

    def join(self, mixed: Tensor, hidden: Tensor) -> Tensor:
        """Project and add the heads [rows, heads, length, head_dim] and hidden [rows, length, 4 * dim]."""
        return project(mixed.transpose(1, 2).flatten(2), self.out).add_(project(hidden, self.down))


def project(x: Tensor, matrix: Tensor) -> Tensor:
    """x @ matrix. The faster library has no derivative, and its set-up outweighs a small product."""
    if x.requires_grad or matrix.requires_grad or x.numel() * matrix.shape[1] < 2**20:
        return x @ matrix
    return product(x.flatten(0, -2), matrix).view(*x.shape[:-1], -1)


def inverse_rms(x: Tensor) -> Tensor:
    return (x * x).sum(-1, keepdim=True).div_(x.shape[-1]).add_(NORM_EPS).rsqrt_()


def attention_weights(q: Tensor, k: Tensor) -> Tensor:
    """Causal softmax [rows, heads, queries, keys]. The queries are the last positions of the keys."""
    queries, keys = q.shape[2], k.shape[2]
    mask = q.new_full((queries, keys), -math.inf).triu_(keys - queries + 1)
    scores = torch.baddbmm(mask, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=q.shape[-1] ** -0.5)
    return scores.softmax(-1).unflatten(0, q.shape[:2])


def gelu_gate(h: Tensor) -> Tensor:
    """GELU(h) / h. In place, so not for autograd."""
    return torch.addcmul(h.new_full((), GELU_LINEAR), h, h, value=GELU_CUBIC).mul_(h).sigmoid_()


def _gelu(h: Tensor) -> Tensor:
    if h.requires_grad or h.device.type != "cpu":
        return F.gelu(h, approximate="tanh")
    return gelu_gate(h).mul_(h)  # the CPU's sigmoid is much faster than its tanh


class EquilibriumTransformer(LanguageModel):
    kind = "equilibrium"
    config: EquilibriumConfig

    def __init__(self, config: EquilibriumConfig) -> None:
        super().__init__()
        self.config = config
        dim = config.dim

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape))

        self.tokens = parameter(config.vocab_size, dim)
        self.positions = parameter(config.seq, dim)
        self.attention_gain, self.attention_bias = parameter(dim), parameter(dim)
        self.qkv = parameter(3 * dim, dim)  # each head's query, key and value rows lie together
        self.out = parameter(dim, dim)
        self.mlp_gain, self.mlp_bias = parameter(dim), parameter(dim)
        self.up = parameter(4 * dim, dim)
        self.down = parameter(dim, 4 * dim)
        self.head = parameter(config.vocab_size, dim)

    def initial(self, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith("gain")), dtype=torch.float32, device="cpu")
        noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        if name in ("tokens", "positions"):
            return noise  # the norms would magnify a small state, and with it G's Jacobian
        # Small output projections start the block as a strong contraction.
        return noise * (0.1 if name in ("out", "down") else 1.0) * shape[1] ** -0.5

    def is_embedding(self, name: str) -> bool:
        return name in ("tokens", "positions", "head")

    def embed(self, ids: Tensor, start: int = 0) -> Tensor:
        return F.embedding(ids, self.tokens) + self.positions[start : start + ids.shape[1]]

    def block(self) -> Block:
        """G at the present weights. Gradients flow back through it unless it is made under `no_grad`."""
        return Block(
            qkv=(self.qkv * self.attention_gain).T.contiguous(),
            qkv_bias=self.qkv @ self.attention_bias,
            out=self.out.T.contiguous(),
            up=(self.up * self.mlp_gain).T.contiguous(),
            up_bias=self.up @ self.mlp_bias,
            down=self.down.T.contiguous(),
            heads=self.config.heads,
            qk_norm=self.config.qk_norm,
            decay=1 + self.config.leak,
        )

    def relax(self, x: Tensor, fused: bool = False, cache: dict[Any, Any] | None = None) -> Tensor:
        """The state after `t1` Euler steps from x. Unlike a faster solver's, these steps are causal."""
        block, z = self.block(), x
        for step in range(self.config.t1):
            past = None if cache is None else cache.setdefault(step, [])
            z = z.add(block.force(z, x, fused, past), alpha=self.config.eps)
        return z

    def forward(self, ids: Tensor) -> Tensor:
        return F.linear(self.relax(self.embed(ids), fused=not torch.is_grad_enabled()), self.head)

    def extend(self, ids: Tensor, cache: dict[Any, Any]) -> Tensor:
        # Step t of a new position needs only step t of the earlier ones: each step is a layer to the cache.
        start = cache.get("length", 0)
        cache["length"] = start + ids.shape[1]
        return F.linear(self.relax(self.embed(ids, start), cache=cache)[:, -1], self.head)
