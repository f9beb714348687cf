"""`--ops tuned` on a CPU, where autograd's bookkeeping and copies cost as much as the arithmetic."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samestep.mesh.partition import BLOCK
from samestep.mesh.slices import Slices
from samestep.ops.attention import Cache, Heads, Rotary
from samestep.ops.cpu.attention import Attention
from samestep.ops.cpu.kernels import Linear, RMSNorm, SwiGLU
from samestep.ops.cpu.vocabulary import CrossEntropy, Embedding
from samestep.ops.reference import BLOCKS_AT_ONCE, Ops


def _by_hand(x: Tensor) -> bool:
    """The compiler fuses the plain formulas itself, and the hand-written ones keep their norms in fp32."""
    return x.dtype != torch.float64 and not torch.compiler.is_compiling()


class CpuOps(Ops):
    """Each operation is one autograd node with a hand-written backward pass. A large embedding's gradient is sparse."""

    fused_adamw = True

    def embedding(self, table: Tensor, ids: Tensor) -> Tensor:
        return Embedding.apply(table, ids)

    def linear(self, x: Tensor, *weights: Tensor) -> Tensor:
        return Linear.apply(x, *weights) if _by_hand(x) else super().linear(x, *weights)

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return RMSNorm.apply(x, gain, eps) if _by_hand(x) else super().rms_norm(x, gain, eps)

    def attention(
        self, qkv: Tensor, gains: tuple[Tensor, ...], rotate: Rotary, heads: Heads, cache: Cache | None = None
    ) -> Tensor:
        if not self.flash and cache is None and _by_hand(qkv):
            return Attention.apply(qkv, rotate, heads, *gains)
        return super().attention(qkv, gains, rotate, heads, cache)

    def swiglu(self, both: Tensor) -> Tensor:
        return SwiGLU.apply(both) if _by_hand(both) else super().swiglu(both)

    def cross_entropy(
        self, x: Tensor, heads: Sequence[Tensor], targets: Tensor, vocab_size: int, slices: Slices
    ) -> Tensor:
        return CrossEntropy.apply(x, targets, vocab_size, slices, torch.is_grad_enabled(), *heads)

    def block_squares(self, flat: Tensor, dtype: torch.dtype) -> Tensor:
        blocks = flat.view(-1, BLOCK)
        if dtype == flat.dtype:
            return torch.linalg.vector_norm(blocks, dim=1).double().square_()
        return torch.cat(
            [some.to(dtype).square_().sum(1) for some in blocks.split(BLOCKS_AT_ONCE["cpu"])]
        ).double()
