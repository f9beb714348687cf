"""`--ops tuned` on a CPU: the C++ kernels of csrc/, in which a token ignores its neighbours."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samestep.mesh.partition import BLOCK
from samestep.mesh.slices import Slices
from samestep.ops.attention import Cache, Heads, Rotary, Scaling, rotary
from samestep.ops.cpu import attention, block, layers, products
from samestep.ops.cpu.vocabulary import CrossEntropy, Embedding, LogProbs
from samestep.ops.nf4 import Packed
from samestep.ops.reference import BLOCKS_AT_ONCE, BlockWeights, Ops, inverse


def _has_kernel(x: Tensor) -> bool:
    """Other types and devices, and a model that its user compiles, take the reference's formulas."""
    return (
        (x.dtype is torch.float32 or x.dtype is torch.bfloat16)
        and x.is_cpu
        and not torch.compiler.is_compiling()
    )


class CpuOps(Ops):
    """Each operation is one kernel and one autograd node. A large embedding's gradient is sparse.

    Where the processor has bf16 instructions, bf16 products are the vendor's unless `own_products` is set.
    """

    fused_adamw = True
    gains_from_compiling = False
    fuses_blocks = True

    def __init__(self, flash: bool = False, own_products: bool = False) -> None:
        super().__init__(flash)
        self.own_products = own_products

    def invariant(self) -> Ops:
        return self if self.own_products else CpuOps(self.flash, own_products=True)

    def is_invariant(self, head_width: int) -> bool:
        return self.own_products

    def embedding(self, table: Tensor, ids: Tensor) -> Tensor:
        return Embedding.apply(table, ids) if torch.is_grad_enabled() else table.index_select(0, ids)

    def linear(self, x: Tensor, *weights: Tensor) -> Tensor:
        if not _has_kernel(x):
            return super().linear(x, *weights)
        if torch.is_grad_enabled():
            return products.Linear.apply(x, self.own_products, *weights)
        return products.linear(x, weights, self.own_products)

    def nf4_product(self, x: Tensor, matrices: Sequence[Packed]) -> Tensor:
        if not _has_kernel(x):
            return super().nf4_product(x, matrices)
        if x.dtype is torch.float32:
            return products.nf4_linear(x, matrices)
        return self.linear(x, products.nf4_stacked(matrices).to(x.dtype))

    def nf4_input_gradient(self, grad: Tensor, matrices: Sequence[Packed]) -> Tensor:
        if not _has_kernel(grad):
            return super().nf4_input_gradient(grad, matrices)
        return products.vendor_product(grad, products.nf4_stacked(matrices).to(grad.dtype))

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        if not _has_kernel(x):
            return super().rms_norm(x, gain, eps)
        return (layers.RMSNorm.apply if torch.is_grad_enabled() else layers.rms_norm)(x, gain, eps)

    def rotary(
        self, start: int, stop: int, width: int, theta: float, like: Tensor, scaling: Scaling = ()
    ) -> Rotary:
        dtype = torch.float32 if _has_kernel(like) else like.dtype
        return rotary(start, stop, width, theta, dtype, like.device, scaling)

    def attention(
        self, qkv: Tensor, gains: tuple[Tensor, ...], rotate: Rotary, heads: Heads, cache: Cache | None = None
    ) -> Tensor:
        if not _has_kernel(qkv):
            return super().attention(qkv, gains, rotate, heads, cache)
        if torch.is_grad_enabled() and cache is None:
            return attention.Attention.apply(qkv, rotate, heads, *gains)
        return attention.attend(qkv, gains, rotate, heads, cache)

    def swiglu(self, both: Tensor) -> Tensor:
        if not _has_kernel(both):
            return super().swiglu(both)
        return (layers.SwiGLU.apply if torch.is_grad_enabled() else layers.swiglu)(both)

    def block(
        self, x: Tensor, weights: BlockWeights, rotate: Rotary, heads: Heads, cache: Cache | None = None
    ) -> Tensor:
        if _has_kernel(x) and torch.is_grad_enabled() and cache is None:
            return block.Block.apply(x, rotate, heads, self.own_products, *weights.tensors())
        if _has_kernel(x) and x.dtype is torch.float32:
            return block.in_one_call(x, weights, rotate, heads, cache)
        return super().block(x, weights, rotate, heads, cache)

    def log_probs(self, logits: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        if not _has_kernel(logits):
            return super().log_probs(logits, targets, temperature)
        return LogProbs.apply(logits, targets, inverse(temperature))

    def cross_entropy(
        self, x: Tensor, heads: Sequence[Tensor], targets: Tensor, vocab_size: int, slices: Slices
    ) -> Tensor:
        if not _has_kernel(x):
            return super().cross_entropy(x, heads, targets, vocab_size, slices)
        learning = torch.is_grad_enabled()
        return CrossEntropy.apply(x, targets, vocab_size, slices, self.own_products, learning, *heads)

    def block_squares(self, flat: Tensor, dtype: torch.dtype) -> Tensor:
        blocks = flat.view(-1, BLOCK)
        if dtype == flat.dtype:
            return torch.linalg.vector_norm(blocks, dim=1).double().square_()
        return torch.cat(
            [some.to(dtype).square_().sum(1) for some in blocks.split(BLOCKS_AT_ONCE["cpu"])]
        ).double()
