"""Rows that begin alike, such as the completions of one prompt, with each distinct prefix computed once.

A causal model gives a token the same activations in every row that has the same tokens up to it. So only attention
needs whole rows, and every other layer runs on the distinct tokens alone, with no padding.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class SharedPrefixes:
    """A place is an index into the flattened [rows, length] ids."""

    places: Tensor  # [tokens]: for each distinct token, one place that has it
    tokens: Tensor  # [rows × length]: the distinct token at each place; any one where there is only padding

    @staticmethod
    def of(ids: Tensor, targets: Tensor) -> "SharedPrefixes":
        """Both are [rows, length]. Whatever follows a row's last target is padding."""
        rows, counted = ids.cpu().numpy(), (targets >= 0).cpu().numpy()
        length = rows.shape[1]
        needed = (counted * np.arange(1, length + 1)).max(1)
        prefixes = sorted((rows[row, : needed[row]].tolist(), row) for row in range(len(rows)))
        tokens, places = np.zeros(rows.shape, np.int64), list[int]()
        # In sorted order, no earlier row shares more with a row than the one just before it.
        for (before, neighbour), (own, row) in itertools.pairwise([(list[int](), 0), *prefixes]):
            shared = next((at for at, token in enumerate(before) if token != own[at]), len(before))
            tokens[row, :shared] = tokens[neighbour, :shared]
            tokens[row, shared : len(own)] = np.arange(len(own) - shared) + len(places)
            places += range(row * length + shared, row * length + len(own))
        return SharedPrefixes(
            torch.tensor(places).to(ids.device), torch.from_numpy(tokens).view(-1).to(ids.device)
        )

    def spread(self, x: Tensor) -> Tensor:
        """[tokens, ...] -> [rows × length, ...]."""
        return x.index_select(0, self.tokens)

    def distinct(self, x: Tensor) -> Tensor:
        """[rows × length, ...] -> [tokens, ...]."""
        return x.index_select(0, self.places)
