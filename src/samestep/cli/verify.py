"""`samestep verify`."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from samestep.cli import console
from samestep.cli.flags import Sources, parse_training
from samestep.cli.imports import permanent_imports
from samestep.cli.verdict import say_json
from samestep.config.file import Record
from samestep.errors import EXIT_STATUS, UsageError, instead, require
from samestep.verify.config import CLASSIC, Fault, steps_to_run

if TYPE_CHECKING:
    from samestep.verify.suite import Report, Row, Suite


@dataclass(frozen=True)
class Options(Sources):
    """Run a recipe briefly on one process and on each layout that fits, and compare the bits.

    It takes train's flags, and keeps nothing. With none of them it compares two Gloo ranks of 64 sequences
    with one process that accumulates 2 x 64, for 50 steps. To check a run that exists, use `samestep audit RUN`.

    Exit status: 0 passed, 1 failed, 2 bad usage, 3 cannot tell.
    """

    stop_after: int | None = None
    """Steps to run, on the schedule of all --steps. Default: all of up to 50, or the first 10 of more."""
    inject: Fault | None = None
    """Plant this fault in the data-parallel layouts, to watch it being caught."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print the report as JSON."""


def main(argv: Sequence[str]) -> int:
    options, flags, base = parse_training(Options, argv, "verify")
    require(options, ("stop_after",), lambda value: value >= 1, "at least 1")

    with permanent_imports():
        from samestep.config.request import Request
        from samestep.mesh.rendezvous import current_job
        from samestep.run.memory import require_room
        from samestep.run.plan import resolve_run
        from samestep.run.run_folder import CONFIG, holds_run
        from samestep.verify.suite import Suite

    for path in flags.get("corpus", ()):
        if holds_run(run := Path(path)):
            raise UsageError(
                f"{run} is a run, and verify takes a corpus and flags, as train does",
                instead("To check that run, by replaying its steps", "audit", run),
                instead("To try its recipe on every layout", "verify", "--config", run / CONFIG),
            )
    if current_job():
        raise UsageError("verify starts its own ranks; run it without torchrun, or unset RANK and WORLD_SIZE")
    classic = not (flags or options.preset or options.config)
    if base.record.earlier:
        console.note("this config has several phases; verify takes the last one's recipe from step 1")
    record = Record(derived=base.record.derived)
    request = Request(flags, CLASSIC if classic else base.settings, record=record)
    spec = resolve_run(request, console.note, console.warn)
    require_room(spec, console.warn)
    steps = steps_to_run(spec.config.step.steps, options.stop_after)
    suite = Suite(spec, steps, options.inject, every_layout=not classic)
    if options.json:
        say_json(suite.run().to_json())
    else:
        _show_conclusion(suite.run(_Table(suite).add))
    return EXIT_STATUS[suite.report.verdict]


class _Table:
    """Printed row by row, since a row may take a while."""

    def __init__(self, suite: "Suite") -> None:
        spec, config = suite.spec, suite.spec.config
        self._width = max(
            [len("DistributedDataParallel, 2 ranks"), *(len(each.flags) for each in suite.layouts)]
        )
        console.say(
            f"{suite.steps} of {config.step.steps} steps on {spec.device}: {config.step.rule}, "
            f"{config.update.optimizer}, {'bf16' if config.kernels.bf16 else 'fp32'}, "
            f"{config.step.sequences} sequences a step in micro-batches of {spec.micro_batch}"
        )
        if suite.fault:
            console.say(f"planted in the data-parallel layouts: {suite.fault}")
        console.say()
        self._line("run", "weights", "loss", "2% gate", "exchange a step", "verdict")

    def _line(self, name: str, weights: str, loss: str, gate: str, exchange: str, verdict: str) -> None:
        console.say(f"{name:{self._width}}  {weights:8}  {loss:8}  {gate:10}  {exchange:15}  {verdict}")

    def add(self, row: "Row") -> None:
        verdict = {"baseline": "baseline", "reference": "within tolerance"}.get(row.kind, "same bits")
        if row.finding:
            verdict = "CRASHED" if row.finding.step is None else f"DIFFERS at step {row.finding.step}"
        transport = "shm" if row.transport == "shared memory" else row.transport
        self._line(
            row.name,
            (row.weights_sha256 or "")[:8],
            "" if row.loss is None else f"{row.loss:.6f}",
            "" if row.loss_gap is None else f"{'ok' if row.loss_gate else 'over'} {row.loss_gap:.2%}",
            "" if row.exchange_ms is None else f"{row.exchange_ms:.2f} ms {transport}",
            verdict,
        )


def _paragraph(text: str, indent: str = "") -> None:
    for line in text.split("\n"):
        console.say(
            textwrap.fill(line, 110, initial_indent=indent, subsequent_indent="  ", break_on_hyphens=False)
        )


def _show_conclusion(report: "Report") -> None:
    console.say()
    if errors := [row.errors for row in report.rows if row.errors]:
        listed = ", ".join(
            f"{kind} {max(each[kind] for each in errors):.1g} ({limit:g})"
            for kind, limit in report.tolerances.items()
        )
        _paragraph(f"largest relative error against the references (and tolerance): {listed}")
    if repeated := sorted({step for row in report.rows for step in row.steps_in_fp32 or ()}):
        _paragraph(f"compared in fp32, since bf16 rounded too coarsely: step {', '.join(map(str, repeated))}")
    for text in report.not_checked:
        _paragraph(f"not checked: {text}")
    found = [(row, row.finding) for row in report.rows if row.finding]
    for finding in dict.fromkeys(finding for _, finding in found):
        console.say()
        _paragraph("; ".join(row.name for row, theirs in found if theirs == finding))
        if finding.step is not None:
            tensor = f", first seen in {finding.tensor}" if finding.tensor else ""
            _paragraph(f"first difference: step {finding.step}, {finding.quantity}{tensor}", "  ")
        _paragraph(f"likely cause ({finding.cause}): {finding.message}", "  ")
    console.say()
    if report.doubt:
        _paragraph(f"cannot tell: {report.doubt}")
    elif found:
        missed = sum(bool(row.loss_gate) for row, _ in found)
        gate = f"; the 2% loss gate alone would have passed {missed} of them" if missed else ""
        _paragraph(f"failed: {len(found)} of {len(report.rows) - 1} comparisons{gate}")
    else:
        references = " and the references agree" if len(errors) == 2 else ""
        _paragraph(f"passed: every layout gave the same bits{references}")
