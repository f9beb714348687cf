"""What --ops portable costs in time and in validation loss.

    python benchmarks/portable.py cpu                   `small` on one core, over the plain fp32 loop
    python benchmarks/portable.py gpu                   GPT-2's shape, over --ops tuned
    python benchmarks/portable.py loss CORPUS PRESET    against fp32: `small` for 2,000 steps, `medium` for 200

The first run of each also compiles, for about a minute.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import plain_gpt
import torch

from samestep.config.presets import PRESETS
from samestep.config.request import Request
from samestep.run.job import connect_for
from samestep.run.plan import resolve_run
from samestep.run.spec import RunSpec
from samestep.run.trainer import Trainer

PORTABLE = {"ops": "portable", "compile": True}
GPT2 = {"tokenizer": "byte", "vocab_size": 50257, "batch": 16, "micro_batch": 16, "device": "cuda"}
LOSS_STEPS = {"small": 2000, "medium": 200}


def spec_of(preset: str, corpus: Path, **flags: Any) -> RunSpec:
    return resolve_run(Request({"corpus": (str(corpus),), "ranks": 1, **flags}, PRESETS[preset]))


def compare(steps: dict[str, Callable[[], object]], turns: int, clock: Callable[[], float]) -> None:
    """They take turns, so that the machine's moods meet all alike. The first is the baseline."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(turns):
        for name, step in steps.items():
            step()  # compiles, or warms the caches
            for _ in range(3):
                began = clock()
                step()
                seconds[name].append(clock() - began)
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    for name, median in medians.items():
        print(
            f"{name:24}{median * 1e3:8.1f} ms a step  {median / next(iter(medians.values())):.2f}×",
            flush=True,
        )


def step_times(specs: dict[str, RunSpec], turns: int, clock: Callable[[], float], **baseline: Any) -> None:
    with connect_for(next(iter(specs.values()))) as mesh:
        trainers = {name: Trainer(spec, mesh) for name, spec in specs.items()}
        for trainer in trainers.values():
            trainer.start()
        compare(baseline | {name: trainer.step for name, trainer in trainers.items()}, turns, clock)


def cpu(corpus: Path) -> None:
    variants = {
        "portable --compile": PORTABLE,
        "portable": {"ops": "portable"},
        "tuned fp32": {"bf16": False},
    }
    specs = {name: spec_of("small", corpus, device="cpu", **flags) for name, flags in variants.items()}
    model = plain_gpt.Gpt(256, dim=128, heads=4, layers=4, seq=64)
    step_times(
        specs, 6, time.process_time, plain=plain_gpt.stepper(model, torch.randint(256, (100_000,)), 12)
    )


def gpu(corpus: Path) -> None:
    variants = {"tuned": {"ops": "tuned"}, "portable --compile": PORTABLE}
    specs = {name: spec_of("gpt2", corpus, **GPT2, **flags) for name, flags in variants.items()}
    step_times(specs, 2, time.perf_counter)  # a step ends by reading its loss, so the GPU has finished


def loss(corpus: Path, preset: str, seed: int) -> None:
    """Both start from the same weights, so that only the arithmetic differs."""
    flags = {"steps": LOSS_STEPS[preset], "seed": seed}
    specs = [
        spec_of(preset, corpus, **flags, **each) for each in (PORTABLE, {"ops": "reference", "bf16": False})
    ]
    with connect_for(specs[0]) as mesh:
        trainers, losses = [Trainer(spec, mesh) for spec in specs], []
        trainers[0].start()
        trainers[1].weights.master.copy_(trainers[0].weights.master)
        trainers[1].weights.publish()
        for name, trainer in zip(("portable", "fp32"), trainers, strict=True):
            for _ in range(flags["steps"]):
                trainer.step()
            losses.append(trainer.evaluate()["val_loss"])
            print(f"{preset} {name:10}{losses[-1]:.4f}", flush=True)
    print(f"{preset} difference {losses[0] - losses[1]:+.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=("cpu", "gpu", "loss"), nargs="?", default="cpu")
    parser.add_argument("corpus", type=Path, nargs="?")
    parser.add_argument("preset", choices=LOSS_STEPS, nargs="?", default="small")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.measure == "loss":
        loss(args.corpus or parser.error("loss needs a corpus"), args.preset, args.seed)
    else:
        with tempfile.TemporaryDirectory() as folder:
            letters = Path(folder, "letters.txt")
            letters.write_bytes(np.random.default_rng(0).integers(97, 123, 400_000, dtype=np.uint8).tobytes())
            {"cpu": cpu, "gpu": gpu}[args.measure](letters)
