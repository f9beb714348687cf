"""The process that forks ranks: read a job, run it to its end, answer, and leave nothing running."""

import contextlib
import gc
import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import torch._dynamo  # noqa: F401  (the first optimizer imports it; pay for that once, before the forks)

from samestep.check import stacks
from samestep.check.inside import rank as rank_main
from samestep.check.record import Ending, Job

_OUTPUT_KEPT = 8000  # bytes for each rank
_QUIET = 10.0  # seconds in which no rank computes, before we look for a deadlock
_GRACE = 3.0  # seconds for other ranks to finish writing after one has crashed


class _Rank:
    def __init__(self, job: Job, rank: int, port: int, group: int, unwanted: list[int]) -> None:
        self.job, self.rank = job, rank
        self.status: int | None = None
        self.output = b""
        self.pipe, write = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.setpgid(0, group)
                for descriptor in (*unwanted, self.pipe):
                    os.close(descriptor)
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(write, 1)
                os.dup2(write, 2)
                rank_main.run(job, rank, port)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
        with contextlib.suppress(OSError):
            os.setpgid(self.pid, group)  # whichever of the two runs first
        os.close(write)
        os.set_blocking(self.pipe, False)

    def poll(self) -> None:
        if self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        with contextlib.suppress(BlockingIOError):
            self.output = (self.output + os.read(self.pipe, 1 << 20))[-_OUTPUT_KEPT:]

    @property
    def done(self) -> bool:
        return self.job.done_file(self.rank).exists()

    def progress(self) -> int:
        file = self.job.trace_file(self.rank)
        return file.stat().st_size if file.exists() else 0

    def cpu_seconds(self) -> float | None:
        """None unless the process is known to be asleep."""
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
            if fields[0] == b"S":
                return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        return None

    def stack(self) -> list[stacks.Frame]:
        file = self.job.stack_file(self.rank)
        if self.status is not None or not file.exists():
            return []
        known = size = file.stat().st_size
        os.kill(self.pid, stacks.SIGNAL)
        for _ in range(30):
            time.sleep(0.1)
            before, size = size, file.stat().st_size
            if known < size == before:
                break
        return stacks.parse(file.read_bytes()[known:].decode(errors="replace"))


def _watch(job: Job, ranks: list[_Rank]) -> str | None:
    """Wait until every rank is done or gone. If that will not happen, say why."""
    progress, moved = 0, time.monotonic()
    quiet_since, quiet_cpu = moved, 0.0
    crashed = None
    while True:
        if select.select([0, *(rank.pipe for rank in ranks if rank.status is None)], [], [], 0.02)[0][:1] == [
            0
        ]:
            raise EOFError  # nothing is sent during a job, so the launcher has gone
        for rank in ranks:
            rank.poll()
        now = time.monotonic()
        busy = [rank for rank in ranks if rank.status is None and not rank.done]
        if crashed is None and any(rank.status and not rank.done for rank in ranks):
            crashed = now
        if not busy or (crashed is not None and now - crashed > _GRACE):
            return None
        if (written := sum(rank.progress() for rank in ranks)) != progress:
            progress, moved = written, now

        seconds = [rank.cpu_seconds() for rank in busy]
        cpu = sum(filter(None, seconds))
        if None in seconds or abs(cpu - quiet_cpu) > 0.3 * len(busy):
            quiet_since, quiet_cpu = now, cpu
        if now - quiet_since > _QUIET:
            if all(stacks.may_wait_for_peers(rank.stack()) for rank in busy):
                return "deadlock"
            quiet_since = now
        if now - moved > job.timeout and crashed is None:
            return "deadlock" if job.timeout > _QUIET and _spinning(busy) else "timeout"


def _spinning(ranks: list[_Rank]) -> bool:
    """Is every rank stuck in one collective? NCCL spins while it waits, so it is never quiet."""
    found = [rank.stack() for rank in ranks]
    if not all(map(stacks.in_collective, found)):
        return False
    time.sleep(_GRACE)
    return found == [rank.stack() for rank in ranks]


def _run(job: Job, answers: int) -> tuple[list[Ending], str | None]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]  # for scripts that read MASTER_PORT; ranks meet through a file
    # Ranks and their workers share this shell's process group. It kills them all if we are killed.
    guard = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=subprocess.PIPE, process_group=0)
    assert guard.stdin
    ranks: list[_Rank] = []
    try:
        for rank in range(job.ranks):
            ranks.append(_Rank(job, rank, port, guard.pid, [answers, guard.stdin.fileno()]))
        stalled = _watch(job, ranks)
        endings = []
        for each in ranks:
            stack = each.stack() if stalled and not each.done else []
            endings.append(Ending(each.status, each.done, each.output.decode(errors="replace"), stack))
        return endings, stalled
    finally:
        os.killpg(guard.pid, signal.SIGKILL)
        guard.communicate()
        for each in ranks:
            os.close(each.pipe)
            if each.status is None:
                os.kill(each.pid, signal.SIGKILL)  # in case the script left the group
                os.waitpid(each.pid, 0)


def main(folder: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    gc.freeze()  # ranks then share these pages, and a search for modules skips them
    try:
        with contextlib.suppress(EOFError, BrokenPipeError):
            while True:
                pickle.dump(_run(pickle.load(sys.stdin.buffer), answers.fileno()), answers)
                answers.flush()
    except Exception:
        traceback.print_exc()
        os._exit(1)  # the launcher reads our log, then removes the folder
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
