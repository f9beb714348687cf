"""Choose the single process to compare with, go through the steps, and report."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from samestep.check import replicas, sketches
from samestep.check.record import Run
from samestep.check.reference import feeding, gradients, schedule, weights
from samestep.check.reference.pair import Excuse, Pair
from samestep.check.result import Finding, Report, count

AGAINST_SINGLE = ("gradients", "schedule", "weights")
Start = Callable[..., Run]  # runs a job, with the changes given as keywords

_FED = "the single process was fed the ranks' own samples"
_CONSTANT_DIVISOR = (
    "the loss is a sum, or is divided by a constant, which was taken to be the batch size of one rank; if it "
    "is not, pass --reference with arguments that give the single process the same global batch"
)
_UNFAITHFUL = (
    "the script's result depends on the size or the order of its batch, so the ranks' samples cannot be fed "
    "to the single process; pass --reference with arguments that give it the same global batch"
)


@dataclass
class _Comparison:
    pair: Pair
    matched: dict[str, int]  # steps, for gradients and for weights
    end: Finding | str | None = None  # what stopped it
    note: str = ""


def judge(run: Run, single: Run, report: Report, start: Start) -> None:
    own = Pair(run, single)
    if any(finding.check in ("replicas", "reduction") for finding in report.findings):
        reason: str | None = "the ranks disagree with each other"
    else:
        reason = _other_model(run, single)
    if reason:
        schedule.check(own, own, report)
        return report.skip(reason, "gradients", "weights")

    result = _compare(own)
    # Ranks that split a model's tensors share their samples, so there is nothing to join.
    if isinstance(result.end, Excuse) and "tensor parallel" not in run.flags:
        result = _with_the_ranks_samples(result, start)
    if isinstance(result.end, Excuse) and not result.matched["gradients"]:
        result.end = gradients.rough_factor(own) or result.end
    schedule.check(result.pair, own, report)
    _report(result, report, start)


def _other_model(run: Run, single: Run) -> str | None:
    ours, theirs = run.traces[0].facts.start, single.traces[0].facts.start
    shared = ours.keys() & theirs.keys()
    if not shared or any(ours[name].size != theirs[name].size for name in shared):
        return "the single process has another model"
    if found := replicas.differing([ours, theirs]):
        return f"the single process starts from other weights ({found[0][0]}); use one seed for both"
    return None


def _compare(pair: Pair) -> _Comparison:
    result = _Comparison(pair, {"gradients": 0, "weights": 0})
    parting = schedule.first_difference(pair)
    for index in range(pair.steps):
        if end := gradients.compare(pair, index):
            return replace(result, end=end)
        result.matched["gradients"] += bool(pair.gradients(index))
        if parting and parting.index == index:
            return replace(result, end="the optimizer's settings differ")
        if end := weights.compare(pair, index):
            return replace(result, end=end)
        result.matched["weights"] += 1
    return result


def _with_the_ranks_samples(unfed: _Comparison, start: Start) -> _Comparison:
    """Compare with a single process that is fed the ranks' samples. Returns `unfed` if feeding fails."""
    own, feed = unfed.pair, feeding.plan(unfed.pair)
    if feed is None:
        return unfed

    def attempt(loss_divisor: int, note: str) -> _Comparison:
        fed = start(own.single.job, feed=replace(feed, loss_divisor=loss_divisor))
        if not fed.steps or _other_model(own.run, fed):
            return unfed
        result = replace(_compare(Pair(own.run, fed)), note=note)
        ours, theirs = result.pair.samples(0)
        behind = len(ours) != len(theirs) or result.matched["weights"] < unfed.matched["weights"]
        return unfed if isinstance(result.end, Excuse) and behind else result

    result = attempt(1, _FED)
    if not isinstance(result.end, Finding):
        return result
    response = feeding.response(own, start(own.single.job, feed=feeding.control(feed, own.single), steps=1))
    if response == feed.growth > 1:
        result = attempt(response, f"{_FED}; {_CONSTANT_DIVISOR}")
    if response not in (1, feed.growth) or _may_be_a_stale_count(result):
        return replace(unfed, end=Excuse(_UNFAITHFUL))
    return result


def _may_be_a_stale_count(result: _Comparison) -> bool:
    """A count of targets that feeding did not reach gives a factor too, but not one made of the rank count."""
    end, single = result.end, result.pair.single
    if not isinstance(end, Finding) or end.code != "gradient-factor" or not single.job.feed:
        return False
    if single.traces[0].facts.fed_steps and single.job.feed.loss_divisor == 1:
        return False  # a loader gave it everything
    powers = [result.pair.ranks**power for power in (-2, -1, 1, 2)]
    return not any(math.isclose(end.ratio or 0, power, rel_tol=0.02) for power in powers)


def _report(result: _Comparison, report: Report, start: Start) -> None:
    end, single = result.end, result.pair.single
    reason = "" if end is None else str(end)
    if isinstance(end, Finding):
        controlled = single.job.feed and end.step == 1  # the control has repeated that step
        if (
            end.ratio is not None
            or controlled
            or _repeats(single, start(single.job, steps=end.step), end.step or 1)
        ):
            report.fail(end)
            reason = f"the {end.check} differ"
        else:
            reason = "the single process does not repeat its own results; seed every generator"
            report.doubt(reason)
    if not result.pair.gradients(0):
        report.skip("no reduced gradient could be read, so only the weights are compared", "gradients")
    for name, steps in result.matched.items():
        if steps:
            then = reason and f"; then {reason}"
            report.passed(name, f"match the single process for {count(steps, 'step')}{then}")
    report.skip(reason, *result.matched)
    if result.note and (isinstance(end, Finding) or any(result.matched.values())):
        report.notes.append(result.note)


def _repeats(a: Run, b: Run, steps: int) -> bool:
    """Did two runs of the single process agree up to this step?"""
    if b.steps < steps:
        return False
    # Gradients too, since Adam's first step sees only their signs.
    first, second = (sketches.local_sum(run.at(steps - 1)) for run in (a, b))
    if sketches.size(sketches.minus(first, second)) > 1e-3 * sketches.size(first):
        return False
    return not replicas.differing([run.at(steps - 1)[0].stepped for run in (a, b)], a.traces[0].facts.start)
