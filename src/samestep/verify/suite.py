"""`samestep verify`: one recipe on one process, on other layouts, and beside two references."""

import importlib
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from samestep.errors import UsageError, retry
from samestep.mesh.launch import RankFailed, launch
from samestep.run.spec import RunSpec
from samestep.verify.causes import Finding, first_difference, ratio_of
from samestep.verify.config import Fault
from samestep.verify.layouts import BASELINE, BESIDE_DDP, Layout, candidates, fits, most_ranks
from samestep.verify.lockstep import tolerances
from samestep.verify.trial import Trial, run_rank

FORMAT = 1
LOSS_GATE = 0.02


@dataclass(frozen=True)
class Row:
    name: str
    kind: Literal["baseline", "repeat", "layout", "reference"]
    loss: float | None = None  # at the last step
    loss_gap: float | None = None  # |loss − baseline| / baseline
    weights_sha256: str | None = None
    transport: str | None = None
    exchange_ms: float | None = None
    errors: dict[str, float] | None = None  # a reference's largest, of each kind
    steps_in_fp32: list[int] | None = None  # that a reference repeated, since bf16 left them in doubt
    finding: Finding | None = None

    @property
    def loss_gate(self) -> bool | None:
        return None if self.loss_gap is None else self.loss_gap < LOSS_GATE


@dataclass
class Report:
    steps: int
    recipe: dict[str, Any]
    tolerances: dict[str, float]
    injected: Fault | None
    platform: dict[str, str | int] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    doubt: str | None = None  # why nothing can be concluded

    @property
    def verdict(self) -> str:
        return "cannot tell" if self.doubt else "failed" if any(r.finding for r in self.rows) else "passed"

    def to_json(self) -> dict[str, Any]:
        rows = [asdict(row) | {"loss_gate": row.loss_gate} for row in self.rows]
        return {"format": FORMAT, "verdict": self.verdict, **asdict(self), "rows": rows}


def _unsound(baseline: Trial) -> str | None:
    """Why equal bits would prove nothing, if so: broken runs agree too."""
    for record in baseline.records[1:]:
        loss, norm = record.row["loss"], record.row["grad_norm"]
        if not math.isfinite(loss + norm):
            return (
                f"the baseline's loss or gradient is not finite at step {record.step}. "
                "Try a lower --max-lr, a longer --warmup or --no-bf16"
            )
        if loss == 0 and "reward" not in record.row:  # a group's advantages add up to 0
            return f"the baseline's loss is zero at step {record.step}. Use a corpus with something to learn"
    if (baseline.records[0].hashes["weights"] == baseline.records[-1].hashes["weights"]).all():
        return "the baseline's weights never changed. Raise --max-lr or --stop-after"
    return None


class Suite:
    """With `every_layout` false, only the plan's own layout and the references are run."""

    def __init__(
        self, spec: RunSpec, steps: int, fault: Fault | None = None, every_layout: bool = True
    ) -> None:
        self.spec, self.steps, self.fault = spec, steps, fault
        self.report = Report(steps, spec.recipe, tolerances(spec), fault)
        self._signals: list[int] = []
        own, skipped = Layout.of(spec), self.report.not_checked
        offered = candidates(spec) if every_layout else [own, BESIDE_DDP]
        self.layouts = []
        for layout in dict.fromkeys([*offered, own]):
            if layout != own and not fits(spec, layout):
                skipped.append(f"{layout.flags}: it would not fit in memory")
            elif layout != BASELINE:
                self.layouts.append(layout)
        self._followed = set()
        for layout, name in ((BASELINE, "the plain loop"), (BESIDE_DDP, "DDP")):
            if not spec.config.tuning.is_supervised:
                skipped.append(f"{name}: it computes only the cross-entropy")
            elif layout.ranks > most_ranks(spec):
                skipped.append("several ranks and DDP: there is one GPU; --device cpu checks them on the CPU")
            elif fits(spec, layout, followed=True):
                self._followed.add(layout)
            else:
                skipped.append(f"{name}: it would not fit in memory beside samestep's run")
        if spec.micro_batches == 1:
            skipped.append("adding gradients across ranks: a step has one micro-batch; lower --micro-batch")
        if fault and spec.micro_batches == 1:
            raise UsageError(
                "--inject needs a step of at least two micro-batches; lower --micro-batch",
                retry(micro_batch=max(1, spec.micro_batch // 2)),
            )
        if fault and all(layout.dp == 1 for layout in self.layouts):
            raise UsageError("--inject needs two data-parallel ranks; use --device cpu or a smaller model")

    def run(self, show: Callable[[Row], None] = lambda row: None) -> Report:
        """`show` is given each row as soon as it is known."""
        report = self.report

        def add(*rows: Row) -> None:
            for row in rows:
                report.rows.append(row)
                show(row)

        baseline = self._trial(BASELINE, followed=False)
        report.platform, report.doubt = baseline.platform, _unsound(baseline)
        add(Row(BASELINE.flags, "baseline", baseline.loss, None, baseline.weights_sha256))
        if report.doubt:
            return report
        importlib.import_module("torch._dynamo")  # torch.optim and DDP need it: once here, not in each rank
        repeat, *references = self._compare(BASELINE, baseline)
        add(repeat)
        if repeat.finding:
            report.doubt = "the baseline does not repeat, so a difference between layouts would mean nothing"
            return report
        for layout in self.layouts:
            try:
                row, *reference = self._compare(layout, baseline)
            except RankFailed as error:
                if self._signals:
                    raise
                row, reference = (
                    Row(layout.flags, "layout", finding=Finding(None, "run", "crash", str(error))),
                    [],
                )
            add(row)
            references += reference
        add(*references)
        if not self.layouts:
            report.doubt = "no other layout fits this machine; try --device cpu or a smaller model"
        return report

    def _trial(self, layout: Layout, followed: bool) -> Trial:
        work = (layout.apply(self.spec), self.steps, self.fault, followed)
        trial = launch(run_rank, layout.ranks, *work, seen=self._signals)[0]
        assert trial
        return trial

    def _compare(self, layout: Layout, baseline: Trial) -> list[Row]:
        """The layout's row, and that of the reference that followed it, if one did."""
        trial = self._trial(layout, layout in self._followed)
        finding = first_difference(baseline.records, trial.records, trial.names, layout.dp)
        if not finding and trial.weights_sha256 != baseline.weights_sha256:
            message = "every shard agrees, but the whole tensors do not: they are joined wrongly"
            finding = Finding(self.steps, "weights", "gather", message)

        def losses(loss: float) -> tuple[float, float]:
            return loss, abs(ratio_of(loss, baseline.loss) - 1)

        alone = layout == BASELINE
        rows = [
            Row(
                f"{layout.flags}, again" if alone else layout.flags,
                "repeat" if alone else "layout",
                *losses(trial.loss),
                trial.weights_sha256,
                trial.transport,
                trial.exchange_ms if trial.transport else None,
                finding=finding,
            )
        ]
        if other := trial.agreement:
            name = "plain PyTorch loop" if alone else f"DistributedDataParallel, {layout.ranks} ranks"
            rows.append(
                Row(
                    name,
                    "reference",
                    *losses(other.loss),
                    transport=trial.transport,
                    errors=other.errors,
                    steps_in_fp32=other.steps_in_fp32,
                    finding=other.finding,
                )
            )
        return rows
