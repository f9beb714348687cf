"""Starting local ranks: no port for the rendezvous, no orphans, and an error that names the rank."""

import contextlib
import ctypes
import math
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

from samestep.errors import RunError, SamestepError
from samestep.mesh.rendezvous import STORE_VARIABLE
from samestep.mesh.signals import STOP_SIGNALS, on_stop_signal
from samestep.mesh.watch import RankLost

T = TypeVar("T")


class RankFailed(RunError):
    """A rank died, hung or crashed, so starting the job again may help."""


def launch(
    function: Callable[..., T],
    ranks: int,
    *args: Any,
    seen: list[int] | None = None,
    fork: bool = True,
    grace: float = 0,
) -> list[T]:
    """Run `function(*args)` in `ranks` processes, where `connect` joins them; return their results.

    Stop signals are passed on to the ranks, and noted in `seen`. If one rank fails, all are ended,
    once they have had `grace` seconds to end by themselves.
    """
    # A fork saves each rank the seconds that importing torch takes, but CUDA does not survive one.
    fork = fork and sys.platform == "linux" and not torch.cuda.device_count()
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS} if fork else {}
    processes: list[Any] = []
    pipes: list[Connection] = []

    def pass_on(number: int) -> None:
        if seen is not None:
            seen.append(number)
        for process in processes:
            if process.is_alive():
                os.kill(process.pid, number)

    with _store_file() as store, on_stop_signal(pass_on):
        try:
            # Held back until every rank exists and has its own handlers.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            try:
                for rank in range(ranks):
                    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
                    variables = {key: str(value) for key, value in place.items()} | {STORE_VARIABLE: store}
                    reader, writer = context.Pipe(duplex=False)
                    work = (function, args, variables, handlers, os.getpid(), writer)
                    process = context.Process(target=_rank_main, args=work)
                    process.start()
                    writer.close()
                    processes.append(process)
                    pipes.append(reader)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            results = _collect(processes, pipes, grace)
            for process in processes:
                process.join(5)
            return results
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def _collect(processes: list[Any], pipes: list[Connection], grace: float) -> list[Any]:
    results: dict[int, Any] = {}
    errors: dict[int, BaseException] = {}
    hung: set[int] = set()
    deadline = math.inf
    while time.monotonic() < deadline:
        pending = [rank for rank in range(len(pipes)) if rank not in {*results, *errors, *hung}]
        if not pending:
            break
        # With a timeout, since a dead rank's own children may hold its pipe open.
        wait([pipes[rank] for rank in pending], 0.5)
        for rank in (
            *results,
            *errors,
        ):  # reaped, since a zombie looks alive to a rank that still waits for it
            processes[rank].join(0)
        for rank in pending:
            alive = processes[rank].is_alive()
            try:
                if pipes[rank].poll():
                    succeeded, value = pickle.loads(pipes[rank].recv_bytes())
                    (results if succeeded else errors)[rank] = value
                    if isinstance(value, RankLost):
                        hung.update(value.hung)
                elif not alive:
                    raise EOFError
            except (EOFError, OSError):
                processes[rank].join(5)
                errors[rank] = RankFailed(f"rank {rank} {_fate(processes[rank].exitcode)}")
        if errors:
            deadline = min(deadline, time.monotonic() + grace)
    if errors:
        cause = min(errors.values(), key=lambda error: isinstance(error, RankLost))
        raise RankFailed(str(cause)) if isinstance(cause, RankLost) else cause
    return [results[rank] for rank in range(len(pipes))]


def _fate(status: int | None) -> str:
    if status is None or status >= 0:
        return f"exited early with status {status}"
    hint = " (the system does this when memory runs out)" if status == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{hint}"


def _rank_main(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    variables: dict[str, str],
    handlers: dict[int, Any],
    launcher: int,
    pipe: Connection,
) -> None:
    _die_with(launcher)
    os.environ.update(variables)
    # OpenMP's threads do not survive a fork; with one thread it never looks for them.
    torch.set_num_threads(1)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        message = pickle.dumps((True, function(*args)))
    except (SamestepError, KeyboardInterrupt) as error:
        message = pickle.dumps((False, error))
    except Exception:
        failure = RankFailed(f"rank {variables['RANK']} crashed:\n{traceback.format_exc().rstrip()}")
        message = pickle.dumps((False, failure))
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    pipe.send_bytes(message)


def _die_with(launcher: int) -> None:
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
        if os.getppid() != launcher:
            os._exit(1)
        return

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def _store_file() -> Iterator[str]:
    """Ranks meet in a file, because torch's TCP store listens on every interface."""
    if sys.platform == "linux":
        with tempfile.TemporaryFile() as file:  # nameless, so that a killed launcher leaves nothing
            yield f"/proc/{os.getpid()}/fd/{file.fileno()}"
    else:
        with tempfile.TemporaryDirectory(prefix="samestep-") as folder:
            yield os.path.join(folder, "store")
