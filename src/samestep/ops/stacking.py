"""Joining weight matrices for one product, without a copy where the flat buffer allows it."""

from collections.abc import Sequence

import torch
from torch import Tensor


def stacked(weights: Sequence[Tensor]) -> Tensor:
    """The matrices one above the other: a view if they lie so in the flat buffer, else a copy."""
    first = weights[0]
    if len(weights) == 1:
        return first
    rows, end = 0, first.data_ptr()
    for weight in weights:
        if weight.data_ptr() != end or not weight.is_contiguous():
            return torch.cat(tuple(weights))
        rows, end = rows + weight.shape[0], end + weight.nbytes
    storage = first.untyped_storage()
    if end > storage.data_ptr() + storage.nbytes():  # neighbours by chance
        return torch.cat(tuple(weights))
    return first.as_strided((rows, first.shape[1]), (first.shape[1], 1))
