"""Start the process that forks ranks, and hand it jobs."""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from samestep.check import record
from samestep.errors import RunError


class Launcher:
    """Imports torch once, in a process of its own, for any number of runs.

    That process ends its ranks and removes its folder when its standard input closes, which also
    happens when this one is killed.
    """

    def __init__(self) -> None:
        self._host: subprocess.Popen[bytes] | None = None
        self._folder = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def scratch(self) -> Iterator[str]:
        """A folder for the runs of one check."""
        self._start()
        with tempfile.TemporaryDirectory(dir=self._folder, ignore_cleanup_errors=True) as folder:
            yield folder

    def run(self, job: record.Job) -> record.Run:
        host = self._host
        assert host and host.stdin and host.stdout
        try:
            pickle.dump(job, host.stdin)
            host.stdin.flush()
            endings, stalled = pickle.load(host.stdout)
            traces = [record.read(job.trace_file(rank)) for rank in range(job.ranks)]
            return record.Run(job, traces, endings, stalled)
        except (EOFError, BrokenPipeError):
            log = Path(self._folder, "host.log").read_text(errors="replace")[-2000:]
            self.close()
            raise RunError(f"the process that starts the ranks died\n{log}".rstrip()) from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        host, self._host = self._host, None
        if host is None:
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            host.communicate(timeout=2)
        host.kill()
        host.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self) -> None:
        if self._host is None or self._host.poll() is not None:
            self.close()
            self._folder = tempfile.mkdtemp(prefix="samestep-check-")
            # Thread pools do not survive a fork. One thread a rank is torchrun's default too.
            threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
            with Path(self._folder, "host.log").open("wb") as log:
                self._host = subprocess.Popen(
                    [sys.executable, "-P", "-m", "samestep.check.inside.host", self._folder],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env={**os.environ, **threads, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                    start_new_session=True,
                )
