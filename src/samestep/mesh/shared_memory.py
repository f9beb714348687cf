"""Memory that the ranks of one host share, and a barrier and a mailbox in it.

Segments have no name in any file system, so a killed job leaves nothing behind, and a small
/dev/shm does not limit them.
"""

import ctypes
import mmap
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep.mesh.hardware import cores
from samestep.mesh.watch import Stopwatch

Gather = Callable[[Any], list[Any]]

MAILBOX_BYTES = 1 << 20
CACHE_LINE = 64
SPIN_SECONDS = 0.001  # before sleeping, since waking an idle core is slow
NAP_NANOSECONDS = 100_000_000  # between checks that the peer is alive
FUTEX, FUTEX_WAIT, FUTEX_WAKE = 202, 0, 1  # Linux on x86-64


def host_id() -> str | None:
    """Equal for processes that can share memory in this way; None where it is not supported."""
    # The barrier relies on x86 making stores visible in program order.
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return None
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot + os.readlink("/proc/self/ns/pid") + os.readlink("/proc/self/ns/net")
    except OSError:
        return None


def allocate(size: int, first: bool, gather: Gather) -> mmap.mmap | None:
    """Collective: one zeroed segment mapped by every rank, or None for all if any cannot have it."""
    descriptor, segment, path = -1, None, None
    try:
        if first:
            try:
                descriptor = os.memfd_create("samestep")
                os.ftruncate(descriptor, size)
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
            except OSError:
                pass
        path = gather(path)[0]
        if path is None:
            return None
        try:
            with open(path, "r+b") as file:
                segment = mmap.mmap(file.fileno(), size)
        except OSError:
            pass
        return segment if all(gather(segment is not None)) else None
    finally:
        if descriptor >= 0:
            os.close(descriptor)


class Mailbox:
    """A barrier and an all-gather for ranks on one host."""

    @staticmethod
    def bytes_for(ranks: int) -> int:
        return ranks * (CACHE_LINE + 2 * MAILBOX_BYTES)

    def __init__(self, segment: mmap.mmap, index: int, pids: list[int], timeout: float) -> None:
        self.index, self.pids, self.timeout = index, pids, timeout
        # Each rank counts its arrivals in a cache line of its own, modulo 2**32.
        self._arrivals = [
            ctypes.c_uint32.from_buffer(segment, rank * CACHE_LINE) for rank in range(len(pids))
        ]
        # Two sets of slots, used in turn: a rank may write the next message while others read the last.
        slots = torch.frombuffer(segment, dtype=torch.uint8, offset=len(pids) * CACHE_LINE)
        self._slots = slots.view(2, len(pids), -1)
        self._count = 0
        self._spin = SPIN_SECONDS if len(pids) <= cores() else 0.0
        self._syscall = ctypes.CDLL(None).syscall

    def _futex(self, rank: int, operation: int, value: int) -> None:
        nap = (ctypes.c_long * 2)(0, NAP_NANOSECONDS)
        self._syscall(FUTEX, ctypes.byref(self._arrivals[rank]), operation, ctypes.c_uint32(value), nap)

    def barrier(self) -> None:
        behind, self._count = self._count, (self._count + 1) % 2**32
        self._arrivals[self.index].value = self._count
        self._futex(self.index, FUTEX_WAKE, len(self.pids))
        stopwatch = Stopwatch()
        for peer, arrivals in enumerate(self._arrivals):
            while arrivals.value == behind:
                waited = stopwatch.read()
                if waited < self._spin:
                    continue
                if waited > self.timeout:
                    raise TimeoutError("timed out at a barrier")
                try:
                    os.kill(self.pids[peer], 0)
                except ProcessLookupError:
                    if arrivals.value == behind:  # it may have arrived and then finished
                        raise
                self._futex(peer, FUTEX_WAIT, behind)

    def all_gather(self, mine: Tensor, everyone: Tensor) -> None:
        """Bytes [n] -> bytes [ranks, n]."""
        for start in range(0, len(mine), MAILBOX_BYTES):
            chunk = mine[start : start + MAILBOX_BYTES]
            slots = self._slots[self._count % 2, :, : len(chunk)]
            slots[self.index] = chunk
            self.barrier()
            everyone[:, start : start + len(chunk)] = slots
