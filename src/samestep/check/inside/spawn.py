"""Scripts that start their own ranks. The ranks exist already, so each takes the call that is its own."""

import sys
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

import torch.distributed as dist
import torch.multiprocessing

from samestep.check import stacks
from samestep.check.inside.patch import Call, around
from samestep.check.record import Job


def install(job: Job, rank: int, give_up: Callable[[str], NoReturn]) -> None:
    def resized(args: Sequence[Any]) -> list[Any]:
        """For the single process, with a world size of 1 in the one argument that can be it.

        If that is the wrong one, the script asks for a larger world, and the rendezvous gives up.
        """
        places = [place for place, arg in enumerate(args) if type(arg) is int and arg == job.checked_ranks]
        return [job.ranks if places == [place] else arg for place, arg in enumerate(args)]

    def spawn(_: Call, fn: Call, args: Sequence[Any] = (), nprocs: int = 1, *rest: Any, **kw: Any) -> None:
        if nprocs == 0:
            raise RuntimeError("asked to spawn no processes, as happens when CUDA has no device")
        if nprocs != job.ranks and (nprocs != job.checked_ranks or job.checked_ranks not in args):
            give_up(f"the script spawns {nprocs} processes of its own, and {job.ranks} was asked for")
        fn(rank, *(args if nprocs == job.ranks else resized(args)))

    around("spawn", torch.multiprocessing)(spawn)
    around("start_processes", torch.multiprocessing)(spawn)

    taken: list[BaseProcess] = []

    @around("start", BaseProcess)
    def _(start: Call, process: Any) -> None:
        # `Process(target=f, args=(rank, ...))` in a loop: the n-th is given n.
        given_rank = any(type(arg) is int and arg == len(taken) for arg in process._args)
        if dist.is_initialized() and not taken:
            given_rank = False
        if not given_rank or process.daemon or not stacks.is_users(sys._getframe(2).f_code.co_filename):
            return start(process)
        taken.append(process)
        process.join = lambda timeout=None: None
        if len(taken) == rank + 1:
            process._args = resized(process._args)
            process.run()
