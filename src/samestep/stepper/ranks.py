"""Starting ranks, joining them for the life of the process, and keeping them in step."""

import atexit
import contextlib
import functools
import multiprocessing
import operator
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from samestep.checkpoint.session import mention_unlike_ranks
from samestep.errors import UsageError
from samestep.mesh import hardware
from samestep.mesh import launch as processes
from samestep.mesh.mesh import Mesh, connect
from samestep.mesh.rendezvous import current_job
from samestep.mesh.watch import RankLost
from samestep.seeds import seed_of

T = TypeVar("T")

# By process, since a forked child cannot use its parent's; by group, since a user may make a new one.
_meshes: dict[tuple[int, Any, torch.device, float], Mesh] = {}


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be a whole number, not {value!r}") from None
    if least is not None and number < least:
        raise UsageError(f"{name} must be at least {least}, not {number}")
    return number


def launch(function: Callable[..., T], *args: Any, ranks: int) -> T:
    """Run `function(*args)` on `ranks` local processes, and return rank 0's result.

    Each is a new interpreter with its own copy of `args`. If one fails, all are ended. With one rank, or
    in a job that has its ranks already, as under torchrun, this only calls the function.
    """
    if whole_number("ranks", ranks, 1) == 1 or current_job() or dist.is_initialized():
        return function(*args)
    remedy = "Define it at the top level of a file, and build the model and the data inside it"
    in_main = getattr(function, "__module__", None) == "__main__"
    if in_main and not os.path.exists(getattr(sys.modules["__main__"], "__file__", "")):
        raise UsageError(f"other ranks cannot import a function from a notebook or a prompt. {remedy}")
    try:
        # Not left to multiprocessing, where torch would make all ranks share one copy of each tensor.
        work = pickle.dumps((function, args))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UsageError(
            f"the function and its arguments cannot be sent to other ranks ({error}). {remedy}"
        ) from error
    # No fork: the caller may have started threads of OpenMP, autograd or CUDA, which do not survive one.
    start_method = multiprocessing.get_start_method(allow_none=True)
    return processes.launch(_run_rank, ranks, work, start_method, fork=False)[0]


def _run_rank(work: bytes, start_method: str | None) -> Any:
    # A spawned process would spawn its own children, so loaders that work on one rank would fail on two.
    multiprocessing.set_start_method(start_method, force=True)
    job = current_job()
    assert job
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(job.local_rank % gpus)
    function, args = pickle.loads(work)
    result = function(*args)
    return result if job.rank == 0 else None


def join(device: torch.device, threads: int, timeout: float) -> Mesh:
    """The mesh of whichever job started this process. It lasts until the process ends."""

    def key() -> tuple[int, Any, torch.device, float]:
        return os.getpid(), dist.group.WORLD, device, timeout

    if key() not in _meshes:
        ours = not dist.is_initialized()
        connection = connect(device, threads=threads, timeout=timeout)
        mesh = connection.__enter__()
        _meshes[key()] = mesh
        atexit.register(_leave, connection, ours and mesh.size > 1, os.getpid())
    hardware.pin(device, threads)
    return _meshes[key()]


def _leave(connection: contextlib.AbstractContextManager[Mesh], ours: bool, pid: int) -> None:
    if pid != os.getpid():
        return
    # As after an error, which skips the last barrier: rank 0 may have work of its own for hours yet.
    connection.__exit__(SystemExit, SystemExit(), None)
    _meshes.clear()
    crashed = hasattr(sys, "last_value")  # tearing down a group with a lost rank can block
    if ours and dist.is_initialized() and not crashed:
        dist.destroy_process_group()


def compare_ranks(mesh: Mesh, fingerprints: list[str], micro_batches: int) -> None:
    """Collective: refuse ranks whose data differ, and mention what wastes some or may change their bits."""
    alike = mention_unlike_ranks(mesh, functools.partial(warn, mesh))
    for rank, theirs in enumerate(fingerprints):
        if alike[rank] and theirs != fingerprints[0]:  # another platform may round the data otherwise
            raise UsageError(
                f"ranks 0 and {rank} have different data. Give every rank the whole dataset, and seed whatever "
                "splits or generates it"
            )
    if mesh.size > micro_batches:
        warn(
            mesh,
            f"a step has {micro_batches} micro-batches for {mesh.size} ranks, so some ranks are idle. "
            "Use fewer ranks, or a smaller micro_batch",
        )


def warn(mesh: Mesh, message: str) -> None:
    """Warn on rank 0 only, at the user's own line."""
    if mesh.rank == 0:
        level, frame = 1, sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("samestep.", "contextlib")):
            level, frame = level + 1, frame.f_back
        warnings.warn(message, RuntimeWarning, stacklevel=level)


@contextlib.contextmanager
def require_same_call(mesh: Mesh, method: str, facts: dict[str, Any]) -> Iterator[None]:
    """Check that every rank is in the same call, before messages of unlike lengths can cross."""
    try:
        if mesh.size > 1:
            marks = mesh.world.all_gather(torch.tensor([seed_of(method, repr(facts))]))
            if len(marks.unique()) > 1:
                methods = mesh.world.gather_json(method)
                if odd := next((rank for rank, theirs in enumerate(methods) if theirs != methods[0]), None):
                    raise UsageError(
                        f"rank 0 called {methods[0]}() while rank {odd} called {methods[odd]}(). "
                        "Every rank must make the same calls, so take them out of any `if rank == 0`"
                    )
                mesh.require_agreement(facts)
        yield
    except RankLost as error:
        raise RankLost(f"{error} during {method}(), which every rank must call") from error
