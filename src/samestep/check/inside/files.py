"""Note which files the script touches: one run may resume from what the other saved."""

import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from samestep.check import stacks
from samestep.check.inside.patch import around
from samestep.check.record import Facts, Job

_MOST = 2000  # paths of each kind


def install(job: Job, facts: Facts) -> None:
    ignored = (os.path.dirname(job.folder), "/dev/", "/proc/", "/sys/")
    scratch = tempfile.gettempdir()

    def note(file: object, writing: bool) -> None:
        if not isinstance(file, str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(file))
        if path.startswith(ignored) or path == scratch or "__pycache__" in path or not stacks.is_users(path):
            return
        kinds = [facts.wrote] if writing else [facts.read]
        if writing and facts.start:
            kinds.append(facts.wrote_in_training)
        for paths in kinds:
            if len(paths) < _MOST:
                paths.add(path)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            note(args[0], writing=bool(args[2] & (os.O_WRONLY | os.O_RDWR)))
        elif event == "os.rename":
            note(args[1], writing=True)

    sys.addaudithook(audit)

    @around("save", torch)
    def _(save: Callable[..., None], obj: object, f: object, *args: Any, **kwargs: Any) -> None:
        note(f, writing=True)  # it opens the file in C++, where the audit hook does not see
        save(obj, f, *args, **kwargs)
