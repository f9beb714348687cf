"""`samestep diff`: where two runs part, from what their folders hold."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from samestep.checkpoint.manifest import Manifest
from samestep.checkpoint.saved import read_tensor
from samestep.config.flags import Settings, with_role
from samestep.config.recipe import Changes, changes
from samestep.run.stored import StoredRun

FORMAT = 1
NOT_BITS = {"format", "exchange_ms", "tokens_per_second", "mfu"}


@dataclass(frozen=True)
class Parting:
    step: int
    columns: Changes


@dataclass(frozen=True)
class TensorGap:
    """The first tensor that differs, in the earliest checkpoint that both runs have and that differs."""

    step: int
    kind: str  # "weights", or a kind of optimizer state
    name: str
    shapes: tuple[list[int] | None, list[int] | None]  # None where a run has no such tensor
    relative: float | None  # ‖a − b‖ / ‖a‖
    largest: float | None  # max |a − b|
    differing: int  # tensors of this kind
    tensors: int


@dataclass
class Diff:
    runs: tuple[str, str]
    steps: tuple[int, int]
    recipe: Changes
    platform: Changes
    layout: Changes
    metrics: Parting | None
    weights_sha256: tuple[str | None, str | None]
    hash_step: int | None  # the first whose running hash differs
    tensor: TensorGap | None = None
    equal_checkpoints: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    verdict: str = "cannot tell"
    reason: str = ""

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}


def _layout(run: StoredRun) -> Settings:
    settings = run.config_if_any.settings | run.summary  # only the summary knows how many ranks were chosen
    return {name: settings[name] for name in with_role("layout") if name in settings}


def _parting(first: StoredRun, second: StoredRun) -> Parting | None:
    """Find the first step whose logged numbers differ."""
    # Validation follows the output flags, and covers more text at a run's last step.
    settings, other = first.config_if_any.settings, second.config_if_any.settings
    validated_alike = settings and all(
        settings.get(name) == other.get(name) for name in ("eval_batches", "steps")
    )
    ours, theirs = ({row["step"]: row for row in run.rows} for run in (first, second))
    for step in sorted(ours.keys() & theirs.keys()):
        a, b = ours[step], theirs[step]
        names = [name for name in a if name in b and name not in (*NOT_BITS, "hash")]
        if not validated_alike:
            names = [name for name in names if not name.startswith("val_")]
        if columns := {name: (a[name], b[name]) for name in names if repr(a[name]) != repr(b[name])}:
            return Parting(step, columns)
    return None


def _hash_step(first: StoredRun, second: StoredRun) -> int | None:
    ours, theirs = (
        {row["step"]: row["hash"] for row in run.rows if "hash" in row} for run in (first, second)
    )
    if 1 not in ours or 1 not in theirs:
        return None  # each hash follows from the last, so chains that began at different steps never agree
    return min((step for step in ours.keys() & theirs.keys() if ours[step] != theirs[step]), default=None)


def _tensor_gap(first: Manifest, second: Manifest) -> TensorGap | None:
    """Reads one pair of tensors at a time."""
    held = [{key[:2] for key in manifest.index()} for manifest in (first, second)]
    everything = held[0] | held[1]
    for kind in sorted({kind for kind, _ in everything}, key=lambda kind: (kind != "weights", kind)):
        names = [name for name in first["tensors"] | second["tensors"] if (kind, name) in everything]
        gaps = []
        for name in names:
            a, b = (
                read_tensor(manifest, kind, name) if (kind, name) in own else None
                for manifest, own in zip((first, second), held, strict=True)
            )
            shapes = (None if a is None else list(a.shape), None if b is None else list(b.shape))
            if a is None or b is None or a.shape != b.shape:
                gaps.append((name, shapes, math.nan, math.nan))
            elif not torch.equal(a.view(torch.int32), b.view(torch.int32)):
                gap, size = a - b, torch.linalg.vector_norm(a, dtype=torch.float64)
                relative = torch.linalg.vector_norm(gap, dtype=torch.float64) / size
                gaps.append((name, shapes, relative.item(), gap.abs().max().item()))
        if gaps:
            name, shapes, *figures = gaps[0]
            distance, largest = (figure if math.isfinite(figure) else None for figure in figures)
            return TensorGap(first["step"], kind, name, shapes, distance, largest, len(gaps), len(names))
    return None


def _conclude(diff: Diff) -> tuple[str, str]:
    (steps, other_steps), (digest, other_digest) = diff.steps, diff.weights_sha256
    hashed = steps == other_steps and digest and other_digest
    parted = min(filter(None, (diff.metrics.step if diff.metrics else None, diff.hash_step)), default=None)
    if parted and not (diff.tensor and diff.tensor.step < parted):
        return "different", f"the runs part at step {parted}"
    if diff.tensor:
        return "different", f"the runs have parted by step {diff.tensor.step}"
    if hashed and digest != other_digest:
        return "different", "the final weights differ"
    if not min(diff.steps):
        return "cannot tell", "a run has taken no step yet"
    if steps != other_steps:
        return "cannot tell", (
            f"nothing differs up to step {min(diff.steps)}, where one run ends. Continue it with "
            f"--resume --stop-after {max(diff.steps)}"
        )
    if hashed or steps in diff.equal_checkpoints:
        return "same", f"the same metrics and weights, bit for bit, after {steps} steps"
    return "cannot tell", (
        f"the metrics agree, but a run has neither a summary nor an intact checkpoint of step {steps}. "
        "Finish it with --resume"
    )


def compare(first_folder: Path, second_folder: Path) -> Diff:
    notes: list[str] = []
    first, second = StoredRun(first_folder, notes.append), StoredRun(second_folder, notes.append)
    diff = Diff(
        runs=(str(first_folder), str(second_folder)),
        steps=(first.step, second.step),
        recipe=changes(first.recipe, second.recipe),
        platform=changes(first.platform, second.platform),
        layout=changes(_layout(first), _layout(second)),
        metrics=_parting(first, second),
        weights_sha256=(
            first.final_summary.get("weights_sha256"),
            second.final_summary.get("weights_sha256"),
        ),
        hash_step=_hash_step(first, second),
        notes=notes,
    )
    for run in (first, second):
        if not run.recipe or not run.platform:
            notes.append(f"{run.folder} does not record its {'platform' if run.recipe else 'recipe'}")
    for step in sorted(first.checkpoints.keys() & second.checkpoints.keys()):
        ours, theirs = first.intact(step), second.intact(step)
        if ours and theirs:
            diff.tensor = _tensor_gap(ours, theirs)
            if diff.tensor:
                break
            diff.equal_checkpoints.append(step)
    diff.verdict, diff.reason = _conclude(diff)
    return diff
