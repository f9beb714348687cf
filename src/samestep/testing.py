"""`samestep check` as an assertion, for pytest or unittest."""

import atexit
import functools
import os
import shlex
from collections.abc import Sequence

from samestep.check import Launcher, Report, check
from samestep.cli.console import printable

__all__ = ["Report", "assert_script_passes", "check_script"]

Arguments = str | Sequence[str | int | float | os.PathLike[str]]


def check_script(
    script: str | os.PathLike[str],
    args: Arguments = (),
    *,
    ranks: int = 2,
    steps: int = 5,
    reference: Arguments | None = None,
    timeout: float = 120.0,
    strict: bool = False,
) -> Report:
    """Check a torchrun-style script, or "-m MODULE", with the options of `samestep check`."""
    return check(
        script,
        _words(args),
        ranks=ranks,
        steps=steps,
        reference=None if reference is None else _words(reference),
        timeout=timeout,
        strict=strict,
        launcher=_launcher(os.getpid()),
    )


def assert_script_passes(
    script: str | os.PathLike[str],
    args: Arguments = (),
    *,
    ranks: int = 2,
    steps: int = 5,
    reference: Arguments | None = None,
    timeout: float = 120.0,
    strict: bool = False,
) -> Report:
    """Raise AssertionError with the report's text unless the verdict is "passed"."""
    __tracebackhide__ = True
    report = check_script(
        script, args, ranks=ranks, steps=steps, reference=reference, timeout=timeout, strict=strict
    )
    if report.verdict != "passed":
        raise AssertionError(printable("\n".join(report.lines())))
    return report


@functools.cache
def _launcher(pid: int) -> Launcher:
    """One for each test process, so that only its first check waits for torch to load."""
    launcher = Launcher()
    atexit.register(lambda: launcher.close() if os.getpid() == pid else None)
    return launcher


def _words(args: Arguments) -> list[str]:
    return shlex.split(args) if isinstance(args, str) else [str(word) for word in args]
