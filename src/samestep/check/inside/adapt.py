"""The few ways in which a checked script runs otherwise than under torchrun."""

import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.multiprocessing
import torch.nn.functional as F
from torch.distributed import distributed_c10d as c10d

from samestep.check.inside import fake_cuda
from samestep.check.inside.patch import around
from samestep.check.record import Job

Call = Callable[..., Any]
GiveUp = Callable[[str], NoReturn]


def install(job: Job, rank: int, flags: set[str], give_up: GiveUp) -> None:
    gpus = torch.cuda.device_count()
    if gpus < job.gpus_needed:
        if gpus:
            flags.add("few gpus")
        # Without the second, Accelerate takes ranks that have no GPU for unrelated processes.
        os.environ.update(CUDA_VISIBLE_DEVICES="", ACCELERATE_USE_CPU="true")
        _gloo_for_nccl(flags)
        if job.fake_cuda:
            fake_cuda.install(job.ranks)
            flags.add("fake cuda")
    else:
        flags.add("gpu")
    _meet_through_files(job, rank, flags, give_up)
    _spawn_in_place(job, rank, give_up)
    _no_dropout(flags)
    _no_compile(flags)


def _meet_through_files(job: Job, own_rank: int, flags: set[str], give_up: GiveUp) -> None:
    """A TCPStore listens on every interface, and on whatever port the script has fixed."""
    numbers = itertools.count()

    def store() -> dist.Store:
        return dist.FileStore(os.path.join(job.folder, f"store{next(numbers)}"), -1)

    @around("rendezvous", c10d, dist, sys.modules["torch.distributed.rendezvous"])
    def _(_: Call, url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Iterator[Any]:
        if world_size not in (-1, job.ranks):
            give_up(f"the script asks for a world size of {world_size}, and {job.ranks} was started")
        yield store(), own_rank if rank == -1 else rank, job.ranks

    class FileStoreInstead:
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return store()

    setattr(dist, "TCPStore", FileStoreInstead)  # noqa: B010

    @around("_new_process_group_helper", c10d)
    def _(create: Call, *args: Any, **kwargs: Any) -> Any:
        flags.add("joined")
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        return create(*args, **kwargs)


def _gloo_for_nccl(flags: set[str]) -> None:
    def on_gloo(create: Call, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(create).bind(*args, **kwargs)
        if "nccl" in str(call.arguments.get("backend")).lower():
            flags.add("gloo for nccl")
            call.arguments.update(backend="gloo", pg_options=None)
        call.arguments["device_id"] = None
        return create(*call.args, **call.kwargs)

    around("init_process_group", dist, c10d)(on_gloo)
    around("new_group", dist, c10d)(on_gloo)


def _spawn_in_place(job: Job, rank: int, give_up: GiveUp) -> None:
    """A script that starts its own ranks already has them: each of ours takes one of the calls."""

    def in_place(
        _: Call, fn: Call, args: tuple[Any, ...] = (), nprocs: int = 1, *rest: Any, **kw: Any
    ) -> Any:
        if nprocs == 0:
            raise RuntimeError("asked to spawn no processes, as happens when CUDA has no device")
        if nprocs != job.ranks:
            give_up(f"the script spawns {nprocs} processes of its own, and {job.ranks} was asked for")
        fn(rank, *args)

    around("spawn", torch.multiprocessing)(in_place)
    around("start_processes", torch.multiprocessing)(in_place)


def _no_dropout(flags: set[str]) -> None:
    """Masks depend on how the batch is split, and would hide any other difference between two runs."""

    def zeroing(name: str, position: int, default: float) -> Call:
        def call(function: Call, *args: Any, **kwargs: Any) -> Any:
            if len(args) > position:
                rate, args = args[position], (*args[:position], 0.0, *args[position + 1 :])
            else:
                rate, kwargs = kwargs.get(name, default), {**kwargs, name: 0.0}
            if rate:
                flags.add("dropout")
            return function(*args, **kwargs)

        return call

    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"):
        around(name, F)(zeroing("p", 1, 0.5))
    around("scaled_dot_product_attention", F)(zeroing("dropout_p", 4, 0.0))


def _no_compile(flags: set[str]) -> None:
    """Compiled code would trace the hooks or skip them, and takes longer to build than the check to run."""
    torch.compiler.set_stance("force_eager")

    @around("compile", torch)
    def _(compile: Call, *args: Any, **kwargs: Any) -> Any:
        # Libraries decorate their own functions on import.
        if "-packages" not in sys._getframe(2).f_code.co_filename or (
            args and isinstance(args[0], torch.nn.Module)
        ):
            flags.add("compile")
        return compile(*args, **{**kwargs, "backend": "eager", "mode": None, "options": None})
