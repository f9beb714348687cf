"""The sampler's flags."""

from dataclasses import dataclass
from numbers import Integral

from samestep.errors import require


@dataclass(frozen=True)
class SamplingConfig:
    """How tokens are drawn."""

    tokens: int = 256
    """The most tokens to write. The model's stop tokens end it sooner."""
    temperature: float = 0.8
    """Divides the logits; 0 always takes the likeliest token."""
    top_k: int = 0
    """Draw from this many of the likeliest tokens; 0 for all."""
    top_p: float = 1.0
    """Draw from the fewest likeliest tokens whose probabilities add up to this."""
    seed: int = 0
    """The same seed gives the same text."""

    def __post_init__(self) -> None:
        require(
            self, ("tokens", "top_k", "seed"), lambda value: isinstance(value, Integral), "a whole number"
        )
        require(self, ("tokens", "temperature", "top_k"), lambda value: value >= 0, "at least 0")
        require(self, ("top_p",), lambda value: 0 < value <= 1, "above 0 and at most 1")
        require(self, ("seed",), lambda value: abs(value) < 1 << 63, "a 64-bit number")
