"""Tell samples apart by what the model was given."""

from collections import Counter

from samestep.check.record import Run, Step


def constant_inputs(run: Run) -> set[str]:
    """Inputs that never change, such as masks and position ids, provided that some other input does."""
    values: dict[str, set[tuple[int, ...]]] = {}
    for trace in run.traces:
        for step in trace.steps:
            for each in (each for one in step.passes for call in one.calls for each in call):
                values.setdefault(each.slot, set()).add(tuple(each.rows))
    constant = {slot for slot, seen in values.items() if len(seen) == 1}
    return constant if len(constant) < len(values) else set()


def batches(step: Step, constant: set[str]) -> list[list[int]]:
    """A hash for each sample of each forward call. A sample is one row of all the call's inputs."""
    found = []
    for call in (call for one in step.passes for call in one.calls):
        rows = [each.rows for each in call if each.slot not in constant]
        if rows:
            size = Counter(map(len, rows)).most_common(1)[0][0]
            found.append(
                [hash(row) for row in zip(*(each for each in rows if len(each) == size), strict=True)]
            )
    return found


def of(steps: list[Step], constant: set[str]) -> list[int]:
    return [sample for step in steps for batch in batches(step, constant) for sample in batch]
