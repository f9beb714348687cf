"""`samestep diff`: where two runs part, from what their folders hold."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from samestep.checkpoint.manifest import CHECKPOINTS, Damaged, Manifest, complete, read_manifest
from samestep.checkpoint.saved import read_tensor
from samestep.config.file import read_config
from samestep.config.flags import Settings, TrainConfig
from samestep.config.recipe import OPTIONAL, recipe_of
from samestep.errors import UsageError
from samestep.report.metrics import read_metrics, read_summary
from samestep.run.run_folder import CONFIG

FORMAT = 1
NOT_BITS = {"format", "exchange_ms", "tokens_per_second", "mfu"}
LAYOUT = ("ranks", "tp", "zero", "recompute", "shared_memory")

Changes = dict[str, tuple[Any, Any]]  # name -> its value in each run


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


class _Run:
    def __init__(self, folder: Path) -> None:
        self.notes: list[str] = []
        self.rows = {row["step"]: row for row in read_metrics(folder, self.notes.append)}
        self.manifests: dict[int, Manifest] = {}
        for path in complete(folder / CHECKPOINTS):
            try:
                manifest = read_manifest(path)
                self.manifests[manifest["step"]] = manifest
            except Damaged as error:
                self.notes.append(f"{path} is damaged ({error})")
        self.step = max([0, *self.rows, *self.manifests])
        summary = read_summary(folder) or {}
        # A run that was resumed and then killed still has the summary of its earlier stop.
        self.weights_sha256 = summary.get("weights_sha256") if summary.get("step") == self.step else None
        self.settings: Settings = {}
        try:
            self.settings = read_config(folder / CONFIG)
        except UsageError as error:
            self.notes.append(str(error))
        newest = self.manifests[max(self.manifests)].contents if self.manifests else {}
        sources = [summary, newest] if self.weights_sha256 else [newest, summary]
        self.recipe: Settings
        self.platform: Settings
        self.recipe, self.platform = (
            next((each[key] for each in sources if isinstance(each.get(key), dict)), {})
            for key in ("recipe", "platform")
        )
        if not self.recipe and self.settings:
            self.recipe = recipe_of(TrainConfig.of(self.settings))
        self.layout = {name: summary.get(name, self.settings.get(name)) for name in LAYOUT}
        self.notes += [
            f"{folder} does not record its {what}"
            for what, known in (("recipe", self.recipe), ("platform", self.platform))
            if not known
        ]


def _changes(first: dict[str, Any], second: dict[str, Any]) -> Changes:
    first, second = ({**dict.fromkeys(OPTIONAL, "unset"), **each} for each in (first, second))
    pairs = {name: (value, second.get(name)) for name, value in first.items()}
    return {name: pair for name, pair in pairs.items() if None not in pair and pair[0] != pair[1]}


def _parting(first: _Run, second: _Run) -> Parting | None:
    # Validation follows the output flags, and covers more text at a run's last step.
    alike = all(first.settings.get(name) == second.settings.get(name) for name in ("eval_batches", "steps"))
    for step in sorted(first.rows.keys() & second.rows.keys()):
        a, b = first.rows[step], second.rows[step]
        ignored = NOT_BITS | ({"hash"} if alike and first.settings else {"hash", "val_loss"})
        names = [name for name in a if name in b and name not in ignored]
        if columns := {name: (a[name], b[name]) for name in names if repr(a[name]) != repr(b[name])}:
            return Parting(step, columns)
    return None


def _hash_step(first: _Run, second: _Run) -> int | None:
    ours, theirs = (
        {step: row["hash"] for step, row in run.rows.items() if "hash" in row} for run in (first, second)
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


def _intact(manifest: Manifest, notes: list[str]) -> bool:
    try:
        manifest.check_files()
    except Damaged as error:
        notes.append(f"{manifest.path} is damaged ({error})")
        return False
    return True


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
    first, second = _Run(first_folder), _Run(second_folder)
    diff = Diff(
        runs=(str(first_folder), str(second_folder)),
        steps=(first.step, second.step),
        recipe=_changes(first.recipe, second.recipe),
        platform=_changes(first.platform, second.platform),
        layout=_changes(first.layout, second.layout),
        metrics=_parting(first, second),
        weights_sha256=(first.weights_sha256, second.weights_sha256),
        hash_step=_hash_step(first, second),
        notes=first.notes + second.notes,
    )
    for step in sorted(first.manifests.keys() & second.manifests.keys()):
        pair = first.manifests[step], second.manifests[step]
        if all(_intact(manifest, diff.notes) for manifest in pair):
            diff.tensor = _tensor_gap(*pair)
            if diff.tensor:
                break
            diff.equal_checkpoints.append(step)
    diff.verdict, diff.reason = _conclude(diff)
    return diff
