"""The ranks and a single process side by side: what each did at a step, and whether they had the same task."""

import math
from dataclasses import dataclass

from samestep.check import replicas, samples, sketches
from samestep.check.record import Digests, Run, Step
from samestep.check.sketches import Sketches


@dataclass(frozen=True)
class Tolerance:
    """Relative errors. Wider than rounding, since an input that rounds to the other side of a ReLU jumps."""

    first: float  # gradients of step 1, where the weights are still equal
    later: float
    floor: float  # a tensor is measured against at least this share of the whole gradient
    factor: float  # what a plain factor may leave unexplained


FULL = Tolerance(first=5e-3, later=2e-2, floor=1e-2, factor=2e-3)
LOW = Tolerance(first=5e-2, later=0.25, floor=0.1, factor=3e-2)
ROUNDING = "what differs is within what rounding can grow to"


class Excuse(str):
    """An innocent reason for a difference: the two sides did not have the same task."""


class Pair:
    """In its results, "ours" is the ranks' and "theirs" the single process's."""

    def __init__(self, run: Run, single: Run) -> None:
        self.run, self.single = run, single
        self.ranks = len(run.traces)
        self.steps = min(run.steps, single.steps)
        self.constant = samples.constant_inputs(run)
        self.tolerance = LOW if "low precision" in run.flags | single.flags else FULL
        # What the steps compared so far have shown:
        self.drift = 0.0  # how far the last weights are apart, relative to the way they have come
        self.error = 0.0  # the largest in a gradient
        self.noise: set[str] = set()  # tensors whose gradient is rounding error, which Adam blows up

    def samples(self, index: int) -> tuple[list[int], list[int]]:
        return samples.of(self.run.at(index), self.constant), samples.of(self.single.at(index), self.constant)

    def gradients(self, index: int) -> list[tuple[Sketches, Sketches]]:
        """(ours, theirs): before clipping, which hides a factor, and as the optimizer got them."""
        steps, b = self.run.at(index), self.single.at(index)[0]
        a, pairs = steps[0], []
        if a.unclipped and b.unclipped and not replicas.unequal_gradients([step.unclipped for step in steps]):
            # A sum clipped at N times the limit, and divided by N afterwards, is sound.
            scale = b.clip_at / a.clip_at if 0 < a.clip_at < math.inf else 1.0
            ours = {name: scale * each.sketch for name, each in a.unclipped.items()}
            pairs.append((ours, sketches.of(b.unclipped)))
        if a.grads and b.grads and not replicas.unequal_gradients([step.grads for step in steps]):
            pairs.append((sketches.of(a.grads), sketches.of(b.grads)))
        return pairs

    def weights(self, index: int) -> tuple[Digests, Digests]:
        steps, other = self.run.at(index), self.single.at(index)[0]
        agree = not replicas.differing([step.stepped for step in steps], self.run.traces[0].facts.start)
        if (other.last or steps[0].last) and agree:  # at its end, a script may load its best weights
            return steps[0].stepped, other.stepped
        return steps[0].settled, other.settled

    def moves(self, index: int) -> tuple[Sketches, Sketches]:
        """How the weights have changed since the start."""
        start = self.run.traces[0].facts.start
        ours, theirs = self.weights(index)
        names = [name for name in ours if name in theirs and name not in self.noise]
        a, b = ({name: side[name].sketch - start[name].sketch for name in names} for side in (ours, theirs))
        return a, b

    def weights_apart(self, index: int) -> float:
        ours, theirs = self.moves(index)
        return sketches.size(sketches.minus(ours, theirs)) / (sketches.size(theirs) or 1e-30)

    def rate_cancels_factor(self, index: int) -> bool:
        """SGD on summed gradients with a learning rate divided by the ranks is sound."""
        a, b = self.run.at(index)[0], self.single.at(index)[0]
        factor, rest = sketches.fit(sketches.of(a.grads), sketches.of(b.grads))
        lr = [max(step.settings.get("lr") or [0.0]) for step in (a, b)]
        plain = rest < self.tolerance.later and abs(factor - 1) > 0.1
        cancels = plain and math.isclose(lr[0] * factor, lr[1], rel_tol=0.02)
        return cancels and self.weights_apart(index) < self.tolerance.later

    def excuse(self, index: int) -> Excuse | None:
        reasons = [self._other_samples(index), self._randomness(index), self._batch_norm(index)]
        if self.single.job.feed:  # randomness may be why its samples look different
            reasons.insert(0, reasons[1])
        reason = next(filter(None, reasons), None)
        return Excuse(reason) if reason else None

    def _other_samples(self, index: int) -> str | None:
        ours, theirs = self.samples(index)
        if not ours or not theirs:
            return "the results differ, but the samples are unknown: no tensor was given to an nn.Module"
        if "tensor parallel" in self.run.flags and set(ours) == set(theirs):
            return None
        if len(ours) != len(theirs):
            return (
                f"the ranks train on {len(ours)} samples at step {index + 1} and the single process on "
                f"{len(theirs)}; pass --reference with arguments that give it the same global batch"
            )
        # The same items look different when each batch is padded to its longest.
        padded = _widths(self.run.at(index)) != _widths(self.single.at(index))
        if sorted(ours) != sorted(theirs) and not (padded and index < self.single.traces[0].facts.fed_steps):
            return f"the single process reads other samples at step {index + 1}"
        return None

    def _randomness(self, index: int) -> str | None:
        steps, other = self.run.at(index), self.single.at(index)[0]
        if self.single.job.feed:  # draws that were fed to it leave no trace
            differs = any(each.random for each in other.passes) or any(other.noise - s.noise for s in steps)
        else:
            differs = any(each.random for step in (*steps, other) for each in step.passes)
            differs |= set().union(*(step.noise for step in steps)) != other.noise
        reason = "the model or the loss draws random numbers, which depend on how the batch is split"
        return reason if differs else None

    def _batch_norm(self, index: int) -> str | None:
        steps, other = self.run.at(index), self.single.at(index)[0]
        kinds = batch_norms(steps)
        if not kinds:
            return None
        by_rank = [samples.batches(step, self.constant) for step in steps]
        ours = [batch for batches in by_rank for batch in batches]
        if kinds == {"sync"}:
            ours = [[sample for batch in call for sample in batch] for call in zip(*by_rank, strict=False)]
        parts = self.single.job.feed.batch_norm_parts if self.single.job.feed else 1
        theirs = [
            batch[start : start + size]
            for batch in samples.batches(other, self.constant)
            for size in [math.ceil(len(batch) / parts)]
            for start in range(0, len(batch), size)
        ]
        if len(kinds) == 1 and sorted(map(sorted, ours)) == sorted(map(sorted, theirs)):
            return None
        return "BatchNorm takes its statistics from each rank's own batch"


def batch_norms(steps: list[Step]) -> set[str]:
    return {kind for step in steps for each in step.passes for kind in each.batch_norms}


def _widths(steps: list[Step]) -> set[tuple[str, int]]:
    calls = [call for step in steps for each in step.passes for call in each.calls]
    return {(each.slot, each.width) for call in calls for each in call}
