"""The one division by the count of targets, and clipping."""

import math

from torch import Tensor

from samestep.optim.norms import Norms


def average_and_clip_(gradient: Tensor, targets: float, norms: Norms, limit: float) -> float:
    """Turn a summed gradient into the clipped mean. Returns the mean's global norm before clipping."""
    norm = math.sqrt(math.fsum(norms.squares([gradient])[0])) / targets
    if math.isfinite(norm):
        gradient.div_(targets * (max(1.0, norm / limit) if limit else 1.0))
    return norm
