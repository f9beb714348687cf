"""The memory estimate over the measured peak, and how export and start-up grow with their input. Linux only.

    python benchmarks/limits.py [memory] [all-memory] [growth]

A rank's peak is the largest resident size of any process. The host's is the largest sum of their proportional
sizes, in which shared pages count once, sampled every 50 ms. It comes out too low while other programs use torch.
"""

import contextlib
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

WIDE = "--dim 512 --layers 8 --seq 16 --batch 2 --no-bf16"
LONG = "--dim 256 --layers 6 --seq 256 --batch 16 --micro-batch 16"
CASES = [f"{WIDE} --ranks 1", f"{WIDE} --ranks 1 --save-every 1", f"{WIDE} --ranks 2 --zero 3 --save-every 1"]
MORE_CASES = [
    "--dim 32 --layers 2 --ranks 1",
    f"{WIDE} --ranks 2 --zero 0",
    f"{WIDE} --ranks 2 --zero 1 --bf16 --save-every 1",
    f"{WIDE} --ranks 3 --zero 1 --batch 7 --micro-batch 1 --no-shared-memory",
    f"{WIDE} --ranks 2 --zero 2 --batch 4 --micro-batch 1",
    f"{WIDE} --ranks 2 --tp 2",
    f"{WIDE} --ranks 2 --optimizer muon --bf16",
    f"{WIDE} --ranks 1 --optimizer lamb",
    f"{LONG} --ranks 1 --no-bf16",
    f"{LONG} --ranks 1 --bf16",
    f"{LONG} --ranks 1 --no-bf16 --recompute",
    "--dim 256 --layers 2 --seq 128 --batch 8 --vocab-size 50000 --no-bf16 --ranks 1",
    "--rule eqprop --dim 128 --seq 64 --batch 16 --micro-batch 16 --t1 10 --steps 1 --ranks 1",
]


def peaks(argv: list[str]) -> tuple[int, int]:
    process, host = psutil.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        with contextlib.suppress(psutil.Error):
            host = max(host, sum(each.memory_full_info().pss for each in (process, *process.children())))
        time.sleep(0.05)
    assert ended[1] == 0, f"{argv} failed"
    return ended[2].ru_maxrss * 1024, host


def memory(folder: Path, cases: list[str]) -> None:
    for number, flags in enumerate(cases):
        argv = [sys.executable, "-m", "samestep", "train", *f"--steps 3 --val-tokens 2000 {flags}".split()]
        plan = subprocess.check_output([*argv, "--dry-run"], text=True, stderr=subprocess.DEVNULL)
        sizes = re.findall(r"([\d.]+) (MB|GB)", plan[plan.index("\nmemory") :])
        estimates = [float(size) * {"MB": 1e6, "GB": 1e9}[unit] for size, unit in sizes[:2]]
        measured = peaks([*argv, "--out", str(folder / f"memory{number}")])
        ratios = [f"{a / b:.2f} of {b / 1e6:5,.0f} MB" for a, b in zip(estimates, measured, strict=True)]
        print(f"rank {ratios[0]}   host {ratios[1]}   {flags}", flush=True)


def cpu_seconds(*arguments: object) -> float:
    """Of a command, without the time that importing takes."""
    import samestep.cli.display
    import samestep.run.job  # noqa: F401
    from samestep.cli.main import main

    def quietly() -> None:
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        sys.exit(main([word for argument in arguments for word in str(argument).split()]))

    before, process = sum(os.times()[2:4]), multiprocessing.get_context("fork").Process(target=quietly)
    process.start()
    process.join()
    assert process.exitcode == 0, f"{arguments} failed"
    return sum(os.times()[2:4]) - before


def growth(folder: Path) -> None:
    tiny = "--dim 8 --heads 2 --seq 8 --batch 1 --steps 9 --val-tokens 0 --ranks 1"
    seconds: dict[str, list[float]] = {}
    for scale in (1, 10):
        deep, long, tokens = folder / f"deep{scale}", folder / f"long{scale}", folder / f"tokens{scale}.bin"
        np.random.default_rng(0).integers(0, 256, 10_000_000 * scale, np.uint16).tofile(tokens)
        commands = {
            "first step, 12 layers": ("train", tiny, "--stop-after 1 --layers", 12 * scale, "--out", deep),
            "resume, 12 layers": ("train --resume --stop-after 2 --out", deep),
            "export, 12 layers": ("export", deep, deep / "exported"),
            "first step, 20 MB of tokens": ("train", tokens, tiny, "--stop-after 1 --out", long),
            "resume, 20 MB of tokens": ("train --resume --stop-after 2 --out", long),
        }
        for name, command in commands.items():
            seconds.setdefault(name, []).append(cpu_seconds(*command))
    for name, (usual, tenfold) in seconds.items():
        print(f"{name:28}{usual:5.2f} CPU s; at ten times that, {tenfold:5.2f}: {tenfold / usual:.1f} times")


if __name__ == "__main__":
    wanted = sys.argv[1:] or ["memory", "growth"]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SAMESTEP_CACHE"] = str(Path(scratch, "cache"))
        if {"memory", "all-memory"} & {*wanted}:
            memory(Path(scratch), CASES + MORE_CASES * ("all-memory" in wanted))
        if "growth" in wanted:
            growth(Path(scratch))
