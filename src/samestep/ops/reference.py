"""The definition of every operation, in plain PyTorch with autograd's own backward passes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.mesh.partition import BLOCK
from samestep.mesh.slices import Slices
from samestep.mesh.tree import Terms
from samestep.ops import nf4
from samestep.ops.attention import Cache, Heads, Rotary, Scaling, attention, rotary

# Blocks that go through a chain of elementwise operations together. On a CPU five such arrays stay in cache.
BLOCKS_AT_ONCE = {"cpu": 64, "cuda": 1 << 15}


@dataclass(frozen=True)
class FlatSegment:
    """Neighbouring blocks of the flat weights, for an optimizer's elementwise rule."""

    arrays: list[Tensor]  # each [blocks, BLOCK], the master weights first
    rounded: Tensor | None  # [blocks, BLOCK], where to leave the weights in the working type
    tensors: list[tuple[int, int]]  # each tensor that it covers, and its count of blocks here
    tensor_of_block: Tensor  # the same as [blocks]


class BlockWeights(NamedTuple):
    """A transformer block with no biases and no adapters. Matrices are [out, in]."""

    attention_gain: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    output: Tensor
    mlp_gain: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor
    qk_gains: tuple[Tensor, ...]  # two or none

    def tensors(self) -> tuple[Tensor, ...]:
        return *self[:-1], *self.qk_gains

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "BlockWeights":
        return cls._make([*tensors[:9], tuple(tensors[9:])])


class Ops:
    """`--ops reference`. Other implementations subclass it, and are tested against it.

    With `flash`, attention uses torch's fused kernel and never stores its scores.
    """

    fused_adamw = False
    """Whether AdamW should call torch's own kernel instead of `update`."""
    waits_for_device = True
    """False if no method reads a value back to the host, so that a step can be a CUDA graph."""
    gains_from_compiling = True
    """False if the operations are fused already, or compile themselves: `--compile` then leaves blocks alone."""
    fuses_blocks = False
    """Whether `block` is faster than its parts."""

    def __init__(self, flash: bool = False) -> None:
        self.flash = flash

    def invariant(self) -> "Ops":
        """The variant of these ops in which a token's logits and log-prob ignore its neighbours.

        They then depend on the weights and the row's tokens so far, and not on other rows, padding, the cache,
        `no_grad` or the thread count. Generation, and any objective that generates, builds its model with it.
        `reference` has no such variant, and returns itself.
        """
        return self

    def is_invariant(self, head_width: int) -> bool:
        """Whether these ops keep that promise, for a model with heads of this width."""
        return False

    # The network. Activations are [tokens, columns].

    def embedding(self, table: Tensor, ids: Tensor) -> Tensor:
        # Widened, so that the gradient is added in fp32: bf16 would drop most rows of a frequent token.
        return _widened(table).index_select(0, ids).to(table.dtype)

    def linear(self, x: Tensor, *weights: Tensor) -> Tensor:
        """Through several [out, in] matrices in one product, their outputs side by side."""
        return F.linear(x, torch.cat(weights) if len(weights) > 1 else weights[0])

    def nf4_linear(self, x: Tensor, *matrices: nf4.Packed) -> Tensor:
        """`linear` through frozen matrices in NF4, with the bits that their dequantized values would give."""
        if not (torch.is_grad_enabled() and x.requires_grad):
            return self.nf4_product(x, matrices)
        outputs = tuple(matrix.outputs for matrix in matrices)
        return nf4.Linear.apply(self, x, outputs, *(matrix.data for matrix in matrices))

    def nf4_product(self, x: Tensor, matrices: Sequence[nf4.Packed]) -> Tensor:
        """The forward pass of `nf4_linear`."""
        return self.linear(x, nf4.stacked(matrices, x))

    def nf4_input_gradient(self, grad: Tensor, matrices: Sequence[nf4.Packed]) -> Tensor:
        """The backward pass of `nf4_linear`."""
        return grad @ nf4.stacked(matrices, grad)

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, gain.shape, gain, eps)

    def rotary(
        self, start: int, stop: int, width: int, theta: float, like: Tensor, scaling: Scaling = ()
    ) -> Rotary:
        """The tables for positions start..stop-1, to rotate activations such as `like`."""
        return rotary(start, stop, width, theta, like.dtype, like.device, scaling)

    def attention(
        self, qkv: Tensor, gains: tuple[Tensor, ...], rotate: Rotary, heads: Heads, cache: Cache | None = None
    ) -> Tensor:
        """From projected queries, keys and values, side by side, to the heads' mixed values.

        `gains` are the QK-norm's two, or none. With a `cache`, the tokens continue its rows and are stored in it,
        the tables of `rotate` run from position 0 to its capacity, and there is no backward pass.
        """
        return attention(qkv, gains, rotate, heads, cache, self.flash)

    def swiglu(self, both: Tensor) -> Tensor:
        """From the gate's and the up projection's outputs, side by side."""
        gate, up = both.chunk(2, 1)
        return F.silu(gate) * up

    def block(
        self, x: Tensor, weights: BlockWeights, rotate: Rotary, heads: Heads, cache: Cache | None = None
    ) -> Tensor:
        """A whole transformer block, with the bits of its parts. All its norms take `heads.eps`."""
        qkv = self.linear(
            self.rms_norm(x, weights.attention_gain, heads.eps), weights.q, weights.k, weights.v
        )
        x = x + self.linear(self.attention(qkv, weights.qk_gains, rotate, heads, cache), weights.output)
        both = self.linear(self.rms_norm(x, weights.mlp_gain, heads.eps), weights.gate, weights.up)
        return x + self.linear(self.swiglu(both), weights.down)

    def normal(self, shape: tuple[int, ...], deviation: float, generator: torch.Generator) -> Tensor:
        """Initial weights, on the CPU. `generator` has been seeded for this tensor alone."""
        return torch.empty(shape).normal_(0, deviation, generator=generator)

    def dropout_mask(self, shape: tuple[int, ...], rate: float, device: torch.device) -> Tensor:
        """True where an activation is kept. Draws from torch's generator."""
        return torch.rand(shape, device=device) >= rate

    def dropout(self, x: Tensor, kept: Tensor, rate: float) -> Tensor:
        return x * kept / (1 - rate)

    def log_probs(self, logits: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """Each row's log-probability of its target under softmax(logits / temperature), in fp32 or more.

        [tokens, vocab] and [tokens] give [tokens], with 0 where the target is negative. The sampler and a trainer
        both come here, the trainer through `ops/head.py`, which never holds all logits.
        """
        wide = _widened(logits)
        # The maximum comes off first, so that a tiny temperature cannot overflow.
        scaled = (wide - wide.detach().amax(1, keepdim=True)) * inverse(temperature)
        chosen = scaled.log_softmax(1).gather(1, targets.clamp(min=0)[:, None])[:, 0]
        return torch.where(targets >= 0, chosen, 0)

    def cross_entropy(
        self, x: Tensor, heads: Sequence[Tensor], targets: Tensor, vocab_size: int, slices: Slices
    ) -> Tensor:
        """The loss summed over the targets that are not negative.

        `heads` are this rank's slices of the output head, each [ids, dim].
        """
        inputs = slices.copy_to_slices(x)
        logits = [_widened(self.linear(copy, head)) for (copy,), head in zip(inputs, heads, strict=True)]
        top = slices.stack([each.detach().amax(1) for each in logits]).amax(0)
        sums, scores = [], []
        for start, each in zip(slices.starts(vocab_size), logits, strict=True):
            shifted, ids = each - top[:, None], torch.arange(start, start + each.shape[1], device=x.device)
            sums.append(shifted.exp().sum(1))
            scores.append(torch.where(ids == targets[:, None], shifted, 0).sum(1))
        losses = slices.reduce_from_slices(sums).log() - slices.reduce_from_slices(scores)
        return (losses * (targets >= 0)).sum()

    def compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """`torch.compile`, so that the bits follow from the function and its shapes alone."""
        import torch._dynamo

        # Past the limit torch would run some shapes uncompiled, and which ones would depend on the layout.
        torch._dynamo.config.recompile_limit = 64
        # With dynamic shapes the kernel would depend on which sizes a rank met first.
        # "deterministic" stops the compiler from choosing among reductions by timing them.
        return torch.compile(
            function, dynamic=False, fullgraph=True, options={"deterministic": True, **options}
        )

    # Sums and the update, on flat buffers of whole blocks.

    def add_up(self, out: Tensor, terms: Terms) -> None:
        """Add nested pairs of flat tensors in the type of `out`, which may be the leftmost of them."""

        def into(total: Tensor, terms: Terms, rows: slice) -> Tensor:
            if isinstance(terms, Tensor):
                return total if terms[rows].data_ptr() == total.data_ptr() else total.copy_(terms[rows])
            left, right = terms
            addend = right[rows] if isinstance(right, Tensor) else into(torch.empty_like(total), right, rows)
            return into(total, left, rows).add_(addend)

        for rows in _chunks(0, len(out), 2 * BLOCK * self.blocks_at_once(out)):
            into(out[rows], terms, rows)

    def block_squares(self, flat: Tensor, dtype: torch.dtype) -> Tensor:
        """The sum of squares of each block, added in `dtype`, as float64. No block affects another's bits."""
        sums = []
        for blocks in flat.view(-1, BLOCK).split(self.blocks_at_once(flat)):
            squares = blocks.to(dtype, copy=True).square_()
            # By halving: a GPU's own reduction arranges its threads by the number of rows.
            while squares.shape[1] > 1:
                squares = torch.add(*squares.chunk(2, 1))
            sums.append(squares[:, 0])
        return torch.cat(sums).double()

    def segment_sums(self, values: Tensor, edges: Tensor) -> Tensor:
        """The sums of `values[edges[i]:edges[i + 1]]`, none of which is empty."""
        sums = np.add.reduceat(values.cpu().numpy(), edges[:-1].cpu().numpy())
        return torch.from_numpy(sums).to(values.device)

    def root_of_sum(self, values: Tensor) -> Tensor:
        return values.new_full((), math.sqrt(math.fsum(values.tolist())))

    def update(
        self, rule: Callable[..., None], segments: Sequence[FlatSegment], coefficients: Tensor
    ) -> None:
        """Call the in-place `rule(*arrays, *coefficients)` on each segment.

        `coefficients` has a row for each tensor. A row that starts with 0 leaves its tensor alone, and the rest
        of a row reaches the rule as fp32 columns of [blocks, 1].
        """
        moves, table = coefficients[:, 0].tolist(), coefficients[:, 1:].float()
        for segment in segments:
            columns, stop = table[segment.tensor_of_block].split(1, 1), 0
            for moving, tensors in groupby(segment.tensors, lambda each: moves[each[0]]):
                start, stop = stop, stop + sum(blocks for _, blocks in tensors)
                if not moving:
                    continue
                for rows in _chunks(start, stop, self.blocks_at_once(table)):
                    rule(*(array[rows] for array in (*segment.arrays, *columns)))
                    if segment.rounded is not None:
                        segment.rounded[rows] = segment.arrays[0][rows]

    def blocks_at_once(self, like: Tensor) -> int:
        return BLOCKS_AT_ONCE["cpu" if like.is_cpu else "cuda"]


def inverse(temperature: float) -> float:
    """What multiplies the logits, within fp32's range. Temperature 0 reports the log-probs of the plain logits."""
    return min(1 / temperature, 1e30) if temperature else 1.0


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _chunks(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]
