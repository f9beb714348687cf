"""`samestep train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from samestep.cli import console
from samestep.cli.flags import Sources, parse_training
from samestep.cli.imports import permanent_imports
from samestep.errors import HostsChanged, RunError, UsageError, require, retry


@dataclass(frozen=True)
class Options(Sources):
    """Train a language model. The weights do not depend on how many cores, GPUs or hosts did the work."""

    out: Path | None = None
    """The run folder. Default: the next runs/N."""
    resume: bool = False
    """Continue the run in --out, or start it if there is none. Flags left out keep their stored values."""
    parent: Annotated[Path | None, tyro.conf.arg(name="from", metavar="CHECKPOINT")] = None
    """Go on from this checkpoint as a new run. Flags may change all but the shape."""
    stop_after: int | None = None
    """Save and stop after this step, with the schedule unchanged."""
    dry_run: bool = False
    """Show the parameters, the batch's split and the memory for each rank, and stop."""
    gpu_memory: float | None = None
    """With --dry-run, plan for another machine's GPUs of this many GB. Default: 80 if --device cuda finds none."""


def main(argv: Sequence[str]) -> int:
    options, flags, base = parse_training(Options, argv, "train")
    require(options, ("stop_after",), lambda value: value >= 1, "at least 1")
    require(options, ("gpu_memory",), lambda value: value > 0, "above 0")
    if options.gpu_memory and not options.dry_run:
        raise UsageError(
            "--gpu-memory has no effect without --dry-run; add that, or leave it out", retry(dry_run=True)
        )

    with permanent_imports():
        from samestep.cli import display
        from samestep.config.request import Request
        from samestep.mesh import hardware, slurm
        from samestep.mesh.rendezvous import current_job
        from samestep.run import job, run_folder
        from samestep.run.plan import resolve_run
        from samestep.run.self_test import resolve_tested
        from samestep.run.sinks import Listeners, sinks_for

    console.outlive_readers()
    slurm.adopt_tasks()
    lacks_gpus = (base.settings | flags).get("device") == "cuda" and not hardware.workers("cuda")
    if options.dry_run and (options.gpu_memory or lacks_gpus):
        hardware.imagine_gpus((options.gpu_memory or 80) * 1e9)
    place = current_job()
    begun = run_folder.begun_by(place.launcher, options.out) if place and place.restarts else None
    out = begun or options.out or run_folder.default_folder(options.resume)
    resume = options.resume or bool(begun)
    request = Request(flags, base.settings, out, resume, options.stop_after, options.parent, base.record)
    first = place is None or place.rank == 0
    resolve = resolve_run if options.dry_run else resolve_tested
    spec = resolve(request, console.note, console.warn) if first else resolve(request)
    listener = Listeners([display.Progress(), *sinks_for(spec.config.output, console.warn)])
    if first:
        display.show_spec(spec, memory=options.dry_run)
    if options.dry_run:
        return 0
    try:
        summary = job.run(spec, listener)
    except RunError as error:
        if not (error.remedies or resume or isinstance(error, HostsChanged)) and run_folder.holds_run(out):
            error.remedies = (retry("To go on once that is mended", out=out, resume=True),)
        raise
    if summary:
        display.show_summary(spec.moved_to(Path(summary.get("moved_to", out))), summary, flags)
    return 0
