"""Powers and cosines for schedules and rotary tables, without the system's maths library, which varies."""

import decimal
import functools
import math
from typing import TypeVar

import numpy as np

Numbers = TypeVar("Numbers", float, np.ndarray)
_DIGITS = decimal.Context(prec=50)
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(16)]


@functools.lru_cache(maxsize=256)
def power(base: float, exponent: float) -> float:
    """base^exponent to 50 decimal digits, and then the nearest float64."""
    return float(_DIGITS.power(decimal.Decimal(base), decimal.Decimal(exponent)))


def cos_of_turns(turns: Numbers) -> Numbers:
    """cos(2π × turns) in float64, within 2^-48. Whole turns can be taken off exactly, unlike 2π."""
    angle = (turns - (turns + 0.5) // 1) * math.tau
    square = angle * angle
    series = square * _COSINE[-1] + _COSINE[-2]
    for coefficient in reversed(_COSINE[:-2]):
        series = series * square + coefficient
    return series
