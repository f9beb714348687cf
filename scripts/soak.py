"""Kill, signal or suspend training at random moments, resume on random layouts, and compare with a straight run.

python scripts/soak.py --kills 300 --seed 0
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

import samestep.cli.display
import samestep.run.job  # noqa: F401  (imported once here, so that each forked attempt starts at once)
from samestep.cli.main import main

RECIPE = (
    "--dim 32 --heads 4 --layers 2 --seq 16 --batch 10 --micro-batch 2 --slices 2 --dropout 0.1 --steps 40 "
    "--val-tokens 400 --eval-every 5 --save-every 2"
)
OPTIMIZERS = ("adamw", "muon", "lamb")
STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGXCPU)
PATIENCE = 300


def start(out: Path, flags: str) -> multiprocessing.Process:
    def attempt() -> None:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # also under nohup
        signal.signal(signal.SIGINT, signal.default_int_handler)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with (out.parent / "log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        sys.exit(main(["train", *f"{RECIPE} {flags} --resume".split(), "--out", str(out)]))

    process = multiprocessing.get_context("fork").Process(target=attempt)
    process.start()
    return process


def random_layout(draw: random.Random) -> str:
    ranks = draw.randint(1, 4)
    tp = draw.choice((1, 2)) if ranks % 2 == 0 else 1
    switches = f"{draw.choice(('--recompute', '--no-recompute'))} --{draw.choice(('', 'no-'))}shared-memory"
    return f"--ranks {ranks} --tp {tp} --zero {draw.randint(0, 3)} {switches}"


def outcome(out: Path) -> tuple[str, list[tuple[float, ...]]]:
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    logged = [(row["step"], row["loss"], row["grad_norm"], row.get("val_loss")) for row in rows]
    return json.loads((out / "summary.json").read_text())["weights_sha256"], logged


def running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def finished(out: Path) -> bool:
    summary = json.loads((out / "summary.json").read_text()) if (out / "summary.json").exists() else {}
    return summary.get("step", 0) == summary.get("steps")


def kill_at_random(launcher: multiprocessing.Process, out: Path, draw: random.Random) -> str | None:
    """Wait for a random moment and signal a random process. Returns what happened, or None if it had finished."""
    number, suspended = draw.choice((signal.SIGKILL, draw.choice(STOPS))), draw.random() < 0.1
    moment, pause, choice = (
        draw.choice(("any time", "step", "step", "save", "save")),
        draw.random(),
        draw.random(),
    )
    log, stale = out / "metrics.jsonl", set(out.glob("checkpoints/.step-*"))
    stamp = log.stat().st_mtime_ns if log.exists() else 0
    reached = {
        "any time": lambda: True,
        "step": lambda: log.exists() and log.stat().st_mtime_ns != stamp,
        "save": lambda: bool(set(out.glob("checkpoints/.step-*.partial")) - stale),
    }[moment]
    while launcher.is_alive() and not reached():
        time.sleep(0.002)
    launcher.join(pause * {"any time": 0.6, "step": 0.4, "save": 0.02}[moment])
    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children()]
        if suspended:  # so that the signal finds them all just waking
            for act in (psutil.Process.suspend, psutil.Process.resume):
                for process in family:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        act(process)
                time.sleep(0.05)
        family[int(choice * len(family))].send_signal(number)
    launcher.join(PATIENCE)
    deadline = time.monotonic() + 30
    while any(map(running, family)):
        require(time.monotonic() < deadline, "a process outlived its run", out)
        time.sleep(0.01)
    said = (out.parent / "log").read_text()
    if launcher.exitcode == 0 and finished(out):
        return None
    if launcher.exitcode == 0:
        step = outcome(out)[1][-1][0]
        require(
            (out / f"checkpoints/step-{step:08d}").exists(), "it stopped, but did not save its last step", out
        )
    elif number == signal.SIGKILL:
        require(launcher.exitcode == -9 or "killed by SIGKILL" in said, "it failed for another reason", out)
    else:  # only before training has begun, or after it has ended, is there no handler
        unguarded = "\nrun " not in said or finished(out)
        require(unguarded and launcher.exitcode in (-number, 130), f"it did not survive {number.name}", out)
    return f"{number.name} ({moment})"


def require(holds: bool, problem: str, out: Path) -> None:
    if not holds:
        sys.exit(f"FAILED: {problem}. The last attempt said:\n{(out.parent / 'log').read_text()}")


def soak(folder: Path, kills: int, seed: int) -> None:
    draw, done, runs = random.Random(seed), Counter[str](), 0
    shared_before = set(Path("/dev/shm").glob("*"))
    while done.total() < kills:
        optimizer = OPTIMIZERS[runs % len(OPTIMIZERS)]
        straight, out = folder / optimizer, folder / f"run{runs}"
        if not straight.exists():
            start(straight, f"--optimizer {optimizer} --ranks 1").join()
        while True:
            launcher = start(out, f"--optimizer {optimizer} {random_layout(draw)}")
            if done.total() >= kills:
                launcher.join(PATIENCE)
                require(launcher.exitcode == 0, "the last attempt did not finish", out)
                break
            if (victim := kill_at_random(launcher, out, draw)) is None:
                break
            done[victim] += 1
        require(outcome(out) == outcome(straight), f"run {runs} does not end as the straight run does", out)
        runs += 1
    left = [path for path in set(Path("/dev/shm").glob("*")) - shared_before if path.exists()]
    require(not left, f"shared-memory files were left: {left}", out)
    print(
        f"{done.total()} kills and signals in {runs} runs, each of which ended on its straight run's hash and losses"
    )
    print(", ".join(f"{victim}: {count}" for victim, count in sorted(done.items())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), options.kills, options.seed)
