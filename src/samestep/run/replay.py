"""Taking a run's steps again, from one of its checkpoints or from the start. Nothing in its folder is written."""

from pathlib import Path

import torch

from samestep.checkpoint.manifest import CHECKPOINTS, complete
from samestep.checkpoint.model_file import KEPT_BASE, read_header
from samestep.config.flags import Settings
from samestep.errors import UsageError
from samestep.run import run_folder
from samestep.run.resume import StoredRun, read_stored, tokenizer_file
from samestep.run.spec import NOT_INHERITED, Notify, Request, RunSpec, resolve_run


def checkpoints(run: Path) -> dict[int, Path]:
    """By the step in their names, oldest first."""
    return {int(path.name.removeprefix("step-")): path for path in reversed(complete(run / CHECKPOINTS))}


def stored_run(run: Path, warn: Notify) -> StoredRun:
    if not run_folder.holds_run(run) and not checkpoints(run):
        raise UsageError(f"{run} is not a run folder")
    return read_stored(run, warn)


def replay_spec(run: Path, stored: StoredRun, flags: Settings, from_start: bool, notify: Notify) -> RunSpec:
    """The run's recipe on this machine, with `flags` for the layout and for files that have moved.

    Only a replay `from_start`, or of an adapter, needs the weights of --init.
    The corpus is not compared with the run's.
    """
    with_init = from_start or bool(stored.settings.get("lora"))
    dropped = {*NOT_INHERITED, *(() if with_init else ("init",))}
    base = {name: value for name, value in stored.settings.items() if name not in dropped}
    if base.get("ops") == "portable":  # these are layout then, and the run's may not suit this machine
        base = {name: value for name, value in base.items() if name not in ("device", "threads", "compile")}
    elif base.get("device") == "cuda" and not torch.cuda.device_count():
        base |= {"device": "cpu"}
    if (
        from_start
        and (kept := run / KEPT_BASE).is_file()
        and read_header(kept)[0]["weights_sha256"] == base.get("init_sha256")
    ):
        base["init"] = str(kept)  # the run that it started from may have gone on since
    base["tokenizer"] = str(tokenizer_file(run))
    given = {name: flags[name] for name in flags if with_init or name != "init"}
    manifest = stored.manifest
    # Before format 2 an adapter always began afresh, on layers that today's defaults may not choose.
    is_old_adapter = manifest is not None and manifest["format"] < 2 and "lora" in manifest["model"]
    return resolve_run(
        Request(given, base, replayed=None if from_start and not is_old_adapter else manifest), notify
    )
