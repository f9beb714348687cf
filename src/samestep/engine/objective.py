"""What the engine asks of a dataset, and of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from samestep.mesh import hardware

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

    def to(self, device: torch.device) -> "MicroBatch":
        if device.type == "cpu":
            return self
        moved = [
            hardware.upload(each, torch.empty_like(each, device=device))
            for each in (self.inputs, self.targets)
        ]
        return replace(self, inputs=moved[0], targets=moved[1])


class Dataset(Protocol):
    """Training rows as a function of their position, so that there is no loader state to save."""

    batch: int  # rows in a step

    def rows(self, step: int, start: int, stop: int) -> np.ndarray | MicroBatch:
        """Rows start..stop-1 of a step, as `MicroBatch.of` takes them, or made into a micro-batch."""


class Objective(ABC):
    """Turns micro-batches into sums. The engine adds them through the tree and divides once."""

    model: nn.Module
    sums: tuple[str, ...] = ("loss", "targets")
    """Names of the numbers that `gradients` returns. A rule may add its own after these two."""
    single_backward: bool = False
    """True if autograd delivers each gradient exactly once, so it can be taken away as it arrives."""
    capturable: bool = False
    """True if `gradients` depends on the weights and the batch's tensors alone, changes nothing else and reads no
    value back, so that it can be a CUDA graph."""

    @abstractmethod
    def gradients(self, batch: MicroBatch) -> Mapping[str, Tensor | float]:
        """Leave the gradient of the loss *summed* over targets in each parameter's empty `.grad`.

        Returns this micro-batch's share of each name in `sums`; a name left out counts as zero.
        The global generators have been seeded from (seed, step, micro-batch index).
        """

    @abstractmethod
    def loss(self, batch: MicroBatch) -> Tensor:
        """The loss summed over targets, without noise, for evaluation. Called under `no_grad`."""

    def finish_step(self, step: int, totals: Mapping[str, float]) -> dict[str, float]:
        """Called on every rank with the same totals, which are not finite if the step was skipped.

        Returns numbers to log.
        """
        return {}

    def advice(self) -> str | None:
        """A warning for the user about the step that has just finished, if one is due."""
        return None

    def state_dict(self) -> dict[str, float]:
        """State beyond the weights. It is the same on every rank and is checkpointed as JSON."""
        return {}

    def load_state_dict(self, state: Mapping[str, float]) -> None:  # noqa: B027
        pass
