"""How saving, `verify` and `inspect` take part in a step without being part of the engine."""

from dataclasses import dataclass
from typing import Any

from samestep.engine.reducer import Reduced


@dataclass(frozen=True)
class StepResult:
    row: dict[str, float]  # for metrics.jsonl
    skipped: bool  # because its loss or gradient was not finite
    votes: list[list[float]]  # what each rank passed to `step`
    checksum: int  # of the new weights
    targets: float
    touched: list[bool]  # for each tensor, whether it had a gradient


class Callback:
    """Called on every rank, in the order of the engine's `callbacks`. So all but `on_batch` may use collectives."""

    def on_batch(self, step: int, index: int, batch: Any) -> None:
        """One of this rank's micro-batches has been read, and is still on the CPU."""

    def on_gradient(self, step: int, reduced: Reduced) -> None:
        """The gradients have been added, but not yet divided or clipped."""

    def before_update(self, step: int) -> None:
        """The weights and the optimizer's state are about to change."""

    def after_step(self, step: int, result: StepResult) -> None:
        """The step is complete, or was skipped."""
