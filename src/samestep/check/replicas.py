"""Do the ranks hold the same weights, and if not, why not?"""

from samestep.check import sketches
from samestep.check.record import Digests, Run, Step
from samestep.check.result import Finding, Report, count
from samestep.check.sketches import norm

_ROUNDING = 1e-5


def differing(by_rank: list[Digests], start: Digests | None = None) -> list[tuple[str, int]]:
    """(tensor, rank) for each tensor unlike rank 0's. With `start`, judged against how far it has moved."""
    found = []
    for name, first in by_rank[0].items():
        allowed = _ROUNDING * norm(first.sketch)
        if start is not None and name in start:
            allowed = 100 * _ROUNDING * norm(first.sketch - start[name].sketch)
        for rank, digests in enumerate(by_rank):
            other = digests.get(name, first)
            if other.checksum != first.checksum and not norm(other.sketch - first.sketch) <= allowed:
                found.append((name, rank))
                break
    return found


def unequal_gradients(by_rank: list[Digests]) -> list[tuple[str, int]]:
    first = sketches.of(by_rank[0])
    lone = [
        (name, rank)
        for rank, digests in enumerate(by_rank)
        for name in sorted(digests.keys() ^ first.keys())
        if (digests.get(name) or by_rank[0][name]).sketch.any()
    ]
    return differing(by_rank) + lone


def is_model_split(run: Run, single: Run | None) -> bool:
    """Do the ranks hold different parts of one model, as in hand-written tensor or pipeline parallelism?"""
    starts = [trace.facts.start for trace in run.traces]
    shapes = [{name: digest.size for name, digest in start.items()} for start in starts]
    if all(shape == shapes[0] for shape in shapes) and not differing(starts):
        return False
    if single is not None and single.steps:
        whole = sum(digest.size for digest in single.traces[0].facts.start.values())
        return all(sum(shape.values()) < whole for shape in shapes)
    return any(shape != shapes[0] for shape in shapes)


def check(run: Run, report: Report) -> None:
    start = run.traces[0].facts.start
    # Gradients that differ are no fault if the weights still agree: ZeRO reduces inside the optimizer.
    unequal = next((i for i in range(run.steps) if unequal_gradients([s.grads for s in run.at(i)])), None)
    parted = first_parting(run)

    if found := differing([trace.facts.start for trace in run.traces]):
        name, rank = found[0]
        message = (
            f"Rank {rank} starts from other weights than rank 0, in {len(found)} of "
            f"{count(len(start), 'tensor')}."
        )
        remedy = (
            "Broadcast the weights from rank 0, or seed every rank alike before building the model. With "
            "DistributedDataParallel, load and initialise weights before wrapping."
        )
        report.fail(Finding("replicas", "initial-weights-differ", message, remedy, 0, name))
    elif parted is not None:
        report.fail(_weights_part(run, parted, explained=unequal is not None and unequal <= parted))
    elif "sharded" in run.flags:
        report.passed("replicas", "the gathered weights are the same on every rank")
    else:
        report.passed("replicas", f"{count(len(start), 'tensor')} equal on all ranks after every step")

    if unequal is not None and parted is not None:
        report.fail(_not_reduced(run.at(unequal), unequal + 1))
    elif unequal is not None:
        report.skip("the ranks exchange gradients or weights inside or after the optimizer", "reduction")
    elif not any(step.grads for step in run.traces[0].steps):
        report.skip("the gradients were gone before they could be read", "reduction")
    else:
        factor = reduction_factor(run.at(0)) or 0.0
        kinds = {1.0: ": the sum of the ranks' own", 1 / len(run.traces): ": the mean of the ranks' own"}
        kind = next((text for value, text in kinds.items() if abs(factor / value - 1) < 0.02), "")
        report.passed("reduction", f"every rank steps with the same gradient{kind}")
    if dropped := dropped_passes(run.at(0)):
        report.notes.append(
            f"{dropped} of {len(run.at(0)[0].passes)} backward passes of step 1 do not reach the optimizer; "
            "unless that is meant, call zero_grad once a step, not once a micro-batch"
        )


def reduction_factor(steps: list[Step]) -> float | None:
    """c, if the gradient before clipping is c × the sum of all local ones."""
    grads = sketches.of({**steps[0].grads, **steps[0].unclipped})
    local = sketches.local_sum(steps)
    factor, rest = sketches.fit(grads, {name: local[name] for name in grads if name in local})
    return factor if rest < 0.02 else None


def dropped_passes(steps: list[Step]) -> int:
    """How many leading micro-batches must be left out to explain the gradient."""
    grads = sketches.of(steps[0].grads)
    for skipped in range(len(steps[0].passes)):
        kept = sketches.total(each.local for step in steps for each in step.passes[skipped:])
        if sketches.fit(grads, {name: kept[name] for name in grads if name in kept})[1] < 0.02:
            return skipped
    return 0


def first_parting(run: Run) -> int | None:
    """The index of the first step after which the ranks go on with different weights."""
    return next((i for i in range(run.steps) if _parted(run.at(i), run.traces[0].facts.start)), None)


def _parted(steps: list[Step], start: Digests) -> list[tuple[str, int]]:
    stepped = {name for name, _ in differing([step.stepped for step in steps], start)}
    return [
        (name, rank) for name, rank in differing([step.settled for step in steps], start) if name in stepped
    ]


def _weights_part(run: Run, index: int, explained: bool) -> Finding:
    steps, start = run.at(index), run.traces[0].facts.start
    found = _parted(steps, start)
    name, rank = found[0]
    message = f"Rank {rank}'s weights part from rank 0's, in {len(found)} of {count(len(start), 'tensor')}."
    settings = [key for key, values in steps[0].settings.items() if steps[rank].settings.get(key) != values]
    if explained:
        remedy = "This follows from the gradients that differ."
    elif settings:
        key = settings[0]
        message += f" Its {key} is {steps[rank].settings.get(key)}, against {steps[0].settings[key]}."
        remedy = (
            "Step the scheduler on every rank, and all-reduce any metric that it reads, so that the "
            "optimizer's settings do not depend on the rank."
        )
    elif steps[0].grads:
        message += " The gradients and the optimizer's settings are equal."
        remedy = (
            "Look for code that changes weights or optimizer state on some ranks only, or that adds noise "
            "from a generator seeded by rank."
        )
    else:
        remedy = "All-reduce every gradient after the last backward pass and before the update."
    return Finding("replicas", "replicas-differ", message, remedy, index + 1, name)


def _not_reduced(steps: list[Step], number: int) -> Finding:
    found = unequal_gradients([step.grads for step in steps])
    name, rank = found[0]
    a, b = steps[0], steps[rank]
    which = "gradients" if len(found) >= len(a.grads) else f"{len(found)} of {len(a.grads)} gradients"

    def finding(code: str, message: str, remedy: str) -> Finding:
        return Finding("reduction", code, message, remedy, number, name)

    # Clipping scales each rank's gradient by its own factor, so look before it.
    grads = [sketches.of({**step.grads, **step.unclipped}) for step in (a, b)]
    gap = {name: sketches.minus(grads[0], grads[1])[name]}
    if a.unclipped and not unequal_gradients([a.unclipped, b.unclipped]):
        return finding(
            "gradients-differ-by-rank",
            f"The {which} are equal on ranks 0 and {rank} before clipping, and differ after it.",
            "Clip with the same limit on every rank.",
        )
    # What was reduced cancels in the gap between two ranks, which leaves the micro-batches that were not.
    for reduced in range(len(a.passes)):
        own = [sketches.total(each.local for each in step.passes[reduced:]) for step in (a, b)]
        expected = sketches.minus(own[0], own[1])
        if name not in expected:
            break
        alone = reduced == 0 and all(
            name not in g or sketches.fit({name: g[name]}, {name: o.get(name, g[name] * 0)})[1] < 0.02
            for g, o in zip(grads, own, strict=True)
        )
        if alone:
            return finding(
                "gradients-not-reduced",
                f"The {which} are never reduced: each rank steps with its own.",
                "Call the DistributedDataParallel wrapper, not the module inside it, and create every "
                "parameter "
                "before wrapping. By hand, all-reduce each `p.grad` in place before the optimizer steps.",
            )
        if reduced and sketches.fit(gap, {name: expected[name]})[1] < 0.02:
            total = len(a.passes)
            missed = (
                f"Micro-batch {total}" if reduced + 1 == total else f"Micro-batches {reduced + 1} to {total}"
            )
            return finding(
                "micro-batch-not-reduced",
                f"{missed} of {total} missed the reduction: each rank adds its own gradient afterwards.",
                "Run the last micro-batch of a step outside `no_sync()`, forward and backward. By hand, "
                "all-reduce after the last backward pass.",
            )
    return finding(
        "gradients-differ-by-rank",
        f"The {which} differ between ranks 0 and {rank} when the optimizer steps.",
        "Use all_reduce rather than reduce, wait for asynchronous work, and afterwards scale the gradients "
        "only by numbers that all ranks share.",
    )
