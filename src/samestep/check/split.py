"""Is the data split soundly? Each sample should go to one rank, once, and all ranks should end together."""

import itertools

import numpy as np

from samestep.check import samples, sketches
from samestep.check.record import Epoch, Run, Step
from samestep.check.result import Finding, Report

_SHARD = (
    "Give each rank its own part of the data: a DistributedSampler with one seed for all ranks, a slice by "
    "rank, or a generator seeded by rank."
)


def check(run: Run, single: Run | None, report: Report, in_step: bool) -> None:
    """`in_step`: the ranks wait for each other at every step."""
    if finding := _unlike_replicated_inputs(run):
        return report.fail(finding)
    if "tensor parallel" in run.flags:
        return report.skip("ranks that split a model's tensors share their samples", "samples")
    constant = samples.constant_inputs(run)
    seen = [[samples.of([step], constant) for step in trace.steps[: run.steps]] for trace in run.traces]
    epochs = _first_epochs(run)
    finding = (
        _same_batches(run, seen)
        or (_other_repeats(single, epochs) if single and _repeats(single) else _overlapping_epochs(epochs))
        or _fewer_than(single, seen, constant)
        or _workers_repeat(run, constant)
        or _missed(run, single, epochs)
        or (_uneven(run, epochs, report) if in_step else None)
    )
    if finding:
        report.fail(finding)
    elif not any(seen[0]):
        report.skip("no tensor was given to an nn.Module, so the samples are unknown", "samples")
    elif seen[0] == seen[1]:
        report.skip(
            "the ranks give the model the same inputs, but train on different parts of them", "samples"
        )
    else:
        report.passed("samples", "each rank reads its own")


def _unlike_replicated_inputs(run: Run) -> Finding | None:
    """Tensor parallelism does not check that its ranks are given one input. It would mix theirs."""
    for (a, x), (b, y) in itertools.combinations(enumerate(each.facts.replicated for each in run.traces), 2):
        if any(x[group] != y[group] for group in x.keys() & y.keys()):
            message = f"Ranks {a} and {b} split a layer between them, and give it different inputs."
            remedy = (
                "Seed and split the data by the rank along the data-parallel axis, not by the global rank. "
                "Ranks of one tensor-parallel group need the same batch."
            )
            return Finding("samples", "samples-differ", message, remedy, 1)
    return None


def _first_epochs(run: Run) -> list[Epoch]:
    """One for each rank, or none."""
    firsts = [epoch for trace in run.traces for epoch in trace.facts.epochs[:1] if not epoch.cut]
    return firsts if len(firsts) == len(run.traces) else []


def _same_work(a: Step, b: Step) -> bool:
    """Ranks may share an input and split the loss, as in training on one whole graph."""
    if any(each.random for each in a.passes) or not sketches.size(sketches.local_sum([a])):
        return True
    return sketches.fit(sketches.local_sum([a]), sketches.local_sum([b]))[1] < 0.05


def _same_batches(run: Run, seen: list[list[list[int]]]) -> Finding | None:
    """`seen[rank][step]` holds a hash for each sample."""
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


def _repeats(single: Run) -> bool:
    """Repeated augmentation gives one sample to several ranks, and several times to a single process."""
    epochs = single.traces[0].facts.epochs[:1]
    return any(len(np.unique(epoch.indices)) < 0.95 * len(epoch.indices) - epoch.padding for epoch in epochs)


def _other_repeats(single: Run, epochs: list[Epoch]) -> Finding | None:
    """Where one process reads every sample equally often, so should the ranks together."""
    alone = single.traces[0].facts.epochs[0]
    if not epochs or alone.content is None or any(epoch.content != alone.content for epoch in epochs):
        return None
    _, due = np.unique(alone.indices, return_counts=True)
    _, read = np.unique(np.concatenate([epoch.indices for epoch in epochs]), return_counts=True)
    usual, last_batches = int(np.median(due)), alone.padding * len(epochs)  # which may be padded or dropped
    if (due != usual).mean() > 0.05 or (read != usual).sum() <= last_batches or read.max() <= usual:
        return None
    message = (
        f"In one epoch of their {alone.sampler}, the ranks read a sample {read.min()} to {read.max()} times. "
        f"A single process reads each {usual} times."
    )
    return Finding("samples", "same-samples", message, _SHARD, epochs[0].first_step)


def _overlapping_epochs(epochs: list[Epoch]) -> Finding | None:
    for (a, x), (b, y) in itertools.combinations(enumerate(epochs), 2):
        # A custom sampler may draw with replacement.
        distinct = len(np.unique(x.indices)) >= 0.95 * len(x.indices) - x.padding
        if x.content is None or x.content != y.content or not distinct:
            continue
        shared = len(np.intersect1d(x.indices, y.indices))
        if shared > x.padding * len(epochs) and (x.whole or shared > len(x.indices) / 2):
            message = (
                f"In one epoch of their {x.sampler}, ranks {a} and {b} share {shared} of {len(x.indices)} "
                "samples."
            )
            if x.sampler == "DistributedSampler":
                remedy = (
                    "Give the sampler the same seed and epoch on every rank, and each rank's own `rank`. A "
                    "`random_split` of the dataset needs one seed for all ranks too."
                )
                return Finding("samples", "same-samples", message, remedy, x.first_step)
            return Finding("samples", "same-samples", message, _SHARD, x.first_step)
    return None


def _fewer_than(single: Run | None, seen: list[list[list[int]]], constant: set[str]) -> Finding | None:
    """One rank rereads what another read at an earlier step."""
    if single is None:
        return None
    ours = [sample for rank in seen for step in rank[: single.steps] for sample in step]
    theirs = samples.of(single.traces[0].steps[: len(seen[0])], constant)
    if len(ours) == len(theirs) == len(set(theirs)) >= 64 and len(set(ours)) < 0.75 * len(ours):
        message = (
            f"Only {len(set(ours))} of the ranks' {len(ours)} samples are distinct; all of the single "
            "process's are."
        )
        return Finding(
            "samples", "same-samples", message, f"{_SHARD} Advance by the global batch at each step."
        )
    return None


def _workers_repeat(run: Run, constant: set[str]) -> Finding | None:
    """The workers of a DataLoader take turns, and each has its own copy of an IterableDataset."""
    batches = [tuple(batch) for step in run.traces[0].steps for batch in samples.batches(step, constant)]
    per_pass = len(run.at(0)[0].passes[0].calls) if run.at(0)[0].passes else 0
    if "iterable with workers" not in run.flags or not 0 < per_pass < len(batches):
        return None
    if batches[0] != batches[per_pass] or len(set(batches[0])) < 2:
        return None
    message = (
        "The DataLoader's workers each read the whole of a rank's part, so every batch comes several times."
    )
    remedy = "In the IterableDataset, split the data by `get_worker_info()` as well as by rank."
    return Finding("samples", "same-samples", message, remedy, 1)


def _missed(run: Run, single: Run | None, epochs: list[Epoch]) -> Finding | None:
    if not epochs or not all(epoch.whole for epoch in epochs):
        return None
    read, due = sum(len(epoch.indices) for epoch in epochs), epochs[0].due
    if single and single.job.args == run.job.args and (alone := single.traces[0].facts.epochs):
        due = max(due, len(alone[0].indices))
    last_batches = sum(len(epoch.indices) / epoch.batches for epoch in epochs)  # which may be dropped
    if read + last_batches >= 0.9 * due:
        return None
    message = f"In one epoch, the ranks together read {read} of {due} samples."
    remedy = (
        "Split the data once: not by hand and by a sampler, nor by a sampler and by a framework. A sampler's "
        "`num_replicas` must be the world size."
    )
    return Finding("samples", "samples-missed", message, remedy, epochs[0].first_step)


def _uneven(run: Run, epochs: list[Epoch], report: Report) -> Finding | None:
    lengths = [epoch.batches for epoch in epochs]
    if len(set(lengths)) < 2 or not all(epoch.whole for epoch in epochs) or "uneven inputs" in run.flags:
        return None
    most, least = (f"{pick(lengths)} on rank {lengths.index(pick(lengths))}" for pick in (max, min))
    text = f"epoch's batches number {most} and {least}"
    if not epochs[0].read_out:
        report.notes.append(f"an {text}; the script must stop all ranks at the same step")
        return None
    message = (
        f"An {text}, and the loop at {epochs[0].read_out} takes them all, so the ranks fall out of step."
    )
    remedy = "Pad or trim the ranks' parts to one length, as DistributedSampler does, or train under `model.join()`."
    return Finding("samples", "uneven-batches", message, remedy, min(lengths) + 1)
