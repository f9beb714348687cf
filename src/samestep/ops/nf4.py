"""NF4, the 4-bit format of bitsandbytes: each weight is one of 16 levels, times the scale of its block of 64.

We keep a matrix as one run of bytes: the codes of all its blocks, two in a byte, and then their scales in fp32.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.errors import UsageError

BLOCK = 64
CODE_BYTES, BLOCK_BYTES = BLOCK // 2, BLOCK // 2 + 4
BLOCKS_AT_ONCE = 1024  # that are quantized together, and stay in cache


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


def levels() -> Tensor:
    """The 16 of them, which rise from -1 to 1."""
    return bitsandbytes().get_4bit_type("nf4", device="cpu")


def quantize(matrix: Tensor) -> Packed:
    """Round each weight to its nearest level, as `transformers` does when it loads a model in NF4.

    Every start of a run does this again. So it is ours, where no new version of bitsandbytes can move a bit.
    """
    flat, known = matrix.reshape(-1), levels().numpy()
    blocks = (F.pad(flat, (0, -len(flat) % BLOCK)) if len(flat) % BLOCK else flat).view(-1, BLOCK)
    midpoints, codes, scales = (known[:-1] + known[1:]) / 2, [], []
    for some in map(Tensor.numpy, blocks.split(BLOCKS_AT_ONCE)):  # NumPy's comparisons are the faster
        scales.append(np.abs(some).max(1))
        scaled = (some * (1 / np.maximum(scales[-1], np.float32(1e-38)))[:, None]).reshape(-1)
        below = functools.reduce(np.add, ((scaled > midpoint).view(np.uint8) for midpoint in midpoints))
        codes.append(below[::2] * np.uint8(16) + below[1::2])
    data = join(*(torch.from_numpy(np.concatenate(each)) for each in (codes, scales)))
    return Packed(data, *matrix.shape)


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
