"""Read where a process is."""

import os
import re
import signal
import sysconfig
from pathlib import Path

Frame = tuple[str, int, str]

# Asks a rank for its stack. Scripts take SIGUSR1 and SIGUSR2 for a scheduler's notice to requeue.
SIGNAL = getattr(signal, "SIGRTMAX", None) or getattr(signal, "SIGINFO", 0)

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parent) + os.sep, "<")


def parse(dump: str) -> list[Frame]:
    """Frames from faulthandler's text, innermost first."""
    return [(file, int(line), function) for file, line, function in _FRAME.findall(dump)]


def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and "site-packages" not in file and "dist-packages" not in file


def in_collective(stack: list[Frame]) -> bool:
    return bool(stack) and stack[0][0].endswith(("distributed_c10d.py", "torch/nn/parallel/distributed.py"))


def may_wait_for_peers(stack: list[Frame]) -> bool:
    """DDP waits inside backward."""
    return bool(stack) and any(
        f"torch/{part}/" in stack[0][0] for part in ("distributed", "nn/parallel", "autograd")
    )


def describe(stack: list[Frame]) -> str:
    for depth, (file, line, _) in enumerate(stack):
        if is_users(file):
            called = [name for path, _, name in stack[:depth] if "torch/" in path]
            called = [name for name in called if name != "wrapper" and not name.startswith("_")]
            return f"at {Path(file).name}:{line}" + (f" in {called[-1]}" if called else "")
    return "at an unknown place"
