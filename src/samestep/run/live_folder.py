"""The folder of a run under way, kept whole when it is moved or deleted."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from samestep import files
from samestep.checkpoint.manifest import CHECKPOINTS, complete
from samestep.checkpoint.session import LOCK, lock
from samestep.errors import UsageError
from samestep.report.metrics import METRICS, MetricsLog
from samestep.run import run_folder
from samestep.run.stored import read_run_config


class Anchor:
    """Holds a folder open, and so knows it under any name."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)

    def find(self) -> Path | None:
        """Where the folder is now. None if it is deleted, or has moved on a system without /proc."""
        for path in (self.path, Path(os.path.realpath(f"/proc/self/fd/{self._descriptor}"))):
            with contextlib.suppress(OSError):
                if os.path.samestat(path.stat(), os.fstat(self._descriptor)) and path.parts[1:2] != ("proc",):
                    return path
        return None

    def close(self) -> None:
        os.close(self._descriptor)


class LiveFolder:
    """Keeps the run folder's files in place if it is moved or deleted. Only rank 0 has one.

    It writes `texts` there, and opens the metrics after `step`.
    """

    def __init__(self, path: Path, texts: Mapping[str, str], step: int, warn: Callable[[str], None]) -> None:
        self.texts, self.warn = texts, warn
        for name in (*run_folder.OURS, *texts):
            files.remove_drafts(path / name)
        if os.path.lexists(config := path / run_folder.CONFIG):
            try:
                read_run_config(config)
            except UsageError:
                files.set_aside(config)
        for name, text in texts.items():
            files.write_text(path / name, text)
        self.log = MetricsLog(path, step)
        self._anchor, self._locks = Anchor(path), contextlib.ExitStack()

    def mend(self, has_saved: bool) -> str | None:
        """Follow a move, and write again what has been deleted. Returns the folder's path if either happened."""
        old, path = self._anchor.path, self._anchor.find()
        expected = [*self.texts, METRICS, LOCK]
        if has_saved:
            expected.append(CHECKPOINTS)
        if path is None:
            path = files.free_name(old)  # another run may have taken the name
            path.mkdir(parents=True)
            self.warn(f"the run folder {old} is gone; the run makes it again as {path}, and saves there")
        elif missing := [name for name in expected if not (path / name).exists()]:
            self.warn(f"{path / missing[0]} is gone; the run writes it again")
        elif path != old:
            self.warn(f"the run folder {old} has moved to {path}; the run goes on there")
        else:
            if not (path / run_folder.SAVED).exists() and complete(path / CHECKPOINTS):
                (path / run_folder.SAVED).touch()
            return None
        self._anchor.close()
        self._anchor = Anchor(path)
        if not (path / LOCK).exists():
            self._locks.callback(lock(path / LOCK, path, "choose another --out").release)
        for name, text in self.texts.items():
            if not (path / name).exists():
                files.write_text(path / name, text)
        self.log.restore(path)
        return str(path)

    def close(self) -> None:
        self.log.close()
        self._anchor.close()
        self._locks.close()
