"""Rows of tokens as tensors: the batches of the command's objectives."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import register_dataclass

from samestep.data.mixture import Mixture

IGNORE = -100  # a target that does not count


@dataclass(frozen=True)
class MicroBatch:
    """Some rows of a step, and where they stand in it. Nothing here depends on the layout."""

    inputs: Tensor  # [rows, seq] token ids
    targets: Tensor  # [rows, seq] token ids, or IGNORE
    step: int = 0  # from 1; 0 in evaluation
    index: int = 0  # of this micro-batch in the step
    first_row: int = 0  # position of inputs[0] in the global batch

    @staticmethod
    def of(rows: np.ndarray, **position: int) -> "MicroBatch":
        """From [rows, seq + 1] tokens, in which `~id` stands for an input that is no target."""
        inputs, targets = rows[:, :-1], rows[:, 1:]
        inputs, targets = np.where(inputs < 0, ~inputs, inputs), np.where(targets < 0, IGNORE, targets)
        return MicroBatch(torch.from_numpy(inputs), torch.from_numpy(targets), **position)


register_dataclass(MicroBatch)


@dataclass
class TokenBatches:
    """Cuts a mixture's steps of `batch` rows into micro-batches of `size` rows."""

    mixture: Mixture
    batch: int
    size: int

    def rows(self, step: int) -> list[int]:
        return [min(self.size, self.batch - start) for start in range(0, self.batch, self.size)]

    def load(self, step: int, index: int) -> MicroBatch:
        start = index * self.size
        rows = self.mixture.rows(step, start, min(start + self.size, self.batch))
        return MicroBatch.of(rows, step=step, index=index, first_row=start)
