"""Rounding onto a grid, exact sums, and the functions that torch's libraries disagree on.

Only operations that IEEE 754 defines to the last bit are used, one rounding each: no `addcmul`, `lerp` or
`alpha=`, which may fuse a multiply and an add, and no division by a Python number, which may become a
multiplication. docs/reference/portable.md is the definition.
"""

import torch
from torch import Tensor

SUM_BITS = 30  # so that float64 adds 2^23 terms exactly
SMALLEST_UNIT = -100  # an exponent
SMALLEST_NORMAL = 2.0**-126
EXP_LIMIT = 60.0
LN2 = 0.6931471805599453
# Ln 2 in two pieces. The first has so few bits that its product with a small whole number is exact.
LN2_HIGH, LN2_LOW = 0.693359375, -2.12194440e-4


def two_to(exponent: Tensor) -> Tensor:
    """2^exponent as float32, for int32 exponents from -126 to 127."""
    return ((exponent + 127) << 23).view(torch.float32)


def on_grid(x: Tensor, dim: int, bits: int) -> tuple[Tensor, Tensor]:
    """`x` as whole numbers of magnitude below 2^bits, times a power of two for each line along `dim`.

    The unit of a line that is not finite is NaN, so that it spoils a result even where integers carry it.
    """
    largest = x.abs().amax(dim, keepdim=True)
    rounded = largest.view(torch.int32) + (1 << 23 >> bits)  # rounding up may carry into the exponent
    exponent = (((rounded >> 23) & 255) - (126 + bits)).clamp(min=SMALLEST_UNIT)
    return (x * two_to(-exponent)).round(), torch.where(largest < torch.inf, two_to(exponent), torch.nan)


def total(x: Tensor, dim: int) -> Tensor:
    """The sum along `dim`, which is kept. Its terms are whole numbers, so any order gives it."""
    whole, unit = on_grid(x, dim, SUM_BITS)
    return whole.double().sum(dim, keepdim=True).float() * unit


def total_up_to_one(x: Tensor) -> Tensor:
    """`total(x, -1)` for rows whose largest element is 1, without looking for it."""
    return (x * 2.0 ** (SUM_BITS - 1)).round().double().sum(-1, keepdim=True).float() * 2.0 ** (1 - SUM_BITS)


def divide(dividend: float, divisor: Tensor) -> Tensor:
    """Python's `dividend / divisor` would round twice, as a reciprocal and a product."""
    return torch.full_like(divisor, dividend) / divisor


def sqrt(x: Tensor) -> Tensor:
    """Correctly rounded, which some float32 vector square roots are not."""
    return x.double().sqrt().float()


def exp(x: Tensor) -> Tensor:
    """Within 2^-21 of the true value for |x| <= 60, and constant beyond."""
    x = x.clamp(-EXP_LIMIT, EXP_LIMIT)
    halvings = (x * 1.4426950408889634).round()
    rest = (x - halvings * LN2_HIGH) - halvings * LN2_LOW
    series = rest * (1 / 720) + 1 / 120
    for coefficient in (1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * rest + coefficient
    return series * two_to(halvings.to(torch.int32))


def log(x: Tensor) -> Tensor:
    """Of float32 numbers that are at least 1, by the series of artanh in float64."""
    exponent = ((x.view(torch.int32) >> 23) & 255).clamp(max=253) - 127
    mantissa = (x * two_to(-exponent)).double()
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    series = square * (2 / 17) + 2 / 15
    for odd in (13, 11, 9, 7, 5, 3, 1):
        series = series * square + 2 / odd
    return (exponent.double() * LN2 + series * ratio).float()


def flush(x: Tensor) -> Tensor:
    """With +0 for -0 and for subnormal numbers, which are slow. All that a run stores goes through this."""
    return torch.where(x.abs() < SMALLEST_NORMAL, 0.0, x)
