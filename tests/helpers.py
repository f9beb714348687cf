"""Running the command in a process forked from the tests, which saves importing torch each time."""

import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from samestep.cli.main import COMMANDS, main
from samestep.run.trainer import Trainer

# What each fork would otherwise import for itself.
for name in (*(f"cli.{each}" for each in COMMANDS), "cli.display", "run.job", "run.plan", "run.sinks"):
    importlib.import_module(f"samestep.{name}")

# A model that takes a few milliseconds a step. Later flags override earlier ones.
TINY = "--dim 32 --heads 4 --layers 2 --ffn 48 --seq 16 --batch 8 --micro-batch 2 --steps 6 --val-tokens 400"
PATIENCE = 240


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def says_one_thing(self):
        """Whether it wrote one line of error, and below that only commands to try, each under its purpose."""
        _, *rest = self.err.splitlines()
        return len(rest) % 2 == 0 and all(line.startswith("  samestep ") for line in rest[1::2])


def words(args):
    """Strings are split at spaces; paths and lists are taken as they are."""
    pieces = [a.split() if isinstance(a, str) else a if isinstance(a, list) else [a] for a in args]
    return [str(word) for piece in pieces for word in piece]


class Command:
    """`samestep ARGS`, running. `patch()` is called first in the new process; forked ranks inherit its work."""

    def __init__(self, *args, patch=None, env=None, cwd=None):
        self.streams = [tempfile.TemporaryFile(), tempfile.TemporaryFile()]  # noqa: SIM115
        work = (words(args), patch, env or {}, cwd)
        self.process = multiprocessing.get_context("fork").Process(target=self._main, args=work)
        self.process.start()
        self.pid = self.process.pid

    def _main(self, argv, patch, env, cwd):
        os.setsid()
        for number, stream in enumerate(self.streams, 1):
            os.dup2(stream.fileno(), number)
        sys.stdout, sys.stderr = (open(n, "w", encoding="utf-8", closefd=False) for n in (1, 2))  # noqa: SIM115
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # which nohup would have us ignore
        os.environ.update(env)
        if cwd:
            os.chdir(cwd)
        if patch:
            patch()
        sys.exit(main(argv))

    def wait(self, seconds=PATIENCE):
        self.process.join(seconds)
        hung = self.process.is_alive()
        if hung:
            os.killpg(self.pid, signal.SIGKILL)
            self.process.join()
        texts = []
        for stream in self.streams:
            stream.seek(0)
            texts.append(stream.read().decode(errors="replace"))
            stream.close()
        assert not hung, f"the command hung:\n{texts[0]}\n{texts[1]}"
        return Result(self.process.exitcode, *texts)


def command(*args, **options):
    return Command(*args, **options).wait()


def torchrun(ranks, *args, **options):
    """`torchrun ARGS` on this host, as a real process."""
    argv = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *words(args)]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, **options)
    return Result(done.returncode, done.stdout, done.stderr)


@dataclass
class Run:
    folder: Path
    result: Result | None = None

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def rows(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def bits(self):
        """Everything that no layout may change: the hash, and every logged number but the timings."""
        rows = [
            {k: v for k, v in row.items() if k not in ("exchange_ms", "tokens_per_second", "mfu")}
            for row in self.rows
        ]
        return self.summary["weights_sha256"], self.summary["val_loss"], rows


def train(out, *args, **options):
    """`samestep train ARGS --out OUT`, which must succeed."""
    result = command("train", *args, "--out", Path(out), **options)
    assert result.status == 0, result.out + result.err
    return Run(Path(out), result)


def on_two_then_three_ranks(out, *args):
    """Stopped after step 2 on two ranks, and finished on three."""
    assert train(out, *args, "--ranks 2 --stop-after 2").summary["step"] == 2
    return train(out, "--resume --ranks 3")


def at(step, rank, act, once=None):
    """A patch: `act(trainer)` on one rank, as it starts this step. With `once`, only while that file is missing."""

    def patch():
        plain = Trainer.step

        def patched(self, *args):
            if (self.steps_done + 1, self.mesh.rank) == (step, rank) and not (once and once.exists()):
                if once:
                    once.touch()
                act(self)
            return plain(self, *args)

        Trainer.step = patched

    return patch


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
