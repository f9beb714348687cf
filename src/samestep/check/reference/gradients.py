"""Are the ranks' reduced gradients the single process's, and if not, why not?"""

import math

import numpy as np

from samestep.check import replicas, sketches
from samestep.check.record import Step
from samestep.check.reference.pair import LOW, ROUNDING, Pair, Tolerance
from samestep.check.result import Finding
from samestep.check.sketches import Sketches, norm


def compare(pair: Pair, index: int) -> Finding | str | None:
    """None if they match at this step. A string says why a difference is no fault."""
    tolerance, before = pair.tolerance, pair.error
    own = sketches.local_sum(pair.single.at(index)) or sketches.of(pair.single.at(index)[0].grads)
    whole = sketches.size(own)
    pair.noise |= {name for name, values in own.items() if norm(values) < 0.1 * tolerance.floor * whole}
    for ours, theirs in pair.gradients(index):
        whole = sketches.size(theirs)
        if not math.isfinite(whole):
            return "the single process's gradients are not finite"
        gaps = sketches.minus(ours, theirs)
        errors = {
            name: norm(gap) / (max(norm(theirs.get(name, 0.0)), tolerance.floor * whole) or 1.0)
            for name, gap in gaps.items()
        }
        worst = max(errors, key=errors.__getitem__)
        pair.error = max(pair.error, errors[worst])
        if errors[worst] <= (tolerance.later if index else tolerance.first):
            continue
        if pair.rate_cancels_factor(index):
            pair.error = before
            continue
        factor, rest = sketches.fit(ours, theirs)
        if rest < tolerance.factor and abs(factor - 1) > max(tolerance.first, 10 * before, 10 * rest):
            return _factor(pair, index, factor, max(ours, key=lambda name: norm(ours[name])))
        if excuse := pair.excuse(index):
            return excuse
        if errors[worst] < 10 * max(before, pair.drift) or _may_be_a_jump(pair, index, errors, ours, theirs):
            return ROUNDING
        return _gradients_differ(pair, index, worst, errors[worst], ours, theirs)
    return None


def _may_be_a_jump(
    pair: Pair, index: int, errors: dict[str, float], ours: Sketches, theirs: Sketches
) -> bool:
    """Could rounding have flipped a ReLU or a maximum? That leaves the layers after it alone."""
    worst = max(errors, key=errors.__getitem__)
    if _own_factor(worst, ours, theirs, pair.tolerance) is not None:
        return False
    if pair.tolerance is LOW:
        return index > 0  # once the weights differ, flips are everywhere
    spared = any(errors[name] < pair.tolerance.first / 50 for name in errors.keys() - pair.noise)
    return spared and (index > 0 or errors[worst] < 10 * pair.tolerance.first)


def _factor(pair: Pair, index: int, factor: float, tensor: str | None, about: bool = False) -> Finding:
    close = 0.2 if about else 0.02
    if math.isclose(factor, pair.ranks, rel_tol=close):
        remedy = (
            "The ranks' gradients are added where they should be averaged: divide by the world size "
            "after all_reduce, or divide the loss by the global count of samples."
        )
    elif math.isclose(factor, 1 / pair.ranks, rel_tol=close):
        remedy = (
            "They are divided by the world size once too often. DistributedDataParallel already "
            "averages, so multiply a summed loss, or one divided by the global count, by the world size."
        )
    else:
        remedy = (
            "Check what the loss is divided by: the micro-batches of a step, the world size, the count "
            "of targets."
        )
    message = f"The gradients are {'about ' if about else ''}{factor:.{2 if about else 4}g} times the single process's."
    if pair.run.at(index)[0].unclipped:
        message += " That is before clipping, which may hide it."
    return Finding("gradients", "gradient-factor", message, remedy, index + 1, tensor, factor)


def rough_factor(pair: Pair) -> Finding | None:
    """A factor of N between unlike batches, if loss and norm both show it three times."""
    if pair.steps < 3:
        return None
    ratios = []
    for index in range(3):
        sides = pair.run.at(index), pair.single.at(index)
        losses, pairs = [_weighted_loss(side) for side in sides], pair.gradients(index)
        counts = [len(side) for side in pair.samples(index)]
        means = all(each.mean for side in sides for step in side for each in step.passes)
        if not all(losses) or not pairs or not all(counts) or (counts[0] != counts[1] and not means):
            return None
        ratios.append((losses[0] / losses[1], sketches.size(pairs[0][0]) / sketches.size(pairs[0][1])))
    least = 0.67 * min(1.0, math.sqrt(counts[1] / counts[0]))  # a larger batch averages noise away
    for factor in (pair.ranks, 1 / pair.ranks):
        if all(abs(loss / factor - 1) < 0.15 and least < size / factor < 1.5 for loss, size in ratios):
            return _factor(pair, 0, ratios[0][0], None, about=True)
    return None


def _gradients_differ(
    pair: Pair, index: int, name: str, error: float, ours: Sketches, theirs: Sketches
) -> Finding:
    steps = pair.run.at(index)
    message = f"On the same samples and weights, the gradient is {error:.1%} away from the single process's."
    if (ratio := _own_factor(name, ours, theirs, pair.tolerance)) is not None:
        message = f"This gradient is {ratio:.4g} times the single process's, and others are not."
        remedy = (
            "Reduce and divide every gradient once: a tied weight may be in a list twice, and "
            "`dist.all_gather` passes no gradient back."
        )
    elif steps[0].unclipped and replicas.unequal_gradients([step.unclipped for step in steps]):
        remedy = "Each rank clips its own gradient. Reduce first, then clip."
    elif replicas.dropped_passes(steps):
        remedy = "Only the last micro-batches reach the optimizer. Call zero_grad once a step."
    elif steps[0].passes and steps[0].passes[0].local and replicas.reduction_factor(steps) is None:
        remedy = (
            "The reduced gradient does not weigh all ranks and micro-batches alike. All-reduce once, "
            "after the last backward pass."
        )
    else:
        remedy = (
            "The reduction is sound, so the loss depends on how the batch is split. If the number of "
            "targets varies, divide a summed loss by the global count, not by each rank's own. Check "
            "also that labels are split like inputs, that padding is masked, and any term that mixes the "
            "samples of a batch."
        )
    return Finding("gradients", "gradients-differ", message, remedy, index + 1, name, ratio)


def _own_factor(name: str, ours: Sketches, theirs: Sketches, tolerance: Tolerance) -> float | None:
    """The factor between one tensor's gradients. Any two tiny tensors may happen to be parallel."""
    if name not in ours or name not in theirs or np.count_nonzero(ours[name]) <= 8:
        return None
    factor, rest = sketches.fit({name: ours[name]}, {name: theirs[name]})
    return factor if rest < tolerance.factor else None


def _weighted_loss(steps: list[Step]) -> float:
    """The loss whose gradient the optimizer got, or 0 if that is not known."""
    losses = [each.loss for step in steps for each in step.passes]
    factor = replicas.reduction_factor(steps)
    return 0.0 if factor is None or None in losses else factor * sum(filter(None, losses))
