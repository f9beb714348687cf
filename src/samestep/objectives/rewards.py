"""The functions that `--reward FILE.py:NAME` names: which code may run, calling it, and checking its answers.

A run stores each as FILE.py:NAME@HASH, with the hash of its source. It runs only a file that the command itself names.
"""

import asyncio
import contextlib
import copy
import inspect
import math
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from samestep.config.objective import identity_of
from samestep.data.chat.fields import shown
from samestep.engine import noise
from samestep.errors import RunError, UsageError, count_of, retry
from samestep.models import user_code

FLAG = "--reward"
LARGEST = 1e30  # so that fp32 holds the sums
Scores = list[float | None]  # for each completion; None where the function does not apply to it


class RewardError(RunError):
    """Raised on every rank at once, and never in the middle of an update, so that the run can save."""


def target_of(stored: str) -> str:
    return re.sub(r"@[0-9a-f]{16}$", "", stored)


def pinned(named: Sequence[str], known: Sequence[str] = ()) -> tuple[str, ...]:
    """Add each function's hash. One that is `known` keeps that spelling, so a file may move."""
    spellings, found = {identity_of(each): each for each in known}, []
    for target in map(target_of, named):
        path, name = user_code.split_target(target, FLAG)
        identity = f"{name}@{user_code.fingerprint(target, FLAG)[:16]}"
        found.append(spellings.get(identity, f"{path}:{identity}"))
    return tuple(found)


def not_named(stored: Sequence[str]) -> UsageError:
    targets = [target_of(each) for each in stored]
    return UsageError(
        "this run's rewards are your own code, which samestep runs only when the command names it. "
        f"If you trust it, add {FLAG} {' '.join(targets)}",
        retry(reward=targets),
    )


def code_for(stored: Sequence[str], named: Sequence[str]) -> tuple[str, ...]:
    """Choose among the `named` functions the one for each that a run has `stored`. All are pinned.

    For a replay, a function of the same name stands in for source that has changed since.
    """
    chosen = []
    for wanted in map(identity_of, stored):
        namesakes = [each for each in named if identity_of(each).split("@")[0] == wanted.split("@")[0]]
        if not namesakes:
            raise not_named(stored)
        chosen.append(next((each for each in namesakes if identity_of(each) == wanted), namesakes[0]))
    return tuple(chosen)


@dataclass(frozen=True)
class Question:
    """One call's worth: a prompt's completions, with the arguments that TRL gives a reward."""

    where: str
    arguments: Mapping[str, list[Any]]  # prompts, completions, completion_ids, and the record's columns


@dataclass(frozen=True)
class Answer:
    scores: dict[str, Scores]  # by the function's name
    logged: dict[str, str]  # what the functions gave to log_metric and log_extra


class _Hung(BaseException):
    """Not an Exception, which a reward might catch."""


class Rewards:
    def __init__(self, code: Sequence[str], seconds: float, steps: int) -> None:
        """`seconds` is the patience for one rank's share of a step, and `steps` the run's length."""
        self.seconds, self.steps = seconds, steps
        self.functions: dict[str, Callable[..., Any]] = {}
        for target in map(target_of, code):
            name = target.rpartition(":")[2]
            name += f"#{len(self.functions) + 1}" if name in self.functions else ""
            with _printing_aside():
                self.functions[name] = user_code.load(target, user_code.fingerprint(target, FLAG), FLAG)
        self._runner = asyncio.Runner()  # one loop for all calls, since a client may be bound to it
        self._busy = ""

    def answer(self, questions: Sequence[Question], steps_taken: int) -> list[Answer]:
        """Ask everything twice, in two orders and with two seeds, since a replay must get the same answers."""
        try:
            with _time_limit(self.seconds), noise.undisturbed(noise.CPU), _printing_aside():
                first = [self._ask(each, steps_taken, seed=0) for each in questions]
                second = [self._ask(each, steps_taken, seed=1) for each in reversed(questions)][::-1]
        except _Hung:
            raise RewardError(
                f"{self._busy} has not answered within {self.seconds:g} s, which is half of --timeout. "
                "Give it a time limit of its own, or raise --timeout"
            ) from None
        for question, once, twice in zip(questions, first, second, strict=True):
            for name in self.functions:
                if once.scores[name] != twice.scores[name]:
                    raise RewardError(
                        f"the reward {name} answered differently the second time for {question.where}: "
                        f"{once.scores[name]} and then {twice.scores[name]}. No run could repeat that. Make it a "
                        "function of its arguments, without chance, a clock or state"
                    )
        return first

    def _ask(self, question: Question, steps_taken: int, seed: int) -> Answer:
        answer = Answer({}, {})

        def log(name: str, value: Any) -> None:
            answer.logged[str(name)] = str(value)

        for name, function in self.functions.items():
            self._busy = f"the reward {name}, on {question.where},"
            state = SimpleNamespace(global_step=steps_taken, max_steps=self.steps)
            arguments = copy.deepcopy(dict(question.arguments))  # it may change them
            noise.seed(noise.CPU, "reward", seed)
            found = self._call(function, arguments | dict(trainer_state=state, log_metric=log, log_extra=log))
            answer.scores[name] = self._checked(found, len(question.arguments["completions"]))
        return answer

    def _call(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        try:
            parameters = inspect.signature(function).parameters
            takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
            found = function(
                **{name: arguments[name] for name in arguments if takes_all or name in parameters}
            )
            found = self._runner.run(found) if inspect.iscoroutine(found) else found
            found = list(found) if isinstance(found, Iterator) else found
            return _plain(found)
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)[1:]
            theirs = [each for each in frames if f"{os.sep}lib{os.sep}python" not in each.filename] or frames
            place = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
            hint = "" if frames else f". It may take {', '.join(arguments)}"
            raise RewardError(f"{self._busy} raised {type(error).__name__}{place}: {error}{hint}") from error

    def _checked(self, found: Any, count: int) -> Scores:
        if not isinstance(found, list) or len(found) != count:
            what = count_of(len(found), "value") if isinstance(found, list) else shown(found)
            raise RewardError(
                f"{self._busy} returned {what} for {count_of(count, 'completion')}. "
                "It must return a list of that length, with a number for each"
            )
        for score in found:
            if score is not None and not (isinstance(score, int | float) and abs(score) <= LARGEST):
                raise RewardError(
                    f"{self._busy} returned {shown(score)} for a completion. It must be a finite number, at most "
                    f"{LARGEST:g} in size, or None where the reward does not apply"
                )
        return [None if score is None else float(score) for score in found]


def _plain(value: Any) -> Any:
    """With arrays, tensors and tuples as lists and numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value


def sum_of(scores: Mapping[str, Scores]) -> Scores:
    """Each completion's reward: the sum of the functions that apply to it, or None if none does."""
    applying = ([score for score in each if score is not None] for each in zip(*scores.values(), strict=True))
    return [math.fsum(each) if each else None for each in applying]


def _printing_aside() -> contextlib.AbstractContextManager[Any]:
    """Rewards often print, and the command's own output may be JSON."""
    return contextlib.redirect_stdout(sys.stderr)


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Interrupt the block with `_Hung`. Rewards use SIGALRM themselves, so they keep it, and the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        if not finished.is_set() and time.monotonic() >= deadline:
            raise _Hung

    def watch(thread: int) -> None:
        patience = seconds
        while not finished.wait(patience):
            signal.pthread_kill(thread, signal.SIGVTALRM)
            patience = 0.1  # again and again, since a bare `except` may swallow it

    finished, deadline = threading.Event(), time.monotonic() + seconds
    before = signal.signal(signal.SIGVTALRM, interrupt)
    # The thread wakes a reward that waits. One that holds the GIL, as a regular expression does, needs the timer.
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 0.1)
    watcher = threading.Thread(target=watch, args=[threading.get_ident()], daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        signal.signal(signal.SIGVTALRM, before)
