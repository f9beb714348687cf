"""The ranks of a job, arranged as data-parallel × tensor-parallel."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from samestep.errors import UsageError
from samestep.mesh import hardware
from samestep.mesh.axis import Axis
from samestep.mesh.rendezvous import LEAST_PATIENCE_SECONDS, current_job, open_store
from samestep.mesh.watch import Watch


@dataclass(frozen=True)
class Mesh:
    """Rank r is index r // tp on the `dp` axis and r % tp on the `tp` axis. `Mesh()` is one process."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    world: Axis = field(default_factory=Axis)
    dp: Axis = field(default_factory=Axis)
    tp: Axis = field(default_factory=Axis)

    @property
    def rank(self) -> int:
        return self.world.index

    @property
    def size(self) -> int:
        return self.world.size

    def require_agreement(self, facts: Mapping[str, Any]) -> None:
        """Stop every rank unless all hold the same facts. Ranks that differ would add garbage, or hang."""
        first, *others = self.world.gather_json(facts)
        for rank, theirs in enumerate(others, 1):
            differing = [key for key in {**first, **theirs} if first.get(key) != theirs.get(key)]
            if differing:
                listed = "; ".join(
                    f"{key} is {first.get(key)!r} and {theirs.get(key)!r}" for key in differing
                )
                raise UsageError(f"ranks 0 and {rank} disagree: {listed}. Start every rank in the same way")


@contextlib.contextmanager
def connect(
    device: str | torch.device = "cpu",
    *,
    tp: int = 1,
    threads: int = 1,
    timeout: float = 600,
    shared_memory: bool = True,
) -> Iterator[Mesh]:
    """Join the job that started this process, or stand alone if none did. "cuda" means this rank's own GPU."""
    job, device = current_job(), torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", (job.local_rank if job else 0) % torch.cuda.device_count())
    if job and job.size == job.local_size:
        os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # its monitor would listen on port 28028
    hardware.pin(device, threads)
    ours = not dist.is_initialized()
    if ours and (job is None or job.size == 1):
        yield Mesh(device)
        return

    # Small messages travel by Gloo even between GPUs: they are needed on the host, and can time out cleanly.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if job is not None and ours:
        store = open_store(job, timeout)
        patience = timedelta(seconds=max(timeout, LEAST_PATIENCE_SECONDS))
        dist.init_process_group(backend, store=store, rank=job.rank, world_size=job.size, timeout=patience)
    else:
        store = dist.distributed_c10d._get_default_store()
    rank, size = dist.get_rank(), dist.get_world_size()
    watch = Watch(store, rank, size, timeout)

    def axis(members: list[list[int]]) -> Axis:
        if len(members[0]) == 1:
            return Axis()
        # `Watch` times Gloo's collectives. NCCL's have only its own timeout, which each new group must be told.
        limit = timedelta(seconds=timeout) if device.type == "cuda" else timedelta(days=365)
        groups = [dist.new_group(ranks, limit, backend) for ranks in members]
        joined = Axis(next(g for g, ranks in zip(groups, members, strict=True) if rank in ranks), watch)
        if all(joined.gather_json(shared_memory)):
            joined.share_memory(timeout)
        if device.type == "cuda":
            # NCCL refuses two ranks on one GPU, unless NCCL_HOSTID puts them on different hosts.
            gpu = f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID')}"
            joined.via_host = len(set(joined.gather_json(gpu))) < joined.size
        return joined

    try:
        world = axis([list(range(size))])
        Mesh(device, world).require_agreement({"--tp": tp, "--device": device.type})
        if tp in (1, size):
            mesh = Mesh(device, world, dp=world) if tp == 1 else Mesh(device, world, tp=world)
        else:
            columns = axis([list(range(first, size, tp)) for first in range(tp)])
            rows = axis([list(range(first, first + tp)) for first in range(0, size, tp)])
            mesh = Mesh(device, world, dp=columns, tp=rows)
        yield mesh
        world.barrier()  # a rank that left early would look dead to the others
    finally:
        watch.close()
    # Not after an error: tearing down a group with a lost rank can block.
    if ours:
        dist.destroy_process_group()
