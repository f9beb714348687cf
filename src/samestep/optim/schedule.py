"""The learning rate as a function of the step."""

import math

from samestep.ops.portable.scalars import cos_of_turns
from samestep.optim.config import OptimConfig


def learning_rate(config: OptimConfig, step: int, steps: int, portable: bool = False) -> float:
    """For step 1..steps. Warm-up reaches the peak at its last step, and decay the floor at `steps`."""
    peak, floor, warmup = config.max_lr, config.min_lr, config.warmup
    assert peak is not None and floor is not None and warmup is not None
    if step <= warmup:
        return peak * step / warmup
    if config.schedule == "constant":
        return peak
    if config.schedule == "cosine" and portable:
        left = max(0.0, (1 + cos_of_turns((step - warmup) / (steps - warmup) / 2)) / 2)
    elif config.schedule == "cosine":
        left = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    else:
        left = (steps - step) / min(steps * config.decay_fraction, steps - warmup)
    return peak if left >= 1 else floor + (peak - floor) * left
