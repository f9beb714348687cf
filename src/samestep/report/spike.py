"""Finding the step at which a run went wrong, from its log."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from samestep.report.experiment import is_number

WINDOW = 5  # steps before a rise, whose median loss is the level that it rises from
STANDS_OUT = 5  # times the usual change from step to step, which noise alone rarely reaches


def find_spike(rows: Sequence[Mapping[str, Any]]) -> tuple[int, str]:
    """Return the first step that overflowed, or else the one at which the loss rose most, and the reason in words."""
    for row in rows:
        if row.get("skipped") and "tokens_per_second" in row:  # a step of --skip-steps has no speed
            return row["step"], f"step {row['step']} is the first whose loss or gradient is not finite"
    if rewarded := [row for row in rows if is_number(row.get("reward"))]:  # GRPO's loss says little
        step = min(rewarded, key=lambda row: row["reward"])["step"]
        return step, f"step {step} has the lowest reward"
    taken = [row for row in rows if is_number(row.get("loss"))]
    if len(taken) < 2:
        return rows[-1]["step"], f"there are no losses to compare, and step {rows[-1]['step']} is the last"

    losses = [row["loss"] for row in taken]
    rises, changes = {}, []
    for index, loss in enumerate(losses[1:], 1):
        # Above the step before, so that a long spike counts at its start; and above the median, so that the
        # return from a dip does not count.
        level = max(losses[index - 1], statistics.median(losses[max(0, index - WINDOW) : index]))
        rises[taken[index]["step"]] = loss - level
        changes.append(abs(loss - losses[index - 1]))
    step, usual = max(rises, key=rises.__getitem__), statistics.median(changes)
    if rises[step] <= 0:
        return step, f"the loss has no spike; it comes closest to one at step {step}"
    figures = f"at step {step}, by {rises[step]:.3g}, where it usually moves by {usual:.3g}"
    if rises[step] > STANDS_OUT * usual:
        return step, f"the loss spikes {figures}"
    return step, f"no spike stands out; the loss rises most {figures}"
