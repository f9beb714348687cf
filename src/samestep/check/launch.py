"""Start the process that forks ranks, and hand it jobs."""

import contextlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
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

    def run(
        self,
        script: str,
        args: list[str],
        *,
        ranks: int,
        steps: int,
        timeout: float,
        gpus: int,
        fake_cuda: bool,
    ) -> record.Run:
        host = self._start()
        assert host.stdin and host.stdout
        folder = tempfile.mkdtemp(dir=self._folder)
        job = record.Job(
            script, args, ranks, steps, timeout, folder, os.getcwd(), dict(os.environ), gpus, fake_cuda
        )
        try:
            host.stdin.write(json.dumps(asdict(job)).encode() + b"\n")
            host.stdin.flush()
            endings, stalled = pickle.load(host.stdout)
            return record.Run([record.read(job.trace_file(rank)) for rank in range(ranks)], endings, stalled)
        except (EOFError, BrokenPipeError):
            log = Path(self._folder, "host.log").read_text(errors="replace")[-2000:]
            self.close()
            raise RunError(f"the process that starts the ranks died\n{log}".rstrip()) from None
        except BaseException:
            self.close()
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        host, self._host = self._host, None
        if host is None:
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            host.communicate(timeout=2)
        host.kill()
        host.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self) -> "subprocess.Popen[bytes]":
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
        return self._host
