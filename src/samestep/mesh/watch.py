"""Finding out which rank the others are waiting for."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from samestep.errors import RunError

POLL_SECONDS = 0.25
ANSWER_SECONDS = 3.0
LONGEST_NAP_SECONDS = 2 * POLL_SECONDS


class RankLost(RunError):
    """This rank is healthy, but another has died or gone silent."""

    def __init__(self, message: str, hung: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.hung = list(hung)  # the ranks that let the timeout pass


def name_ranks(ranks: list[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {', '.join(map(str, ranks))}"


class Stopwatch:
    """Counts the time that this process has been awake, if it is read at least every `POLL_SECONDS`.

    A longer gap means that the process was suspended, and with it, as a rule, the ranks that it waits for.
    """

    def __init__(self) -> None:
        self._seconds, self._last = 0.0, time.monotonic()

    def read(self) -> float:
        before, self._last = self._last, time.monotonic()
        self._seconds += min(self._last - before, LONGEST_NAP_SECONDS)
        return self._seconds


class Watch:
    """Answers roll calls from a thread, and holds one when a collective fails.

    The backend's own error comes from a healthy rank and often blames another healthy one.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.store, self.rank, self.size, self.timeout = store, rank, size, timeout
        self._waiting = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._answer, daemon=True)
        self._thread.start()

    def _answer(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store's host may go first
            while not self._closed.wait(POLL_SECONDS):
                if self._waiting and self.store.check(["roll-call"]):
                    self.store.set(f"waiting/{self.rank}", "")

    def _silent(self) -> list[int]:
        silent = list(range(self.size))
        try:
            self.store.set(f"waiting/{self.rank}", "")
            self.store.set("roll-call", "")
            waited = Stopwatch()
            while silent and waited.read() < ANSWER_SECONDS:
                time.sleep(POLL_SECONDS)
                silent = [rank for rank in silent if not self.store.check([f"waiting/{rank}"])]
        except RuntimeError:
            return []
        return silent

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Wrap a collective, so that its failure names the rank at fault."""
        began, self._waiting = time.monotonic(), True
        try:
            yield
        except torch.OutOfMemoryError:  # this rank's own trouble, though it is a RuntimeError
            raise
        except (RuntimeError, TimeoutError, ProcessLookupError) as error:
            late = time.monotonic() - began >= self.timeout
            silent = self._silent()
            if not silent:
                raise RankLost(f"rank {self.rank} lost contact with the other ranks: {error}") from error
            how = (
                f"was silent for {self.timeout:g} s (--timeout, or timeout=)"
                if late
                else "died or stopped answering"
            )
            cause = " ".join(str(error).split())[:200]
            raise RankLost(
                f"{name_ranks(silent)} {how}; rank {self.rank} saw: {cause}", silent if late else ()
            ) from error
        finally:
            self._waiting = False

    def wait(self, work: dist.Work, group: dist.ProcessGroup) -> None:
        """Wait for a collective of Gloo's, whose own timeout would count the time spent suspended."""
        waited = Stopwatch()
        try:
            while not work.is_completed():
                if waited.read() > self.timeout:
                    raise TimeoutError("timed out in a collective")
                with contextlib.suppress(RuntimeError):  # the nap is over, or the last line will raise it
                    work.wait(timedelta(seconds=POLL_SECONDS))
        except BaseException:
            # The group's destructor would wait for the collective, and the process could never exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
            raise
        work.wait()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(ANSWER_SECONDS)
