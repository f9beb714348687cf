"""Compare the ranks with a single process, step by step, for as long as the two are comparable.

Agreement needs no excuse. A difference is a fault only if nothing innocent explains it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from samestep.check import replicas, samples, sketches
from samestep.check.record import Digests, Run, Step
from samestep.check.result import Finding, Report, count
from samestep.check.sketches import Sketches, norm


@dataclass(frozen=True)
class _Tolerance:
    """Relative errors. Wider than rounding, since an input that rounds to the other side of a ReLU jumps."""

    first: float  # gradients of step 1, where the weights are still equal
    later: float
    floor: float  # a tensor is measured against at least this share of the whole gradient
    factor: float  # what a plain factor may leave unexplained


_FULL = _Tolerance(first=5e-3, later=2e-2, floor=1e-2, factor=2e-3)
_LOW = _Tolerance(first=5e-2, later=0.25, floor=0.1, factor=3e-2)
_ROUNDING = "what differs is within what rounding can grow to"


class Comparison:
    def __init__(self, run: Run, single: Run, report: Report, repeats: Callable[[int], bool]) -> None:
        """`repeats(n)` runs the single process again, and says whether its first n steps were the same."""
        self.run, self.single, self.report, self.repeats = run, single, report, repeats
        self.ranks = len(run.traces)
        self.steps = min(run.steps, single.steps)
        self.constant = samples.constant_inputs(run)
        self.tolerance = _LOW if "low precision" in run.flags | single.flags else _FULL
        self.drift = 0.0  # how far the last weights are apart, relative to the way they have come
        self.error = 0.0  # the largest in a gradient so far
        self.noise: set[str] = set()  # tensors whose gradient is rounding error, which Adam blows up

    def check(self) -> None:
        parts_at = self._check_schedule()
        ours, theirs = self.run.traces[0].facts.start, self.single.traces[0].facts.start
        if any(finding.check in ("replicas", "reduction") for finding in self.report.findings):
            self.report.skip("the ranks disagree with each other", "gradients", "weights")
        elif not ours.keys() & theirs.keys() or any(
            ours[n].size != theirs[n].size for n in ours if n in theirs
        ):
            self.report.skip("the single process has another model", "gradients", "weights")
        elif found := replicas.differing([ours, theirs]):
            reason = f"the single process starts from other weights ({found[0][0]}); use one seed for both"
            self.report.skip(reason, "gradients", "weights")
        else:
            self._check_steps(parts_at)

    def _sample_counts(self, index: int) -> tuple[int, int]:
        return len(samples.of(self.run.at(index), self.constant)), len(
            samples.of(self.single.at(index), self.constant)
        )

    def _check_schedule(self) -> int | None:
        """Returns the index of the first step whose settings differ."""
        if not any(step.settings.get("lr") for step in self.run.traces[0].steps):
            self.report.skip("the script has no torch.optim optimizer to read", "schedule")
            return None
        for index in range(self.steps):
            a, b = self.run.at(index)[0], self.single.at(index)[0]
            for key in a.settings:
                ours, theirs = a.settings[key], b.settings.get(key, [])
                if ours and theirs and not _close(ours, theirs):
                    if key == "lr" and self._same_update(index):
                        continue
                    self._settings_differ(index, key, ours, theirs)
                    return index
        self.report.passed("schedule", f"the single process's learning rate, for {count(self.steps, 'step')}")
        return None

    def _same_update(self, index: int) -> bool:
        """SGD on summed gradients with a learning rate divided by the ranks is sound."""
        a, b = self.run.at(index)[0], self.single.at(index)[0]
        factor, rest = sketches.fit(sketches.of(a.grads), sketches.of(b.grads))
        lr = [max(step.settings.get("lr") or [0.0]) for step in (a, b)]
        cancels = (
            rest < self.tolerance.later
            and abs(factor - 1) > 0.1
            and math.isclose(lr[0] * factor, lr[1], rel_tol=0.02)
        )
        return cancels and self._weights_apart(index) < self.tolerance.later

    def _settings_differ(self, index: int, key: str, ours: list[float], theirs: list[float]) -> None:
        x, y = next(
            ((x, y) for x, y in zip(ours[::-1], theirs[::-1], strict=False) if not _close([x], [y])),
            (ours[0], theirs[0]),
        )
        what = "learning rate" if key == "lr" else f"optimizer's {key}"
        text = f"{what} is {x:.6g} on {self.ranks} ranks and {y:.6g} in the single process"
        base_differs = not _close(*(sorted(set(run.at(index)[0].base_lr)) for run in (self.run, self.single)))
        counts = self._sample_counts(0)
        if counts[0] != counts[1] and "tensor parallel" not in self.run.flags:
            # Rates are scaled with the batch on purpose, and a schedule may count epochs.
            reason = (
                f"the {text} at step {index + 1}, and the global batch differs too; pass --reference to make "
                "it equal"
            )
            (self.report.doubt if base_differs else self.report.skip)(reason, "schedule")
        elif base_differs or key != "lr":
            remedy = "At a fixed global batch, do not scale the optimizer's settings by the number of ranks."
            code = "learning-rate-differs" if key == "lr" else "settings-differ"
            self.report.fail(
                Finding("schedule", code, f"The {text}.", remedy, index + 1, ratio=x / y if y else None)
            )
        else:
            remedy = (
                "Advance the schedule once for each optimizer step, and keep its length free of the number "
                "of ranks."
            )
            self.report.fail(Finding("schedule", "schedule-differs", f"The {text}.", remedy, index + 1))

    def _check_steps(self, parts_at: int | None) -> None:
        compared = {"gradients": 0, "weights": 0}
        reason = ""
        for index in range(self.steps):
            result = self._compare_gradients(index)
            if result is None:
                compared["gradients"] += bool(self._gradient_pairs(index))
                if index == parts_at:
                    result = "the optimizer's settings differ"
                elif (result := self._compare_weights(index)) is None:
                    compared["weights"] += 1
            if isinstance(result, Finding):
                if result.ratio is not None or self.repeats(index + 1):
                    self.report.fail(result)
                    reason = f"the {result.check} differ"
                else:
                    reason = "the single process does not repeat its own results; seed every generator"
                    self.report.doubt(reason)
                break
            if result is not None:
                reason = result
                break
        if not self._gradient_pairs(0):
            self.report.skip(
                "no reduced gradient could be read, so only the weights are compared", "gradients"
            )
        for name, steps in compared.items():
            if steps:
                self.report.passed(
                    name,
                    f"match the single process for {count(steps, 'step')}" + (reason and f"; then {reason}"),
                )
        self.report.skip(reason, *compared)

    def _gradient_pairs(self, index: int) -> list[tuple[Sketches, Sketches]]:
        """(ours, theirs): before clipping, which hides a factor, and as the optimizer got them."""
        steps, b = self.run.at(index), self.single.at(index)[0]
        a, pairs = steps[0], []
        if a.unclipped and b.unclipped and not replicas.unequal_gradients([step.unclipped for step in steps]):
            # A sum clipped at N times the limit, and divided by N afterwards, is sound.
            scale = b.clip_at / a.clip_at if 0 < a.clip_at < math.inf else 1.0
            pairs.append(
                ({name: scale * each.sketch for name, each in a.unclipped.items()}, sketches.of(b.unclipped))
            )
        if a.grads and b.grads and not replicas.unequal_gradients([step.grads for step in steps]):
            pairs.append((sketches.of(a.grads), sketches.of(b.grads)))
        return pairs

    def _compare_gradients(self, index: int) -> Finding | str | None:
        tolerance, before = self.tolerance, self.error
        own = sketches.local_sum(self.single.at(index)) or sketches.of(self.single.at(index)[0].grads)
        whole = sketches.size(own)
        self.noise |= {name for name, values in own.items() if norm(values) < 0.1 * tolerance.floor * whole}
        for ours, theirs in self._gradient_pairs(index):
            whole = sketches.size(theirs)
            if not math.isfinite(whole):
                return "the single process's gradients are not finite"
            gaps = sketches.minus(ours, theirs)
            errors = {
                name: norm(gap) / (max(norm(theirs.get(name, 0.0)), tolerance.floor * whole) or 1.0)
                for name, gap in gaps.items()
            }
            worst = max(errors, key=errors.__getitem__)
            self.error = max(self.error, errors[worst])
            if errors[worst] <= (tolerance.later if index else tolerance.first):
                continue
            if self._same_update(index):
                self.error = before
                continue
            factor, rest = sketches.fit(ours, theirs)
            if rest < tolerance.factor and abs(factor - 1) > max(tolerance.first, 10 * before, 10 * rest):
                return self._factor(index, factor, max(ours, key=lambda name: norm(ours[name])))
            if excuse := self._excuse(index):
                return (self._rough_factor() if index == 0 else None) or excuse
            if errors[worst] < 10 * max(before, self.drift) or self._may_be_a_jump(
                index, errors, ours, theirs
            ):
                return _ROUNDING
            return self._gradients_differ(index, worst, errors[worst], ours, theirs)
        return None

    def _may_be_a_jump(self, index: int, errors: dict[str, float], ours: Sketches, theirs: Sketches) -> bool:
        """Could rounding have flipped a ReLU or a maximum? That leaves the layers after it alone."""
        worst = max(errors, key=errors.__getitem__)
        if _own_factor(worst, ours, theirs, self.tolerance) is not None:
            return False
        if self.tolerance is _LOW:
            return index > 0  # once the weights differ, flips are everywhere
        spared = any(errors[name] < self.tolerance.first / 50 for name in errors.keys() - self.noise)
        return spared and (index > 0 or errors[worst] < 10 * self.tolerance.first)

    def _excuse(self, index: int) -> str | None:
        """An innocent reason for a difference at this step."""
        steps, other = self.run.at(index), self.single.at(index)
        ours, theirs = samples.of(steps, self.constant), samples.of(other, self.constant)
        if not ours or not theirs:
            return "the results differ, but the samples are unknown: no tensor was given to an nn.Module"
        passes = [each for step in steps + other for each in step.passes]
        shared = "tensor parallel" in self.run.flags and set(ours) == set(theirs)
        if len(ours) != len(theirs) and not shared:
            return (
                f"the ranks train on {len(ours)} samples at step {index + 1} and the single process on "
                f"{len(theirs)}; pass --reference with arguments that give it the same global batch"
            )
        if sorted(ours) != sorted(theirs) and not shared:
            return f"the single process reads other samples at step {index + 1}"
        noise = set().union(*(step.noise for step in steps))
        if any(each.random for each in passes) or noise != other[0].noise:
            return "the model or the loss draws random numbers, which depend on how the batch is split"
        cuts = [
            sorted(sorted(batch) for step in side for batch in samples.batches(step, self.constant))
            for side in (steps, other)
        ]
        if any(each.batch_norm for each in passes) and cuts[0] != cuts[1]:
            return "BatchNorm takes its statistics from each rank's own batch"
        return None

    def _factor(self, index: int, factor: float, tensor: str | None, about: bool = False) -> Finding:
        close = 0.2 if about else 0.02
        if math.isclose(factor, self.ranks, rel_tol=close):
            remedy = (
                "The ranks' gradients are added where they should be averaged: divide by the world size "
                "after all_reduce, or divide the loss by the global count of samples."
            )
        elif math.isclose(factor, 1 / self.ranks, rel_tol=close):
            remedy = (
                "They are divided by the world size once too often. DistributedDataParallel already "
                "averages, so multiply a summed loss, or one divided by the global count, by the world size."
            )
        else:
            remedy = (
                "Check what the loss is divided by: the micro-batches of a step, the world size, the count "
                "of targets."
            )
        message = (
            f"The gradients are {'about ' * about}{factor:.{2 if about else 4}g} times the single process's."
        )
        if self.run.at(index)[0].unclipped:
            message += " That is before clipping, which may hide it."
        return Finding("gradients", "gradient-factor", message, remedy, index + 1, tensor, factor)

    def _rough_factor(self) -> Finding | None:
        """A factor of N between unlike batches, if loss and norm both show it three times."""
        if self.steps < 3:
            return None
        ratios = []
        for index in range(3):
            sides = self.run.at(index), self.single.at(index)
            losses, pairs = [_weighted_loss(side) for side in sides], self._gradient_pairs(index)
            counts = self._sample_counts(index)
            means = all(each.mean for side in sides for step in side for each in step.passes)
            if not all(losses) or not pairs or not all(counts) or (counts[0] != counts[1] and not means):
                return None
            ratios.append((losses[0] / losses[1], sketches.size(pairs[0][0]) / sketches.size(pairs[0][1])))
        least = 0.67 * min(1.0, math.sqrt(counts[1] / counts[0]))  # a larger batch averages noise away
        for factor in (self.ranks, 1 / self.ranks):
            if all(abs(loss / factor - 1) < 0.15 and least < size / factor < 1.5 for loss, size in ratios):
                return self._factor(0, ratios[0][0], None, about=True)
        return None

    def _gradients_differ(
        self, index: int, name: str, error: float, ours: Sketches, theirs: Sketches
    ) -> Finding:
        steps = self.run.at(index)
        message = (
            f"On the same samples and weights, the gradient is {error:.1%} away from the single process's."
        )
        if (ratio := _own_factor(name, ours, theirs, self.tolerance)) is not None:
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
                "also that labels are split like inputs, and any term that mixes the samples of a batch."
            )
        return Finding("gradients", "gradients-differ", message, remedy, index + 1, name, ratio)

    def _weights(self, index: int) -> tuple[Digests, Digests]:
        steps, other = self.run.at(index), self.single.at(index)[0]
        # At its end, a script may load its best weights.
        if (other.last or steps[0].last) and not replicas.differing(
            [step.stepped for step in steps], self.run.traces[0].facts.start
        ):
            return steps[0].stepped, other.stepped
        return steps[0].settled, other.settled

    def _moves(self, index: int) -> tuple[Sketches, Sketches]:
        start = self.run.traces[0].facts.start
        ours, theirs = self._weights(index)
        names = [name for name in ours if name in theirs and name not in self.noise]
        a, b = ({name: side[name].sketch - start[name].sketch for name in names} for side in (ours, theirs))
        return a, b

    def _weights_apart(self, index: int) -> float:
        ours, theirs = self._moves(index)
        return sketches.size(sketches.minus(ours, theirs)) / (sketches.size(theirs) or 1e-30)

    def _compare_weights(self, index: int) -> Finding | str | None:
        start = self.run.traces[0].facts.start
        ours, theirs = self._weights(index)
        moves = self._moves(index)
        self.drift = self._weights_apart(index)
        allowed = max(self.tolerance.later, 5 * self.error)
        apart = []
        for name in moves[0]:
            # Adam turns rounding in a near-zero gradient into a full step, so most elements must differ.
            a, b, origin = ours[name].picks, theirs[name].picks, start[name].picks
            moved = np.maximum(abs(a - origin), abs(b - origin))
            off = abs(a - b) > allowed * moved + 2 * (index + 1) * ours[name].eps * abs(origin)
            if off.sum() > max(0.6 * np.count_nonzero(moved), 0 if len(off) < 8 else 3):
                apart.append(name)
        if not apart:
            return None
        name = apart[0]
        factor, rest = sketches.fit(*moves)
        plain = rest < self.tolerance.factor and abs(factor - 1) > allowed
        if not plain and (excuse := self._excuse(index)):
            return excuse
        step = self.run.at(index)[0]
        # Muon and its kin also turn rounding into direction, but they keep an update's length.
        lengths = [abs(norm(moves[0][each]) / (norm(moves[1][each]) or 1e-30) - 1) for each in apart]
        known = self._gradient_pairs(index)
        if not plain and (
            (not step.elementwise and known and max(lengths) < 0.25)
            or (index and self.error > self.tolerance.factor)
        ):
            return _ROUNDING
        if plain:
            message = f"The weights have moved {factor:.4g} times as far as the single process's."
        else:
            message = (
                f"The weights part from the single process's, in {len(apart)} of "
                f"{count(len(ours), 'tensor')}."
            )
        if known:
            remedy = (
                "The gradients match, so look at the update: the optimizer's state, and code that edits "
                "weights."
            )
        else:
            remedy = (
                "Average the gradients of all ranks before the update, and keep the step size free of their "
                "number."
            )
        return Finding(
            "weights", "weights-differ", message, remedy, index + 1, name, factor if plain else None
        )


def _own_factor(name: str, ours: Sketches, theirs: Sketches, tolerance: _Tolerance) -> float | None:
    """The factor between one tensor's gradients. Any two tiny tensors may happen to be parallel."""
    if name not in ours or name not in theirs or np.count_nonzero(ours[name]) <= 8:
        return None
    factor, rest = sketches.fit({name: ours[name]}, {name: theirs[name]})
    return factor if rest < tolerance.factor else None


def _close(a: list[float], b: list[float]) -> bool:
    return len(a) == len(b) and all(math.isclose(x, y, rel_tol=1e-5) for x, y in zip(a, b, strict=True))


def _weighted_loss(steps: list[Step]) -> float:
    """The loss whose gradient the optimizer got, or 0 if that is not known."""
    losses = [each.loss for step in steps for each in step.passes]
    factor = replicas.reduction_factor(steps)
    return 0.0 if factor is None or None in losses else factor * sum(filter(None, losses))
