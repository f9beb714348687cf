"""Matrix products of 14-bit integers. They are exact, so every engine and every order gives the same bits."""

import functools

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from samestep.ops.portable.arithmetic import on_grid

BITS = 13  # and a sign
# Each engine's integers hold a sum of fewer terms than this. Longer sums go to float64.
CPU_TERMS, GPU_TERMS, INT8_TERMS = 1 << 20, 1 << 18, 1 << 17
GPU_ALIGNMENT = 64  # its kernel reads whole tiles along the sum
X86_VECTORS = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def product(a: Tensor, b: Tensor, b_is_whole: bool = False) -> Tensor:
    """[..., m, k] @ [..., k, n], with each row of `a` and each column of `b` rounded onto its own grid.

    The exact product of the whole numbers is rounded to float32 once, and multiplied by both units.
    With `b_is_whole`, `b` is such whole numbers already.
    """
    terms, compiling = a.shape[-1], torch.compiler.is_compiling() or isinstance(a, FakeTensor)
    if compiling and fits_cpu_kernel(a):
        return torch.ops.samestep.cpu_product(a, b, b_is_whole)
    a, row = on_grid(a, -1, BITS)
    b, column = (b, torch.ones_like(b[..., :1, :])) if b_is_whole else on_grid(b, -2, BITS)
    if compiling and a.is_cuda and terms < GPU_TERMS and _gpu_has_int8(a.device):
        planes = [_aligned(plane) for whole in (a, b.mT) for plane in limbs(whole)]
        return torch.ops.samestep.gpu_product(*planes, row, column)
    plain = a.is_cpu and a.dim() == 2 and not compiling
    fast = plain and min(*a.shape, *b.shape) > 1 and terms < INT8_TERMS and _cpu_has_int8()
    return (by_int8 if fast else by_float64)(a, b).float() * row * column


def fine_product(a: Tensor, b: Tensor) -> Tensor:
    """`product` with twice the bits for `a`, whose many small elements would otherwise round to zero."""
    whole, unit = on_grid(a, -1, BITS)
    return product(a, b) + product(a - whole * unit, b)


def by_float64(a: Tensor, b: Tensor) -> Tensor:
    return a.double() @ b.double()


def limbs(whole: Tensor) -> tuple[Tensor, Tensor]:
    """int8 numbers with whole = 128 × high + low. Their sum fits in an int8 too."""
    high = (whole * (1 / 128) + 0.5).floor()
    return high.to(torch.int8), (whole - high * 128).to(torch.int8)


def by_int8(a: Tensor, b: Tensor) -> Tensor:
    """Karatsuba's three products of limbs, where the schoolbook takes four."""
    (a_high, a_low), (b_high, b_low) = limbs(a), limbs(b)
    highs, lows = torch._int_mm(a_high, b_high), torch._int_mm(a_low, b_low)
    middles = torch._int_mm(a_high + a_low, b_high + b_low).sub_(highs).sub_(lows)
    return highs.double().mul_(128).add_(middles).mul_(128).add_(lows)


def fits_cpu_kernel(a: Tensor) -> bool:
    return a.is_cpu and X86_VECTORS and a.shape[-1] < CPU_TERMS


def _aligned(plane: Tensor) -> Tensor:
    return torch.nn.functional.pad(plane, (0, -plane.shape[-1] % GPU_ALIGNMENT)).contiguous()


def _gpu_has_int8(device: torch.device) -> bool:
    """Triton has no int8 product below capability 8. AMD's GPUs report 9 or more."""
    return torch.cuda.get_device_properties(device).major >= 8


@functools.cache
def _cpu_has_int8() -> bool:
    """Without VNNI torch multiplies int8 in a plain loop, or in instructions that saturate at 16 bits."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch.cpu._is_vnni_supported():
        return False
    extremes = torch.tensor([127, -128, -127, 1], dtype=torch.int8).repeat(16)[:, None].repeat(1, 64)
    return torch.equal(torch._int_mm(extremes, extremes.T).double(), by_float64(extremes, extremes.T))
