"""A run's length, given in steps, in tokens or in epochs."""

import re
from fractions import Fraction

from samestep.errors import UsageError

LENGTHS = ("steps", "tokens", "epochs")  # one stands in place of the others
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}


def parse_tokens(text: object) -> Fraction:
    """From 1500000, 1,500,000, 1.5e6 or 1.5M."""
    digits = r"\d+(?:_\d+)*|[1-9]\d{0,2}(?:,\d{3})+"
    match = re.fullmatch(
        rf"((?:{digits})?(?:\.\d+)?(?:E\+?\d{{1,2}})?) ?([KMBGT]?)", str(text).strip().upper()
    )
    try:
        count = Fraction(match[1].replace(",", "")) * _UNITS[match[2]] if match else Fraction(0)
    except ValueError:
        count = Fraction(0)
    if count < 1:
        raise UsageError(f"--tokens must be a count such as 500000, 1e9 or 2.5B, not {text!r}")
    return count
