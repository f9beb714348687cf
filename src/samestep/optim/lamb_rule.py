"""Adam's and LAMB's arithmetic, for the engine's flat shards and for `Lamb`'s parameters alike.

Every operation rounds once. A fused multiply-add may round differently in a vector and in the scalar
tail after it, and then an element's bits would depend on where its tensor was cut.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

BiasCorrection = bool | Literal["lr"]


def moment_corrections(
    count: int, betas: tuple[float, float], correction: BiasCorrection
) -> tuple[float, float]:
    """Bias correction's factors on the first moment, and on the root of the second."""
    return (
        (1 / (1 - betas[0] ** count), (1 - betas[1] ** count) ** -0.5) if correction is True else (1.0, 1.0)
    )


def adam_direction(
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    betas: tuple[float, float],
    eps: float,
    corrections: Sequence[float | Tensor],
) -> Tensor:
    """Advance both moments, and return m / (√v + eps) as a new tensor."""
    scratch = gradient * (1 - betas[0])
    mean.mul_(betas[0]).add_(scratch)
    square.mul_(betas[1]).add_(scratch.copy_(gradient).square_().mul_(1 - betas[1]))
    root = scratch.copy_(square).sqrt_().mul_(corrections[1]).add_(eps)
    return (mean / root).mul_(corrections[0])


def step_size(lr: float, count: int, betas: tuple[float, float], correction: BiasCorrection) -> float:
    return lr * math.sqrt(1 - betas[1] ** count) / (1 - betas[0] ** count) if correction == "lr" else lr


def trust_ratios(weight_squares: Tensor, update_squares: Tensor) -> Tensor:
    """‖w‖ / ‖u‖, or 1 where either is zero, so that a tensor that starts at zero can move."""
    usable = (weight_squares > 0) & (update_squares > 0)
    return torch.where(usable, weight_squares / update_squares, 1.0).sqrt()
