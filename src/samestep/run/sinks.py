"""TensorBoard and Weights & Biases as listeners. Each has its own process, so it cannot hold training up."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from samestep.config.flags import OutputConfig
from samestep.errors import UsageError, retry
from samestep.run.listener import Listener
from samestep.run.spec import RunSpec

PACKAGES = {"tensorboard": "tensorboardX", "wandb": "wandb"}
PATIENCE_SECONDS = 60.0  # for a sink to finish after the last step
MOST_UNSENT_BYTES = 1 << 24


class Listeners(Listener):
    """Several as one."""

    def __init__(self, members: Sequence[Listener]) -> None:
        self.members = members

    def started(self, spec: RunSpec, step: int) -> None:
        for member in self.members:
            member.started(spec, step)

    def stepped(self, row: Mapping[str, Any]) -> None:
        for member in self.members:
            member.stepped(row)

    def warn(self, text: str) -> None:
        for member in self.members:
            member.warn(text)

    def close(self) -> None:
        for member in self.members:
            member.close()


class Sink(Listener):
    """Feeds rows to `report.sink_process` through a pipe that never blocks. Any trouble is one warning."""

    def __init__(self, name: str, complain: Callable[[str], None]) -> None:
        self.name, self.complain = name, complain
        self._process: subprocess.Popen[bytes] | None = None
        self._unsent = bytearray()

    def started(self, spec: RunSpec, step: int) -> None:
        assert spec.out
        self._log = spec.out / f"{self.name}.log"
        # Other ranks wait for this one while its two sinks finish, and must not take it for lost.
        self._patience = min(PATIENCE_SECONDS, spec.config.layout.timeout / 4)
        # -P, or a wandb/ folder of logs in the working directory could pass for the package.
        command = [sys.executable, "-P", "-m", "samestep.report.sink_process", self.name, str(self._patience)]
        try:
            with self._log.open("ab") as log:
                # In its own session, so that Ctrl-C leaves it to write the last rows.
                self._process = subprocess.Popen(
                    command, bufsize=0, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
                )
        except OSError as error:
            return self._give_up(f"could not start ({error})")
        assert self._process.stdin
        self._pipe = self._process.stdin
        os.set_blocking(self._pipe.fileno(), False)
        project, out = spec.config.output.wandb, str(spec.out.resolve())
        self.stepped({"out": out, "step": step, "project": project, "recipe": spec.recipe})

    def stepped(self, row: Mapping[str, Any]) -> None:
        if self._process:
            self._unsent += json.dumps(dict(row)).encode() + b"\n"
            self._send()
        if len(self._unsent) > MOST_UNSENT_BYTES:
            self._give_up("has stopped reading")

    def close(self) -> None:
        if not self._process:
            return
        deadline = time.monotonic() + self._patience
        while self._unsent and time.monotonic() < deadline:
            time.sleep(0.01)
            self._send()
        if not self._process:
            return
        self._pipe.close()
        try:
            if self._process.wait(max(0, deadline - time.monotonic())):
                self._give_up(self._failure())
        except subprocess.TimeoutExpired:
            self._give_up(f"did not finish within {self._patience:g} s of the last step")
        self._process = None

    def _send(self) -> None:
        try:
            del self._unsent[: os.write(self._pipe.fileno(), self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._give_up(self._failure())

    def _failure(self) -> str:
        try:
            return f"failed ({self._log.read_text(errors='replace').splitlines()[-1][:300]})"
        except (OSError, IndexError):
            return "failed"

    def _give_up(self, what: str) -> None:
        if self._process:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self._pipe.close()
        self._process = None
        self._unsent.clear()
        self.complain(f"--{self.name} {what}. Training is not affected, and metrics.jsonl has every step")


def sinks_for(output: OutputConfig, complain: Callable[[str], None]) -> list[Listener]:
    """Nothing is started or imported until rank 0 says that training has begun."""
    names = [name for name in PACKAGES if getattr(output, name)]
    for name in names:
        spec = importlib.util.find_spec(PACKAGES[name])
        if spec is None or spec.origin is None:  # a folder of logs has no origin
            off = "--no-tensorboard" if name == "tensorboard" else "--wandb ''"
            raise UsageError(
                f"--{name} needs {PACKAGES[name]}, from samestep's `{name}` extra: "
                f"pip install {PACKAGES[name]}, or turn it off with {off}",
                retry(**{name: False if name == "tensorboard" else ""}),
            )
    return [Sink(name, complain) for name in names]
