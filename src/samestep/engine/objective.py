"""What the engine asks of the data and of an objective. It never looks inside a batch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, Protocol, TypeVar

from torch import Tensor, nn

Batch = TypeVar("Batch")  # any pytree of tensors and plain values
Loaded = TypeVar("Loaded", covariant=True)
Sums = Mapping[str, Tensor | float]


class Batches(Protocol[Loaded]):
    """Training micro-batches as a function of their position, so that there is no loader state to save."""

    def rows(self, step: int) -> list[int]:
        """The size of each of a step's micro-batches. Every step has as many, but the last ones may be empty."""

    def load(self, step: int, index: int) -> Loaded:
        """Read one micro-batch of a step as CPU tensors."""


class Objective(ABC, Generic[Batch]):
    """Turns micro-batches into sums. The engine adds them through the tree and divides once."""

    model: nn.Module
    sums: tuple[str, ...] = ("loss", "targets")
    """Names of the numbers that `gradients` returns. An objective may add its own after these two."""
    single_backward: bool = False
    """True if autograd delivers each gradient exactly once, so it can be taken away as it arrives."""
    capturable: bool = False
    """True if `gradients` depends on the weights and the batch's tensors alone, changes nothing else and reads no
    value back, so that it can be a CUDA graph."""
    foreign: bool = False
    """True if it runs a model that samestep did not write, whose forward pass may change its buffers."""

    def prepare(self, step: int) -> None:
        """Called on every rank before a step's first micro-batch. It may use collectives."""

    @abstractmethod
    def gradients(self, batch: Batch) -> Sums:
        """Leave the gradient of the loss *summed* over targets in each parameter's empty `.grad`.

        Returns this micro-batch's share of each name in `sums`; a name left out counts as zero.
        The global generators have been seeded from (seed, step, micro-batch index).
        """

    @abstractmethod
    def evaluate(self, batch: Batch) -> Sums:
        """Return the summed "loss" and the count of "targets". Called in eval mode, under `no_grad`."""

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

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        pass
