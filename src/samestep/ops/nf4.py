"""NF4, the 4-bit format of bitsandbytes: each weight is one of 16 levels, times the scale of its block of 64.

We keep a matrix as one run of bytes: the codes of all its blocks, two in a byte, and then their scales in fp32.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.errors import UsageError

BLOCK = 64
CODE_BYTES, BLOCK_BYTES = BLOCK // 2, BLOCK // 2 + 4
AT_ONCE = 1 << 20  # weights that are quantized together, since bitsandbytes makes several copies of them


class Packed(NamedTuple):
    """An [outputs, inputs] matrix. Its blocks run on from row to row."""

    data: Tensor
    outputs: int
    inputs: int


@functools.cache
def bitsandbytes() -> Any:
    """Import `bitsandbytes.functional`."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it asks for kernels that we do not use
    try:
        from bitsandbytes import functional
    except ImportError:
        raise UsageError(
            "4-bit weights need bitsandbytes, which the extra `quantize` has. Install it: pip install bitsandbytes"
        ) from None
    return functional


def packed_bytes(outputs: int, inputs: int) -> int:
    return -(-outputs * inputs // BLOCK) * BLOCK_BYTES


def join(codes: Tensor, scales: Tensor) -> Tensor:
    """Lay flat codes and their blocks' scales in one run of bytes. The last block is padded."""
    return torch.cat([F.pad(codes, (0, len(scales) * CODE_BYTES - len(codes))), scales.view(torch.uint8)])


def split(data: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `join`, as views."""
    edge = len(data) // BLOCK_BYTES * CODE_BYTES
    return data[:edge], data[edge:].view(torch.float32)


def quantize(matrix: Tensor) -> Packed:
    """As `transformers` does when it loads a model in NF4, without double quantization."""
    pieces = [
        bitsandbytes().quantize_4bit(piece, blocksize=BLOCK, quant_type="nf4")
        for piece in matrix.reshape(-1).split(AT_ONCE)
    ]
    codes = torch.cat([codes.view(-1) for codes, _ in pieces])
    return Packed(join(codes, torch.cat([state.absmax for _, state in pieces])), *matrix.shape)


def dequantize(matrix: Packed) -> Tensor:
    """In fp32. Each weight is one product of two numbers, and so the same on any platform."""
    codes, scales = split(matrix.data)
    state = bitsandbytes().QuantState(
        scales, (len(scales), BLOCK), blocksize=BLOCK, quant_type="nf4", dtype=torch.float32
    )
    blocks = bitsandbytes().dequantize_4bit(codes[:, None], state)
    return blocks.view(-1)[: matrix.outputs * matrix.inputs].view(matrix.outputs, matrix.inputs)


def stacked(matrices: Sequence[Packed], like: Tensor) -> Tensor:
    """Dequantize matrices one above the other, and round them to the type of `like`."""
    data, outputs, inputs = map(list, zip(*matrices, strict=True))
    return torch.ops.samestep.dequantize(data, outputs, inputs[0], like.detach())


# An operator that takes `like`, so that the compiler sees two different calls in the forward and the backward
# pass. It would merge equal ones, and keep every layer's result in between.
torch.library.define(
    "samestep::dequantize", "(Tensor[] data, int[] outputs, int inputs, Tensor like) -> Tensor"
)


@torch.library.impl("samestep::dequantize", "default")
def _stacked(data: list[Tensor], outputs: list[int], inputs: int, like: Tensor) -> Tensor:
    parts = [dequantize(Packed(*each, inputs)).to(like.dtype) for each in zip(data, outputs, strict=True)]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


@torch.library.impl("samestep::dequantize", "meta")
def _stacked_shape(data: list[Tensor], outputs: list[int], inputs: int, like: Tensor) -> Tensor:
    return like.new_empty(sum(outputs), inputs)


class Linear(torch.autograd.Function):
    """Keeps only the packed matrices for the backward pass, which dequantizes them again."""

    @staticmethod
    def forward(ctx: Any, ops: Any, x: Tensor, outputs: tuple[int, ...], *data: Tensor) -> Tensor:
        ctx.save_for_backward(*data)
        ctx.ops, ctx.outputs, ctx.inputs = ops, outputs, x.shape[1]
        return ops.nf4_product(x, [Packed(*each, x.shape[1]) for each in zip(data, outputs, strict=True)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrices = [Packed(*each, ctx.inputs) for each in zip(ctx.saved_tensors, ctx.outputs, strict=True)]
        return None, ctx.ops.nf4_input_gradient(grad, matrices), None, *[None] * len(matrices)
