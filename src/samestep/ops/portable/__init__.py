"""`--ops portable`: arithmetic whose bits depend on no processor, thread count, torch version or compiler."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from samestep.errors import UsageError
from samestep.mesh import hardware
from samestep.mesh.partition import BLOCK
from samestep.mesh.slices import Slices
from samestep.ops import nf4
from samestep.ops.attention import Cache, Heads, Rotary, Scaling
from samestep.ops.portable import attention, fusion, layers, loss, noise
from samestep.ops.portable.arithmetic import SMALLEST_NORMAL, total
from samestep.ops.reference import FlatSegment, Ops, inverse
from samestep.seeds import seed_of

VERSION = 1  # of docs/reference/portable.md. Any change of a bit needs a new one.


class PortableOps(Ops):
    """Takes float32 only. With `compiled`, each operation is fused on its own, which changes no bit."""

    gains_from_compiling = False

    def __init__(self, compiled: bool = False) -> None:
        super().__init__()
        if not torch.full((64,), SMALLEST_NORMAL).mul(0.5).mul(2).all():
            raise UsageError(
                "--ops portable needs subnormal numbers, and this process flushes them to zero. Look for "
                "torch.set_flush_denormal, or for a library that was built with -ffast-math"
            )
        self.compiled = compiled
        self.fuse: fusion.Fuse = fusion.fused if compiled else fusion.unfused

    def embedding(self, table: Tensor, ids: Tensor) -> Tensor:
        return layers.Embedding.apply(table, ids)

    def linear(self, x: Tensor, *weights: Tensor) -> Tensor:
        return layers.Linear.apply(self.fuse, x, torch.cat(weights) if len(weights) > 1 else weights[0])

    def nf4_input_gradient(self, grad: Tensor, matrices: Sequence[nf4.Packed]) -> Tensor:
        return self.linear(grad, nf4.stacked(matrices, grad).T)

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return layers.RMSNorm.apply(self.fuse, x, gain, eps)

    def rotary(
        self, start: int, stop: int, width: int, theta: float, like: Tensor, scaling: Scaling = ()
    ) -> Rotary:
        return attention.rotary(start, stop, width, theta, like.device, scaling)

    def attention(
        self, qkv: Tensor, gains: tuple[Tensor, ...], rotate: Rotary, heads: Heads, cache: Cache | None = None
    ) -> Tensor:
        if cache is not None:
            return attention.cached(qkv, gains, rotate, heads, cache)
        return attention.Attention.apply(self.fuse, rotate, heads, qkv, *gains)

    def swiglu(self, both: Tensor) -> Tensor:
        return layers.SwiGLU.apply(self.fuse, both)

    def normal(self, shape: tuple[int, ...], deviation: float, generator: torch.Generator) -> Tensor:
        return noise.bell(shape, deviation, generator.initial_seed())

    def dropout_mask(self, shape: tuple[int, ...], rate: float, device: torch.device) -> Tensor:
        """Takes only the seed of torch's generator, and leaves the next mask's seed in its place."""
        generator = hardware.generator(device)
        seed = generator.initial_seed()
        generator.manual_seed(seed_of(seed))
        numbers = torch.tensor([seed, math.floor(rate * 2**32)], device=device)
        return self.fuse(noise.kept)(numbers, shape)

    def dropout(self, x: Tensor, kept: Tensor, rate: float) -> Tensor:
        return x * kept * (1 / (1 - rate))

    def log_probs(self, logits: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        return loss.LogProbs.apply(logits, targets, inverse(temperature))

    def cross_entropy(
        self, x: Tensor, heads: Sequence[Tensor], targets: Tensor, vocab_size: int, slices: Slices
    ) -> Tensor:
        learning = torch.is_grad_enabled()
        return loss.CrossEntropy.apply(self.fuse, slices, vocab_size, learning, targets, x, *heads)

    def block_squares(self, flat: Tensor, dtype: torch.dtype) -> Tensor:
        blocks = flat.view(-1, BLOCK)
        return torch.cat(
            [self.fuse(_squares)(some) for some in blocks.split(self.blocks_at_once(flat))]
        ).double()

    def segment_sums(self, values: Tensor, edges: Tensor) -> Tensor:
        terms = values.tolist()
        return values.new_tensor([math.fsum(terms[start:stop]) for start, stop in pairwise(edges.tolist())])

    def update(
        self, rule: Callable[..., None], segments: Sequence[FlatSegment], coefficients: Tensor
    ) -> None:
        super().update(self.fuse(rule), segments, coefficients)

    def blocks_at_once(self, like: Tensor) -> int:
        return 1 << 20 if self.compiled else super().blocks_at_once(like)  # fused code keeps no temporaries


def _squares(blocks: Tensor) -> Tensor:
    return total(blocks * blocks, 1)[:, 0]
