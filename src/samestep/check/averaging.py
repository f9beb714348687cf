"""Local SGD: ranks that step alone on purpose, and average their weights now and then."""

from samestep.check import replicas, sketches
from samestep.check.record import Run
from samestep.check.result import Finding, Report, count

LONGEST_PERIOD = 64  # steps to wait for an averaging that the script's source suggests


def averagings(run: Run) -> dict[str, int | None]:
    """For each tensor that differs between ranks after some update: the first step that ends with it merged."""
    start, found = run.traces[0].facts.start, dict[str, int | None]()
    apart: set[str] = set()
    for index in range(run.steps):
        steps = run.at(index)
        apart |= {name for name, _ in replicas.differing([step.stepped for step in steps], start)}
        left = {name for name, _ in replicas.differing([step.settled for step in steps], start)}
        for name in apart:
            if found.get(name) is None:
                # Neither weights loaded at the end, nor one rank's copied over the others'.
                own = [step.stepped[name].checksum for step in steps]
                copied = len(set(own)) > 1 and steps[0].settled[name].checksum in own
                found[name] = None if name in left or copied or steps[0].last else index + 1
        apart = left
    return found


def is_awaited(run: Run) -> bool:
    """Do the ranks step alone, in a script that may average their weights later than we looked?"""
    if "may average" not in run.flags or not all(end.done for end in run.endings) or not _step_alone(run):
        return False
    # Where only some tensors differ, the others' gradients are reduced, and these were forgotten.
    found = averagings(run)
    return None in found.values() and found.keys() >= run.at(0)[0].grads.keys()


def check(run: Run, report: Report) -> bool:
    """Judge `replicas` if the script averages periodically, and say whether it does."""
    if not _step_alone(run):
        return False
    found = averagings(run)
    missed = [name for name, step in found.items() if step is None]
    first = min(filter(None, found.values()), default=0)
    if not first and not is_awaited(run):
        return False
    if not first:
        report.doubt(
            "each rank steps alone, and the script has code for periodic averaging of the weights, which did "
            f"not happen in {count(run.steps, 'step')}; raise --steps past its period"
        )
    elif missed:
        message = (
            f"The ranks average their weights after step {first}, but leave out {len(missed)} of "
            f"{count(len(found), 'tensor')}, which stay different."
        )
        remedy = "Average every parameter, or reduce the gradients of those that are left out."
        report.fail(Finding("replicas", "replicas-differ", message, remedy, first, missed[0]))
    elif (factor := _times_the_mean(run, first)) > 1.5:
        message = f"After step {first}, the weights become {factor:.3g} times the mean of the ranks' weights."
        remedy = "Divide by the world size after all_reduce."
        report.fail(Finding("weights", "weights-differ", message, remedy, first, ratio=factor))
    else:
        report.passed("replicas", f"equal again after periodic averaging, first at step {first}")
    return True


def _step_alone(run: Run) -> bool:
    """Do ranks that start alike step with their own gradients, and go on training with their own weights?"""
    if replicas.differing([trace.facts.start for trace in run.traces]):
        return False
    index = replicas.first_parting(run)
    return index is not None and bool(replicas.unequal_gradients([step.grads for step in run.at(index)]))


def _times_the_mean(run: Run, step: int) -> float:
    steps = run.at(step - 1)
    total = sketches.total(sketches.of(each.stepped) for each in steps)
    return sketches.fit(sketches.of(steps[0].settled), total)[0] * len(steps)
