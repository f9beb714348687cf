"""Be one rank: run the script as torchrun would, under watch."""

import faulthandler
import os
import random
import re
import runpy
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch

from samestep.check import stacks
from samestep.check.inside import adapt, watch
from samestep.check.inside.recorder import Recorder
from samestep.check.record import Facts, Job

_SEED = 0x5A3E57E9


def run(job: Job, rank: int, port: int) -> NoReturn:
    stack_file = job.stack_file(rank).with_suffix(".new").open("w")
    faulthandler.register(stacks.SIGNAL, stack_file, all_threads=False)
    os.rename(stack_file.name, job.stack_file(rank))  # now the host may send that signal
    # Line by line, since the process is killed when it has taken its steps.
    sys.stdout, sys.stderr = (
        os.fdopen(number, "w", 1, "utf-8", "backslashreplace", closefd=False) for number in (1, 2)
    )
    _enter(job, rank, port)

    recorder = Recorder(job, rank)
    adapt.install(job, rank, recorder.flags, recorder.give_up)
    at_end = watch.install(recorder)
    pid, status = os.getpid(), 0
    try:
        if job.module:
            runpy.run_module(job.module, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(job.script), run_name="__main__")
    except SystemExit as error:
        if error.code not in (None, 0):
            status = error.code if isinstance(error.code, int) else 1
            # Hydra and others catch the script's error, and exit.
            _blame(error.__context__ or error, recorder.facts)
    except BaseException as error:
        status = 1
        _blame(error, recorder.facts)
    if os.getpid() == pid:  # the script may have forked
        if status == 0:
            at_end()
        recorder.finish()
    sys.stdout.flush()
    os._exit(status)


def _enter(job: Job, rank: int, port: int) -> None:
    os.chdir(job.cwd)
    os.environ.clear()
    os.environ.update({"WANDB_MODE": "disabled", **job.env})
    os.environ.update(
        dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(job.ranks)),
        GROUP_RANK="0",
        GROUP_WORLD_SIZE="1",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        OMP_NUM_THREADS="1",
        TORCHELASTIC_RUN_ID="samestep",
        TORCHELASTIC_RESTART_COUNT="0",
        TORCHELASTIC_MAX_RESTARTS="0",
    )
    sys.argv = [job.script, *job.args]
    paths = [os.path.abspath(path) for path in job.env.get("PYTHONPATH", "").split(os.pathsep) if path]
    sys.path[:0] = [job.cwd if job.module else str(Path(job.script).resolve().parent), *paths]
    # Unseeded ranks differ from each other, as under torchrun, but the single process matches rank 0.
    random.seed(_SEED + rank)
    np.random.seed(_SEED + rank)
    torch.manual_seed(_SEED + rank)


def _blame(error: BaseException, facts: Facts) -> None:
    facts.error_time = time.monotonic()
    facts.error = f"{type(error).__name__}: {error}"[:600]
    shown = traceback.TracebackException.from_exception(error)
    ours = str(Path(__file__).parent)
    # Our frame is also the innermost when it only passes a call on to a builtin, which raises.
    facts.error_is_ours = any(
        frame.filename.startswith(ours) and not re.search(r"\*(call\.)?args|runpy", frame.line or "")
        for frame in shown.stack[-1:]
    )
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith((ours, "<frozen"))]
    for frame in shown.stack:
        if stacks.is_users(frame.filename):
            facts.error_at = f"{Path(frame.filename).name}:{frame.lineno} ({(frame.line or '')[:200]})"
    sys.stdout.flush()
    os.write(2, "".join(shown.format()).encode(errors="backslashreplace"))
