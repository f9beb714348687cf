"""What `samestep verify` runs when it is not told. Free of torch, so that `--help` is quick."""

from typing import Literal

from samestep.config.flags import Settings

Fault = Literal["sampler-seed", "same-samples", "sum-for-mean", "scaled-lr", "dropped-micro-batch"]

# Two Gloo ranks with 64 sequences each, against one process that accumulates 2 × 64.
CLASSIC: Settings = {
    **{"batch": 128, "micro_batch": 64, "steps": 50, "ranks": 2, "shared_memory": False},
    **{"dim": 32, "heads": 2, "layers": 1, "seq": 8, "bf16": False, "device": "cpu"},
}


def steps_to_run(steps: int, stop_after: int | None) -> int:
    """The schedule always spans the recipe's `steps`; a long recipe is only cut short."""
    return min(stop_after or (steps if steps <= 50 else 10), steps)
