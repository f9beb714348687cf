"""Which samples did each rank train on, and in what order?"""

import itertools
from collections import Counter

import numpy as np

from samestep.check import sketches
from samestep.check.record import Epoch, Run, Step
from samestep.check.result import Finding, Report

_SHARD = (
    "Give each rank its own part of the data: a DistributedSampler with one seed for all ranks, a slice by "
    "rank, or a generator seeded by rank."
)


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


def check(run: Run, single: Run | None, report: Report) -> None:
    constant = constant_inputs(run)
    seen = [
        [of([step], constant) for step in trace.steps[: run.steps]] for trace in run.traces
    ]  # [rank][step]
    if "tensor parallel" in run.flags:
        report.skip("ranks that split a model's tensors share their samples", "samples")
    elif (
        finding := _same_batches(run, seen) or _overlapping_epochs(run) or _fewer_than(single, seen, constant)
    ):
        report.fail(finding)
    elif not any(seen[0]):
        report.skip("no tensor was given to an nn.Module, so the samples are unknown", "samples")
    elif seen[0] == seen[1]:
        report.skip(
            "the ranks give the model the same inputs, but train on different parts of them", "samples"
        )
    else:
        report.passed("samples", "each rank reads its own")
    _check_shuffle(run, seen[0], report)


def _same_work(a: Step, b: Step) -> bool:
    """Ranks may share an input and split the loss, as in training on one whole graph."""
    if any(each.random for each in a.passes) or not sketches.size(sketches.local_sum([a])):
        return True
    return sketches.fit(sketches.local_sum([a]), sketches.local_sum([b]))[1] < 0.05


def _same_batches(run: Run, seen: list[list[list[int]]]) -> Finding | None:
    starts = [{name: each.checksum for name, each in trace.facts.start.items()} for trace in run.traces]
    for a, b in itertools.combinations(range(len(seen)), 2):
        first = run.at(0)
        same_work = starts[a] != starts[b] or _same_work(first[a], first[b])
        if any(seen[a]) and [sorted(step) for step in seen[a]] == [sorted(step) for step in seen[b]]:
            if same_work:
                message = f"Ranks {a} and {b} train on the same samples at every step."
                return Finding("samples", "same-samples", message, _SHARD, 1)
            continue
        if not any(seen[a]) and _equal_local_gradients(run, a, b):
            message = f"Ranks {a} and {b} compute the very same gradients before any reduction."
            return Finding("samples", "same-samples", message, _SHARD, 1)
        # Small datasets collide by chance, but as often across steps, or within a batch, as across ranks.
        mine, theirs = ([set(step) for step in seen[rank]] for rank in (a, b))
        size = sum(map(len, mine))
        shared = [len(x & y) for x, y in zip(mine, theirs, strict=True)]
        if sum(shared) >= max(8, size / 4) and len(mine) > 1:
            across = sum(len(x & y) for x, y in zip(mine, theirs[-1:] + theirs[:-1], strict=True))
            within = sum(map(len, seen[a])) - size
            if sum(shared) > 4 * max(across, within, 1):
                step = next(number for number, overlap in enumerate(shared, 1) if overlap)
                message = (
                    f"{sum(shared)} of rank {a}'s {size} samples are also in rank {b}'s batch of the same "
                    "step."
                )
                return Finding("samples", "same-samples", message, _SHARD, step)
    return None


def _equal_local_gradients(run: Run, a: int, b: int) -> bool:
    sums = [[sketches.local_sum([run.at(i)[rank]]) for rank in (a, b)] for i in range(run.steps)]
    return all(sketches.size(x) and not sketches.size(sketches.minus(x, y)) for x, y in sums)


def _overlapping_epochs(run: Run) -> Finding | None:
    firsts = [(rank, trace.facts.epochs[0]) for rank, trace in enumerate(run.traces) if trace.facts.epochs]
    for (a, x), (b, y) in itertools.combinations(firsts, 2):
        # A custom sampler may draw with replacement.
        distinct = len(np.unique(x.indices)) >= 0.95 * len(x.indices) - x.padding
        if x.content is None or x.content != y.content or not distinct:
            continue
        shared = len(np.intersect1d(x.indices, y.indices))
        if shared > x.padding * len(run.traces) and (x.whole or shared > len(x.indices) / 2):
            message = (
                f"In one epoch of their {x.sampler}, ranks {a} and {b} share {shared} of {len(x.indices)} "
                "samples."
            )
            if x.sampler == "DistributedSampler":
                remedy = "Give the sampler the same seed and epoch on every rank, and each rank's own `rank`."
                return Finding("samples", "same-samples", message, remedy, x.first_step)
            return Finding("samples", "same-samples", message, _SHARD, x.first_step)
    return None


def _fewer_than(single: Run | None, seen: list[list[list[int]]], constant: set[str]) -> Finding | None:
    """One rank rereads what another read at an earlier step."""
    if single is None:
        return None
    ours = [sample for rank in seen for step in rank[: single.steps] for sample in step]
    theirs = of(single.traces[0].steps[: len(seen[0])], constant)
    if len(ours) == len(theirs) == len(set(theirs)) >= 64 and len(set(ours)) < 0.75 * len(ours):
        message = (
            f"Only {len(set(ours))} of the ranks' {len(ours)} samples are distinct; all of the single "
            "process's are."
        )
        return Finding(
            "samples", "same-samples", message, f"{_SHARD} Advance by the global batch at each step."
        )
    return None


def _check_shuffle(run: Run, seen: list[list[int]], report: Report) -> None:
    def fail(message: str, step: int | None) -> None:
        remedy = (
            "Call `sampler.set_epoch(epoch)` before each epoch, or add the epoch to the seed of the shuffle."
        )
        report.fail(Finding("shuffle", "same-order-every-epoch", message, remedy, step))

    epochs = [epoch for epoch in run.traces[0].facts.epochs if epoch.shuffled]
    pairs = [(a, b) for a, b in itertools.combinations(epochs, 2) if a.dataset == b.dataset]
    # One batch taken to warm up, before the epoch proper, is no repeat.
    repeats = [(a, b) for a, b in pairs if _same_order(a, b) and (a.finished or len(epochs) > 2)]
    steps = run.traces[0].steps
    by_hand = [
        (i, j)
        for i, j in itertools.combinations(range(len(seen)), 2)
        if seen[i] == seen[j] and len(set(seen[i])) > 1 and steps[i].shuffles & steps[j].shuffles
        if any(between != seen[i] for between in seen[i:j])
    ]
    if repeats:
        a, b = repeats[0]
        fail(
            (
                f"The {a.sampler} gives the epoch from step {b.first_step} the order of the one from step "
                f"{a.first_step}."
            ),
            b.first_step,
        )
    elif loop := next((epoch.never_reseeded for epoch in epochs if epoch.never_reseeded), None):
        message = "The DistributedSampler shuffles, and nothing calls its `set_epoch`"
        fail(f"{message}, so every turn of the loop at {loop} will read the same order.", None)
    elif by_hand:
        i, j = by_hand[0]
        fail(f"Step {j + 1} draws the same permutation as step {i + 1}, and trains on the same batch.", j + 1)
    elif any(not np.array_equal(a.indices, b.indices) for a, b in pairs):
        report.passed("shuffle", "the order changes from one epoch to the next")
    elif any(epoch.reseeded for epoch in epochs):
        report.passed("shuffle", "set_epoch is called; no second epoch was reached")
    elif not run.traces[0].facts.complete:
        report.skip("rank 0 was stopped before its samplers could be read", "shuffle")
    elif epochs:
        report.skip("no second epoch was reached; raise --steps", "shuffle")
    else:
        report.passed("shuffle", "no shuffling sampler was seen, and no permutation repeats")


def _same_order(a: Epoch, b: Epoch) -> bool:
    return len(a.indices) >= 8 and np.array_equal(a.indices, b.indices)
