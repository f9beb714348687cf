"""Drawing a token from each row of logits.

Chances are whole numbers, whose sums are exact in any order. So a row's draw ignores the other rows on any device.
"""

import torch
from torch import Tensor

from samestep.generate.config import SamplingConfig
from samestep.ops.reference import inverse

LIKELIEST = 2.0**40  # the weight of a row's likeliest token. Int64 holds the sum of 2^23 of them


def weights_of(logits: Tensor, config: SamplingConfig) -> Tensor:
    """Int64 [rows, vocab], in proportion to each token's chance at a temperature above 0."""
    shifted = logits.float() - logits.amax(1, keepdim=True)
    # Clamped where the weight is 0 anyway, since exp is slow near underflow.
    weights = shifted.mul_(inverse(config.temperature)).clamp_(min=-40).exp_().mul_(LIKELIEST).long()
    if 0 < config.top_k < weights.shape[1]:
        weights = _likeliest(weights, weights.topk(config.top_k).values)
    if config.top_p < 1:
        total = weights.sum(1, keepdim=True).double()
        # Tokens below this weight cannot add up to the tail, so they need no sorting.
        candidates = (weights > total * ((1 - config.top_p) / weights.shape[1])).sum(1)
        ranked = weights.topk(max(1, int(candidates.max()))).values
        needed = ranked.cumsum(1) - ranked < total * config.top_p  # the likeliest always is
        weights = _likeliest(weights, ranked * needed)
    return weights


def _likeliest(weights: Tensor, kept: Tensor) -> Tensor:
    """Zero all but the largest weights, whose values are those of `kept` above 0. Ties go to the lower id."""
    least = kept.masked_fill(kept == 0, int(LIKELIEST)).amin(1, keepdim=True)
    tied = weights == least
    return weights * ((weights > least) | (tied & (tied.cumsum(1) <= (kept == least).sum(1, keepdim=True))))


def draw(logits: Tensor, uniforms: Tensor, config: SamplingConfig) -> Tensor:
    """An id for each row of [rows, vocab] logits, given a float64 in [0, 1) for each."""
    if config.temperature == 0:
        return logits.max(1).indices
    sums = weights_of(logits, config).cumsum_(1)
    points = (uniforms[:, None] * sums[:, -1:]).long().minimum(sums[:, -1:] - 1)
    # Logits that are not finite give nonsense here, which the caller sees in the log-prob.
    return torch.searchsorted(sums, points, right=True)[:, 0].clamp_(max=logits.shape[1] - 1)
