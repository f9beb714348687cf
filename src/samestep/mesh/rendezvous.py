"""How ranks find each other, under our launcher and under torchrun."""

import os
import socket
import sys
import time
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from samestep.mesh.watch import RankLost, Stopwatch, name_ranks
from samestep.seeds import seed_of

STORE_VARIABLE = "SAMESTEP_STORE"
# Ranks arrive far apart when one of them has to tokenize first, whatever a step's timeout is.
LEAST_PATIENCE_SECONDS = 120.0


@dataclass(frozen=True)
class Job:
    """This process's place in a job that a launcher has started."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    restarts: int
    launcher: str = ""  # names the torchrun agent, which outlives the restarts of its ranks
    may_restart: bool = False  # whether that agent starts its ranks again if they fail


def current_job() -> Job | None:
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return Job(
        rank,
        size,
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        local_size=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        restarts=int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)),
        launcher=_launcher(),
        may_restart=int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0,
    )


def _launcher() -> str:
    # The run id is "none" unless the user gives one, but each agent makes a folder of its own for its logs.
    logs = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")[0]
    marks = socket.gethostname(), os.environ.get("TORCHELASTIC_RUN_ID"), logs
    return f"{seed_of(repr(marks)):x}"


def open_store(job: Job, timeout: float) -> dist.Store:
    """A store for this attempt alone."""
    patience = max(timeout, LEAST_PATIENCE_SECONDS)
    if job.local_size == job.size:
        # Gloo would otherwise listen wherever the host's name resolves to, if it resolves.
        loopback = "lo" if sys.platform == "linux" else "lo0"
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
    if STORE_VARIABLE in os.environ:
        store: dist.Store = dist.FileStore(os.environ[STORE_VARIABLE], -1)
        store.set_timeout(timedelta(seconds=patience))
        return store
    store, _, _ = next(dist.rendezvous("env://", job.rank, job.size, timeout=timedelta(seconds=patience)))
    store = dist.PrefixStore("samestep", store)
    return dist.PrefixStore(_agree_on_attempt(store, job, patience), store)


def _agree_on_attempt(store: dist.Store, job: Job, patience: float) -> str:
    """A name that only the live ranks know.

    torchrun keeps its store across restarts, with the dead ranks' addresses in it. Its restart count
    cannot tell attempts apart, since each host counts only its own failures.
    """
    mine = os.urandom(8).hex()
    if job.rank > 0:
        store.set(f"hello/{job.rank}", mine)
        try:
            attempt = store.get(f"reply/{mine}").decode()
        except RuntimeError as error:
            raise RankLost(f"rank 0 did not join the job within {patience:g} s (--timeout)") from error
        store.set(f"{attempt}/joined/{job.rank}", "")
        return attempt
    missing, waited = list(range(1, job.size)), Stopwatch()
    while missing:
        if waited.read() > patience:
            raise RankLost(f"{name_ranks(missing)} did not join the job within {patience:g} s (--timeout)")
        for rank in missing:
            if store.check([f"hello/{rank}"]):
                store.set(f"reply/{store.get(f'hello/{rank}').decode()}", mine)
        time.sleep(0.01)
        missing = [rank for rank in missing if not store.check([f"{mine}/joined/{rank}"])]
    return mine
