"""Does the order of the samples change from one epoch to the next?"""

import itertools

import numpy as np

from samestep.check import samples
from samestep.check.record import Epoch, Run
from samestep.check.result import Finding, Report


def check(run: Run, report: Report) -> None:
    def fail(message: str, step: int | None) -> None:
        remedy = (
            "Call `sampler.set_epoch(epoch)` before each epoch, or add the epoch to the seed of the shuffle."
        )
        report.fail(Finding("shuffle", "same-order-every-epoch", message, remedy, step))

    epochs = [epoch for epoch in run.traces[0].facts.epochs if epoch.shuffled]
    pairs = [(a, b) for a, b in itertools.combinations(epochs, 2) if a.dataset == b.dataset]
    # One batch taken to warm up, before the epoch proper, is no repeat.
    repeats = [(a, b) for a, b in pairs if _same_order(a, b) and (a.finished or len(epochs) > 2)]
    steps, constant = run.traces[0].steps, samples.constant_inputs(run)
    seen = [samples.of([step], constant) for step in steps[: run.steps]]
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
    elif any(not epoch.cut or epoch.sampler == "DistributedSampler" for epoch in epochs):
        report.skip("no second epoch was reached; raise --steps", "shuffle")
    else:
        report.passed("shuffle", "no sampler needs set_epoch, and no permutation repeats")


def _same_order(a: Epoch, b: Epoch) -> bool:
    return len(a.indices) >= 8 and np.array_equal(a.indices, b.indices)
