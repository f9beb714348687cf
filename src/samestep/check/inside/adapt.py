"""The few ways in which a checked script runs otherwise than under torchrun."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import distributed_c10d as c10d
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.attention import SDPBackend, sdpa_kernel

from samestep.check.inside import fake_cuda, frameworks, spawn
from samestep.check.inside.patch import Call, around, with_arguments
from samestep.check.record import Job

GiveUp = Callable[[str], NoReturn]


def install(job: Job, rank: int, flags: set[str], give_up: GiveUp) -> None:
    gpus = torch.cuda.device_count()
    if gpus >= job.checked_ranks:
        flags.add("gpu")
    else:
        if gpus:
            flags.add("few gpus")
        _on_the_cpu(job, flags)
    _meet_through_files(job, rank, flags, give_up)
    spawn.install(job, rank, give_up)
    frameworks.install(job, flags)
    _no_dropout(flags)
    _no_compile(flags)


def _on_the_cpu(job: Job, flags: set[str]) -> None:
    # Without the second, Accelerate takes ranks that have no GPU for unrelated processes.
    os.environ.update(CUDA_VISIBLE_DEVICES="", ACCELERATE_USE_CPU="true")
    # A CUDA build of torch names CUDA as its accelerator even when it sees no GPU.
    torch._C._get_accelerator = lambda check=False: torch.device("cpu")
    torch._C._accelerator_getAccelerator = lambda: None  # type: ignore[assignment,return-value]
    fake_cuda.answer_questions(job.fake_gpus, asked=lambda: flags.add("looked for gpus"))
    if job.fake_gpus:
        fake_cuda.install()
        flags.add("fake cuda")
    _gloo_for_nccl(flags)

    @around("scaled_dot_product_attention", F)
    def _(attend: Call, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(each, DTensor) for each in (*args, *kwargs.values())):
            return attend(*args, **kwargs)
        # Torch has no sharding rule for its CPU kernel. The math kernel makes its mask as a plain tensor.
        with sdpa_kernel(SDPBackend.MATH), implicit_replication():
            return attend(*args, **kwargs)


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
    def is_nccl(backend: object) -> bool:
        if found := "nccl" in str(backend).lower():
            flags.add("gloo for nccl")
        return found

    for name in ("init_process_group", "new_group"):
        with_arguments(name, dist, c10d, pg_options=None, device_id=None)
        with_arguments(name, dist, c10d, backend="gloo", when=is_nccl)
    with_arguments("barrier", dist, c10d, device_ids=None)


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
