"""The record of one process, written a step at a time.

A step is some backward passes, then some optimizer calls. It ends at the next backward pass, which shows
the weights that training really goes on with.
"""

import contextlib
import os
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from samestep.check import record
from samestep.check.inside.weights import Weights
from samestep.check.record import Facts, Job, Step


class Recorder:
    """What all hooks share. `before_finish` holds their last words, in order."""

    def __init__(self, job: Job, rank: int) -> None:
        self.job, self.rank, self.pid = job, rank, os.getpid()
        self.facts = Facts()
        self.flags = self.facts.flags
        self.weights = Weights(self.facts)
        self.step = Step()
        self.stepped_by: set[int] = set()  # the optimizers of this step, by id
        self.steps = self.passes = 0  # completed so far
        self.forward_depth = self.step_depth = 0  # calls of modules, and of optimizers, that are under way
        self.in_loader = False
        self.finished = False
        self.before_finish: list[Callable[[], None]] = []

    @property
    def active(self) -> bool:
        return not self.finished and os.getpid() == self.pid  # not in a DataLoader's worker

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """An error of ours must not look like the script's, nor be swallowed by it."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.give_up(f"the script could not be observed ({type(error).__name__}: {str(error)[:300]})")

    def give_up(self, reason: str) -> NoReturn:
        self.facts.unsupported = reason
        self._write(self.facts)
        os._exit(1)

    def discard_step(self) -> None:
        self.step, self.stepped_by = Step(), set()

    def end_step(self) -> None:
        """Write the step, if it has updated the weights. After the last one, this never returns."""
        if self.step.stepped:
            self._write_step()
            if self.steps == self.job.steps:
                self.finish(done=True)
                self.wait()

    def finish(self, done: bool = False) -> None:
        """Write what is left. `done` tells the host that this rank need not run any further."""
        if self.finished:
            return
        self.finished = True
        with self.guard():
            if self.step.stepped:
                self.step.last = True
                self._write_step()
            self._write(self.facts)  # what follows runs the script's samplers, which may hang
            for last_word in self.before_finish:
                last_word()
        self.facts.complete = True
        self._write(self.facts)
        if done:
            self.job.done_file(self.rank).touch()

    def wait(self) -> NoReturn:
        # Not an exit: peers may still be reading what this rank sent.
        while True:
            time.sleep(60)

    def _write_step(self) -> None:
        step = self.step
        self.discard_step()
        step.settled = step.stepped if "sharded" in self.flags else self.weights.values()
        self._write(step)
        if not self.steps:
            self._write(self.facts)  # in case this rank is killed
        self.steps += 1

    def _write(self, item: Step | Facts) -> None:
        record.append(self.job.trace_file(self.rank), item)
