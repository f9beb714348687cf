"""Forward kernels in which a token ignores its neighbours: the product, RMSNorm, the gate and log-probs.

No tile depends on the number of tokens, and that number is never compiled in, so every token runs the same
instructions. The backward passes are not bound by the rule, and are plain PyTorch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from samestep.ops.cuda.gpu import current_gpu

# Tokens, outputs and terms of a tile, then warps and pipeline stages.
PRODUCT_TILE, SMALL_PRODUCT_TILE = (128, 128, 64, 8, 3), (64, 64, 32, 4, 2)
GROUP = 8  # tiles of tokens that run side by side, and so share their weights in the cache
ROW_TILE = 4096  # columns that a kernel takes at once along one token's row


def _aligned(x: Tensor) -> Tensor:
    """Triton compiles a second kernel for other addresses, whose sums along a row may have another order."""
    fits = x.is_contiguous() and x.storage_offset() * x.element_size() % 16 == 0
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _row_tile(columns: int) -> int:
    return min(ROW_TILE, triton.next_power_of_2(columns))


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TERMS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Each output is one chain over the inputs."""
    band: tl.constexpr = GROUP * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    first, within = tl.program_id(0) // band * GROUP, tl.program_id(0) % band
    height = tl.minimum(tl.cdiv(tokens, ROWS) - first, GROUP)
    rows = ((first + within % height) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (within // height * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    total, terms = tl.zeros((ROWS, COLUMNS), tl.float32), tl.arange(0, TERMS)
    left, right = x + rows * INPUTS + terms[None, :], matrix + columns * INPUTS + terms[:, None]
    for start in range(0, INPUTS, TERMS):
        a = tl.load(left + start, (rows < tokens) & (start + terms < INPUTS)[None, :], 0.0)
        b = tl.load(right + start, (columns < OUTPUTS) & (start + terms < INPUTS)[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(out + rows * OUTPUTS + columns, total, (rows < tokens) & (columns < OUTPUTS))


def product(x: Tensor, matrix: Tensor) -> Tensor:
    """[tokens, in] by [out, in] gives [tokens, out]."""
    gpu, out = current_gpu(), x.new_empty(len(x), len(matrix))
    large = x.element_size() == 2 and gpu.matrix_units
    *tile, warps, stages = PRODUCT_TILE if large else SMALL_PRODUCT_TILE
    grid = (triton.cdiv(len(x), tile[0]) * triton.cdiv(len(matrix), tile[1]),)
    tensors = _aligned(x), _aligned(matrix), out
    _product[grid](
        *tensors, len(x), *matrix.shape, *tile, GROUP, num_warps=warps, num_stages=gpu.stages(stages)
    )
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor, gain: tl.tensor, out: tl.tensor, eps: tl.tensor, DIM: tl.constexpr, TILE: tl.constexpr
) -> None:
    row, squares = tl.program_id(0).to(tl.int64) * DIM, tl.zeros([TILE], tl.float32)
    for start in range(0, DIM, TILE):
        columns = start + tl.arange(0, TILE)
        values = tl.load(x + row + columns, columns < DIM, 0.0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / DIM + eps)
    for start in range(0, DIM, TILE):
        columns = start + tl.arange(0, TILE)
        values = tl.load(x + row + columns, columns < DIM).to(tl.float32) * scale
        tl.store(out + row + columns, values * tl.load(gain + columns, columns < DIM), columns < DIM)


@torch.library.custom_op("samestep::rowwise_rms_norm", mutates_args=())
def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    _rms_norm[(len(x),)](_aligned(x), _aligned(gain), out, eps, len(gain), _row_tile(len(gain)))
    return out


def _rms_norm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    x, gain = ctx.saved_tensors
    scale = (x.float().square().mean(1, keepdim=True) + ctx.eps).rsqrt()
    unit, grad_unit = x * scale, grad.float() * gain
    grad_x = (grad_unit - unit * (grad_unit * unit).mean(1, keepdim=True)) * scale
    return grad_x.to(x.dtype), (grad * unit).sum(0).to(gain.dtype), None


def _save_for_rms_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.eps = inputs[2]


rms_norm.register_fake(lambda x, gain, eps: x.new_empty(x.shape))
rms_norm.register_autograd(_rms_norm_backward, setup_context=_save_for_rms_norm)


@triton.jit
def _swiglu(both: tl.tensor, out: tl.tensor, COLUMNS: tl.constexpr, TILE: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64) * COLUMNS, tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(both + 2 * row + columns, columns < COLUMNS, 0.0).to(tl.float32)
    up = tl.load(both + 2 * row + COLUMNS + columns, columns < COLUMNS, 0.0).to(tl.float32)
    tl.store(out + row + columns, gate * tl.sigmoid(gate) * up, columns < COLUMNS)


@torch.library.custom_op("samestep::rowwise_swiglu", mutates_args=())
def swiglu(both: Tensor) -> Tensor:
    columns = both.shape[1] // 2
    out, tile = both.new_empty(len(both), columns), min(1024, _row_tile(columns))
    _swiglu[len(both), triton.cdiv(columns, tile)](_aligned(both), out, columns, tile)
    return out


def _swiglu_backward(ctx: Any, grad: Tensor) -> Tensor:
    gate, up = ctx.saved_tensors[0].float().chunk(2, 1)
    opened = gate.sigmoid()
    grad_gate = grad * up * opened * (1 + gate * (1 - opened))
    return torch.cat([grad_gate, grad * gate * opened], 1).to(grad.dtype)


swiglu.register_fake(lambda both: both.new_empty(len(both), both.shape[1] // 2))
swiglu.register_autograd(
    _swiglu_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


@triton.jit
def _log_probs(
    logits: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    IDS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The maximum comes off before `scale` applies, so that a tiny temperature cannot overflow."""
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * IDS, tl.load(targets + token)
    tops, sums = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    for start in range(0, IDS, TILE):
        columns = start + tl.arange(0, TILE)
        tops = tl.maximum(tops, tl.load(row + columns, columns < IDS, -float("inf")).to(tl.float32))
    top = tl.max(tops)
    for start in range(0, IDS, TILE):
        columns = start + tl.arange(0, TILE)
        sums += tl.exp((tl.load(row + columns, columns < IDS, -float("inf")).to(tl.float32) - top) * scale)
    chosen = (tl.load(row + tl.maximum(target, 0)).to(tl.float32) - top) * scale
    tl.store(out + token, tl.where(target >= 0, chosen - tl.log(tl.sum(sums)), 0.0))


class LogProbs(torch.autograd.Function):
    """`scale` is the inverse of the temperature."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.scale, ids = scale, logits.shape[1]
        out = logits.new_empty(len(logits), dtype=torch.float32)
        _log_probs[(len(logits),)](_aligned(logits), _aligned(targets), out, scale, ids, _row_tile(ids))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, targets = ctx.saved_tensors
        chances = (logits.float() - logits.amax(1, keepdim=True)).mul_(ctx.scale).softmax(1)
        chosen = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        weights = torch.where(targets >= 0, grad * ctx.scale, 0)[:, None]
        return chances.neg_().add_(chosen).mul_(weights).to(logits.dtype), None, None
