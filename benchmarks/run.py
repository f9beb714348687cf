"""The trainer's benchmarks. Contenders take short turns, and a ratio is the median over the rounds.

    python benchmarks/run.py tinyshakespeare.txt [ROW ...]

Run it on an otherwise idle Linux machine. docs/benchmarks.md explains the rows.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE
from typing import Any

import optimizers
import torch
from contenders import PRODUCT_SHAPE, PRODUCTS

from samestep.config.presets import PRESETS
from samestep.config.request import Request
from samestep.mesh import hardware
from samestep.run.plan import resolve_run

HERE = Path(__file__).parent
SMALL = PRESETS["small"] | {"tokenizer": "char", "ranks": 2}
MEDIUM = PRESETS["medium"] | {"tokenizer": "openai-community/gpt2", "ranks": 2}
FP32, BF16, COMPILED = {"bf16": False}, {"bf16": True}, {"compile": True}
Figures = dict[str, list[dict[str, float]]]  # for each contender, each round's


def race(
    options: argparse.Namespace, steps: int, rounds: int, contenders: dict[str, tuple[Any, ...]]
) -> Figures:
    """All stay alive and warm, so that a drift in the machine's speed meets them alike.

    A contender is a kind and its settings, and perhaps another checkout whose code is to run.
    """

    def turn(process: subprocess.Popen, count: int) -> dict[str, float]:
        print(count, file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    figures: Figures = {name: [] for name in contenders}
    with contextlib.ExitStack() as stack:
        running = {}
        for name, (kind, settings, *checkout) in contenders.items():
            root = checkout[0] if checkout else HERE.parent
            variables = os.environ | {"PYTHONPATH": str(root / "src")}
            argv = [
                sys.executable,
                root / "benchmarks" / "contenders.py",
                kind,
                json.dumps(settings | {"corpus": [options.corpus]}),
            ]
            running[name] = stack.enter_context(
                subprocess.Popen(argv, stdin=PIPE, stdout=PIPE, text=True, env=variables)
            )
            turn(running[name], 2 * steps)
        for _ in range(options.rounds or rounds):
            for name, process in running.items():
                figures[name].append(turn(process, steps))
    for name, each in figures.items():
        times = sorted(result["seconds"] * 1e3 for result in each)
        spread = f"({times[0]:.1f} to {times[-1]:.1f})"
        print(f"  {name:22}{statistics.median(times):9.1f} ms {spread:20}{each[-1]['peak'] / 1e6:6.0f} MB")
    return figures


def show(measure: str, ratio: float) -> None:
    print(f"{measure:66}{ratio:7.3f}")


def over(figures: Figures, above: str, below: str, key: str = "seconds") -> float:
    return statistics.median(a[key] / b[key] for a, b in zip(figures[above], figures[below], strict=True))


def against_wrappers(
    options: argparse.Namespace, size: str, shape: dict[str, Any], steps: int, rounds: int
) -> None:
    ours = {"ours": ("ours", shape), "ours, Gloo": ("ours", shape | {"shared_memory": False})}
    others = {"passes alone": ("passes", shape), "DDP": ("ddp", shape), "FSDP2": ("fsdp", shape)}
    figures = race(options, steps, rounds, ours | others)
    show(f"{size}: step time over DDP's", over(figures, "ours", "DDP"))
    show(f"{size}: the same without shared memory", over(figures, "ours, Gloo", "DDP"))
    show(f"{size}: the same with no exchange or update", over(figures, "passes alone", "DDP"))
    show(f"{size}: step time over FSDP2's", over(figures, "ours", "FSDP2"))


def small(options: argparse.Namespace) -> None:
    ours = {"ours": SMALL, "ours, fp32": SMALL | FP32}
    ours |= {"ours, no ZeRO": SMALL | {"zero": 0}}
    plain = {"plain": FP32, "plain, compiled": FP32 | COMPILED}
    if hardware.has_bf16("cpu"):
        plain |= {"plain, bf16": BF16, "plain, bf16 compiled": BF16 | COMPILED}
    contenders = {name: ("ours", flags) for name, flags in ours.items()}
    figures = race(
        options, 9, 30, contenders | {name: ("plain", SMALL | flags) for name, flags in plain.items()}
    )
    best = min(plain, key=lambda name: over(figures, name, "plain"))
    show("small: tokens/s over the plain loop's", over(figures, "plain", "ours"))
    show("small: over the plain loop's at its best", over(figures, best, "ours"))
    show("small: fp32 over the plain loop", over(figures, "plain", "ours, fp32"))
    show("small: step time over that with --zero 0", over(figures, "ours", "ours, no ZeRO"))
    against_wrappers(options, "small", SMALL, 9, 30)


def medium(options: argparse.Namespace) -> None:
    contenders = {
        "ours": ("ours", MEDIUM),
        "plain": ("plain", MEDIUM | FP32),
        "ours, fp32": ("ours", MEDIUM | FP32),
    }
    figures = race(options, 1, 5, contenders)
    show("medium: tokens/s over the plain loop's", over(figures, "plain", "ours"))
    show("medium: fp32 over the plain loop", over(figures, "plain", "ours, fp32"))

    ours = {"ours": MEDIUM, "ours, 1 rank": MEDIUM | {"ranks": 1}}
    bare = {"products": ("products", SMALL), "products, 1 rank": ("products", SMALL | {"ranks": 1})}
    figures = race(options, 1, 21, {name: ("ours", flags) for name, flags in ours.items()} | bare)
    model = resolve_run(Request(MEDIUM | {"corpus": (options.corpus,)})).model
    work, peak_work = (
        model.flops_per_token() * MEDIUM["batch"] * MEDIUM["seq"],
        4 * PRODUCTS * math.prod(PRODUCT_SHAPE),
    )
    print(
        f"  bare products: {peak_work / statistics.median(r['seconds'] for r in figures['products']) / 1e9:.0f} GFLOP/s"
    )
    show("medium: share of the matrix-product peak", over(figures, "products", "ours") * work / peak_work)
    show("medium: 2 ranks over 1", over(figures, "ours, 1 rank", "ours"))
    show("bare products: 2 ranks over 1", 2 * over(figures, "products, 1 rank", "products"))
    against_wrappers(options, "medium", MEDIUM, 1, 11)


def memory(options: argparse.Namespace) -> None:
    """DDP keeps glibc's own settings here, which take less memory and more time."""
    lean = MEDIUM | {"recompute": True}
    figures = race(options, 1, 3, {"ours, recompute": ("ours", lean), "DDP": ("ddp-lean", MEDIUM)})
    show("medium, --recompute: peak memory over DDP's", over(figures, "ours, recompute", "DDP", "peak"))
    shapes = {
        f"{count} micro-batches": lean | {"ranks": 1, "micro_batch": 1, "batch": count} for count in (2, 8)
    }
    figures = race(options, 1, 1, {name: ("ours", shape) for name, shape in shapes.items()})
    show(
        "medium: the tree's peak memory, 8 micro-batches on a rank over 2",
        over(figures, *reversed(shapes), "peak"),
    )


def sharding(options: argparse.Namespace) -> None:
    """FSDP2 frees each block after its forward pass here, as ZeRO-3 does."""
    zero3, gloo = MEDIUM | {"zero": 3}, {"shared_memory": False}
    ours = {"--zero 2": MEDIUM | {"zero": 2}, "--zero 3": zero3, "--zero 3, Gloo": zero3 | gloo}
    figures = race(
        options, 1, 7, {name: ("ours", flags) for name, flags in ours.items()} | {"FSDP2": ("fsdp", zero3)}
    )
    for name in ours:
        show(f"medium, {name}: step time over FSDP2's", over(figures, name, "FSDP2"))
    four = zero3 | {"ranks": 4, "micro_batch": 2}
    figures = race(options, 1, 1, {"--zero 3": ("ours", four), "FSDP2": ("fsdp-lean", four)})
    show("medium, --zero 3 on 4 ranks: peak memory over FSDP2's", over(figures, "--zero 3", "FSDP2", "peak"))


def scaling(options: argparse.Namespace) -> None:
    base = SMALL | {"micro_batch": 6}
    shapes = {"small": base, "10x batch": base | {"batch": 120}, "10x parameters": base | {"layers": 40}}
    figures = race(options, 3, 15, {name: ("ours", shape) for name, shape in shapes.items()})
    for name in list(shapes)[1:]:
        show(f"{name}: step time over small's", over(figures, name, "small"))
        show(f"{name}: memory above an idle rank's, over small's", over(figures, name, "small", "growth"))


def shakespeare(options: argparse.Namespace) -> None:
    def timed(*argv: Any, cache: str) -> float:
        began = time.perf_counter()
        variables = os.environ | {"SAMESTEP_CACHE": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        subprocess.run([sys.executable, *argv], env=variables, check=True, capture_output=True)
        return time.perf_counter() - began

    ours, plain, losses = [], [], []
    for seed in range(3):
        with tempfile.TemporaryDirectory() as cold:
            flags = ["--preset", "shakespeare", "--seed", str(seed), "--out", f"{cold}/run"]
            ours.append(timed("-m", "samestep", "train", options.corpus, *flags, cache=cold))
            summary = json.loads(Path(cold, "run", "summary.json").read_text())
            plain.append(timed(HERE / "plain_gpt.py", options.corpus, cache=cold))
        losses.append(summary["val_loss"])
        figures = f"{ours[-1]:.1f} s to {losses[-1]:.4f} with {summary['parameters']:,} parameters"
        print(f"  seed {seed}: ours {figures}; the plain loop's 2,000 steps {plain[-1]:.1f} s")
    show("shakespeare: worst validation loss", max(losses))
    show("shakespeare: the plain loop's time over ours", statistics.median(plain) / statistics.median(ours))


ROWS = {
    "shakespeare": shakespeare,
    "small": small,
    "medium": medium,
    "memory": memory,
    "sharding": sharding,
    "scaling": scaling,
    "optimizers": lambda options: optimizers.main(),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", help="Tiny Shakespeare")
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; default: all")
    parser.add_argument("--rounds", type=int, help="instead of each row's own number")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown rows {', '.join(unknown)}; choose from {', '.join(ROWS)}")
    sys.stdout.reconfigure(line_buffering=True)
    platform = hardware.describe(torch.device("cpu"))
    print(f"{platform['device']}, {hardware.cores()} cores, torch {platform['torch']}")
    for row in options.rows or ROWS:
        ROWS[row](options)
