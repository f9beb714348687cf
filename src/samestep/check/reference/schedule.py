"""Do the learning rate and the optimizer's other settings depend on the number of ranks?"""

import math
from dataclasses import dataclass

from samestep.check.reference.pair import Pair
from samestep.check.result import Finding, Report, count


@dataclass(frozen=True)
class Difference:
    index: int
    key: str
    ours: float
    theirs: float


def first_difference(pair: Pair) -> Difference | None:
    for index in range(pair.steps):
        a, b = pair.run.at(index)[0], pair.single.at(index)[0]
        for key, ours in a.settings.items():
            theirs = b.settings.get(key, [])
            if ours and theirs and not _close(ours, theirs):
                if key == "lr" and pair.rate_cancels_factor(index):
                    continue
                values = zip(ours[::-1], theirs[::-1], strict=False)
                x, y = next(((x, y) for x, y in values if not _close([x], [y])), (ours[0], theirs[0]))
                return Difference(index, key, x, y)
    return None


def check(pair: Pair, own: Pair, report: Report) -> None:
    """`own` has the single process on its own data, which shows the batch that its settings were made for."""
    if not any(step.settings.get("lr") for step in pair.run.traces[0].steps):
        return report.skip("the script has no torch.optim optimizer to read", "schedule")
    if (found := first_difference(pair)) is None:
        return report.passed(
            "schedule", f"the single process's learning rate, for {count(pair.steps, 'step')}"
        )
    step, key, x, y = found.index + 1, found.key, found.ours, found.theirs
    what = "learning rate" if key == "lr" else f"optimizer's {key}"
    text = f"{what} is {x:.6g} on {pair.ranks} ranks and {y:.6g} in the single process"
    bases = [sorted(set(run.at(found.index)[0].base_lr)) for run in (pair.run, pair.single)]
    base_differs = not _close(*bases)
    ours, theirs = map(len, own.samples(0))
    if ours != theirs and "tensor parallel" not in pair.run.flags:
        # Rates are scaled with the batch on purpose, and a schedule may count epochs.
        growth = ours / theirs if theirs else 1.0
        scaled = any(_close(bases[0], [rate * growth**power for rate in bases[1]]) for power in (1, 0.5))
        reason = (
            f"the {text} at step {step}, and the global batch differs too; pass --reference to make it equal"
        )
        (report.doubt if base_differs and not scaled else report.skip)(reason, "schedule")
    elif base_differs or key != "lr":
        remedy = "At a fixed global batch, do not scale the optimizer's settings by the number of ranks."
        code = "learning-rate-differs" if key == "lr" else "settings-differ"
        report.fail(Finding("schedule", code, f"The {text}.", remedy, step, ratio=x / y if y else None))
    else:
        remedy = "Advance the schedule once for each optimizer step, and keep its length free of the number of ranks."
        report.fail(Finding("schedule", "schedule-differs", f"The {text}.", remedy, step))


def _close(a: list[float], b: list[float]) -> bool:
    return len(a) == len(b) and all(math.isclose(x, y, rel_tol=1e-5) for x, y in zip(a, b, strict=True))
