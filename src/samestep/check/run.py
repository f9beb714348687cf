"""The check from end to end: run the ranks, run a single process, judge."""

import importlib.util
import math
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import numpy as np

from samestep.check import averaging, exits, replicas, shuffle, sketches, split
from samestep.check.launch import Launcher
from samestep.check.record import Job, Run
from samestep.check.reference import AGAINST_SINGLE, Start, judge
from samestep.check.result import CHECKS, Report, count
from samestep.errors import UsageError
from samestep.files import require_small

_MOST_RANKS = 64
_NOTES = {
    "few gpus": "there are fewer GPUs than ranks, so the script ran on the CPU",
    "gloo for nccl": "the script asks for NCCL and ran on Gloo",
    "fake cuda": "the script asks for CUDA and ran on the CPU, where CUDA's autocast does nothing",
    "lightning": "Lightning's `devices` was set to the number of ranks",
    "dropout": "dropout was switched off so that runs can be compared; its masks are not checked",
    "compile": "torch.compile was switched off; the compiled code is not checked",
    "by hand": "no torch.optim optimizer was seen, so each change of the weights counts as a step",
    "join": "steps after the first Join context are not checked",
}


def check(
    script: str | os.PathLike[str],
    args: Sequence[str] = (),
    *,
    ranks: int = 2,
    steps: int = 5,
    reference: Sequence[str] | None = None,
    timeout: float = 120.0,
    strict: bool = False,
    launcher: Launcher | None = None,
) -> Report:
    """Check `script`, which is a file or "-m MODULE".

    `reference` replaces `args` for the single process. `timeout` is in seconds, for each step.
    """
    script = os.fspath(script)
    job = Job(script, list(args), ranks, ranks, steps, timeout, os.getcwd(), dict(os.environ))
    _find(job)
    if not hasattr(os, "fork"):
        raise UsageError("check forks its ranks, which this system cannot do; on Windows, use WSL")
    if not 2 <= ranks <= _MOST_RANKS:
        raise UsageError(f"--ranks must be from 2 to {_MOST_RANKS}, not {ranks}")
    if steps < 1:
        raise UsageError(f"--steps must be at least 1, not {steps}")
    if not 0 < timeout < math.inf:
        raise UsageError(f"--timeout must be a positive number of seconds, not {timeout}")

    report = Report(script, ranks, strict)
    runs: list[Run] = []
    with ExitStack() as stack, np.errstate(all="ignore"):
        host = launcher or stack.enter_context(Launcher())

        folder = stack.enter_context(host.scratch())

        def start(base: Job, **changes: Any) -> Run:
            runs.append(host.run(replace(base, folder=tempfile.mkdtemp(dir=folder), **changes)))
            return runs[-1]

        run = _run_ranks(job, start)
        report.steps = run.steps
        exits.check(run, report, timeout)
        _judge(run, reference, start, report)

    report.notes += [note for flag, note in _NOTES.items() if flag in run.flags]
    written = {path for each in runs for trace in each.traces for path in trace.facts.wrote}
    report.files_written = sorted(_shown(path) for path in written if os.path.isfile(path))
    return report


def _find(job: Job) -> None:
    """Raise unless the script or module exists. Nothing is imported: a package's code may start training."""
    if job.module is None:
        if not os.path.isfile(job.script):
            raise UsageError(
                f"there is no script {job.script!r}; give the Python file itself, without python or torchrun"
            )
        require_small(Path(job.script))
        return
    first, *rest = job.module.split(".")
    places = [job.cwd, *filter(None, job.env.get("PYTHONPATH", "").split(os.pathsep))]
    importlib.invalidate_caches()
    spec = PathFinder.find_spec(first, places) or (first and importlib.util.find_spec(first))
    for part in rest:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if not spec:
        raise UsageError(f"there is no module {job.module!r}; run this where `python -m` finds it")


def _run_ranks(job: Job, start: Start) -> Run:
    run = start(job)
    if exits.may_want_gpus(run):
        again = start(job, fake_gpus=job.ranks)
        run = run if exits.same_error(run, again) else again
    elif _parted_without_gpus(run):
        again = start(job, fake_gpus=job.ranks)
        run = run if exits.trouble(again) else again
    if job.steps < averaging.LONGEST_PERIOD and averaging.is_awaited(run):
        longer = start(run.job, steps=averaging.LONGEST_PERIOD)
        run = run if exits.trouble(longer) else longer
    return run


def _parted_without_gpus(run: Run) -> bool:
    """A script that asks for NCCL is meant for GPUs, and may join its ranks only where it finds some."""
    if not run.steps or not {"gloo for nccl", "looked for gpus"} <= run.flags:
        return False
    return bool(replicas.differing([step.settled for step in run.at(run.steps - 1)]))


def _run_single(run: Run, args: Sequence[str] | None, start: Start) -> Run:
    job = replace(run.job, ranks=1, args=run.job.args if args is None else list(args))
    # Some scripts start a rank for each GPU. Others refuse to run with fewer than two.
    single = start(job, fake_gpus=min(job.fake_gpus, 1))
    if not single.steps and job.fake_gpus and "looked for gpus" in single.flags:
        return start(job)
    return single


def _judge(run: Run, reference: Sequence[str] | None, start: Start, report: Report) -> None:
    stopped = exits.trouble(run) is not None
    if not run.steps or not run.traces[0].facts.start:
        if stopped:
            return report.skip("the script did not complete a step", *CHECKS)
        report.output = "\n".join(run.endings[0].output.rstrip().split("\n")[-20:])
        return report.doubt("the script ended before every rank had updated its weights", *CHECKS)
    if "joined" not in run.flags:
        return report.doubt(
            "the script never called init_process_group, so its ranks are unrelated runs", *CHECKS
        )

    single = None if stopped else _run_single(run, reference, start)
    if replicas.is_model_split(run, single):
        return report.doubt(
            "the ranks hold different parts of the model; only data parallelism is checked", *CHECKS
        )
    averages = averaging.check(run, report)
    if not averages:
        replicas.check(run, report)
    split.check(run, single, report, in_step=not averages)
    shuffle.check(run, report)

    for index in range(run.steps):
        if not math.isfinite(sketches.size(sketches.of(run.at(index)[0].stepped))):
            return report.doubt(f"the weights are not finite after step {index + 1}", *CHECKS)
    first, last = run.traces[0].facts.start, run.at(run.steps - 1)[0].settled
    if all(last[name].checksum == first[name].checksum for name in last):
        report.doubt(f"no weight changed in {count(run.steps, 'step')}, so agreement shows nothing")

    if averages:
        report.skip("under periodic averaging, each rank steps alone, unlike any single process", *CHECKS)
    elif single is None:
        report.skip("the ranks did not finish", *CHECKS)
    elif obstacle := _obstacle(run, single):
        # Many scripts cannot run alone. With --reference, the user has said that this one can.
        (report.skip if reference is None else report.doubt)(obstacle, *AGAINST_SINGLE)
    else:
        judge(run, single, report, start)


def _obstacle(run: Run, single: Run) -> str | None:
    """Why the single process is no reference."""
    saved = {path for trace in run.traces for path in trace.facts.wrote_in_training}
    first, second = run.traces[0].facts, single.traces[0].facts
    resumed = sorted(saved & second.read - first.read)
    if resumed and (not single.steps or replicas.differing([first.start, second.start])):
        return (
            f"the single process resumed from {_shown(resumed[0])}, which the ranks wrote; give it another "
            "folder with --reference"
        )
    if not single.steps:
        return f"the single process took no step: {exits.trouble(single) or 'the script ended first'}"
    return None


def _shown(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith("..") else relative
