"""How far the equilibrium transformer's validation loss is behind an ordinary one-layer transformer's.

    python benchmarks/eqprop_gap.py tinyshakespeare.txt                     # about 15 core-minutes
    python benchmarks/eqprop_gap.py tinyshakespeare.txt --changes --steps 500 --seeds 1

Every model sees the same tokens. Runs are kept in --out, and the same command continues where it was stopped.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

ORDINARY = "--dim 64 --heads 4 --seq 32 --batch 16 --layers 1 --ffn 170 --no-tie --wd 1e-4 --no-bf16"
RATE = "--max-lr 0.01 --min-lr 0 --schedule wsd"
RECIPES = {"ordinary": ORDINARY, "preset": "--preset eqprop"}
CHANGES = {
    "default": "--rule eqprop",
    "rotary": "--rule eqprop --rotary",
    "gated": "--rule eqprop --gated",
    "qk-gain": "--rule eqprop --qk-gain 2",
    "rate": f"--rule eqprop {RATE}",
    "muon": f"--rule eqprop {RATE} --optimizer muon",
    "small-embeddings": "--rule eqprop --embed-std 0.3",
    "no-penalty": "--rule eqprop --jacreg 0",
    "preset-adamw": "--preset eqprop --optimizer adamw",
    "preset-strong-penalty": "--preset eqprop --jacreg 0.4",
    "ordinary-muon": f"{ORDINARY} {RATE} --optimizer muon",
}


def summary(corpus: Path, flags: str, out: Path) -> dict:
    command = [sys.executable, "-m", "samestep", "train", corpus, "--tokenizer", "char", "--eval-every", "0"]
    done = subprocess.run(
        [*command, *flags.split(), "--out", out, "--resume"], capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads((out / "summary.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--steps", type=int, nargs="+", default=[500, 2000])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--changes", action="store_true", help="also try the preset's changes one at a time")
    parser.add_argument("--out", type=Path, default=Path("runs/eqprop-gap"))
    args = parser.parse_args()

    print("| model | steps | parameters | each seed | mean | behind |\n" + "|---" * 6 + "|")
    for steps in args.steps:
        ordinary = None
        for name, flags in (RECIPES | CHANGES if args.changes else RECIPES).items():
            runs = [
                summary(
                    args.corpus, f"{flags} --steps {steps} --seed {seed}", args.out / f"{name}-{steps}-{seed}"
                )
                for seed in range(args.seeds)
            ]
            losses, size = [run["val_loss"] for run in runs], runs[0]["parameters"]
            mean = statistics.mean(losses)
            ordinary = ordinary or (mean, size)
            each = ", ".join(f"{loss:.3f}" for loss in losses)
            cells = (
                name,
                steps,
                f"{size / ordinary[1]:.2f}×",
                each,
                f"{mean:.3f}",
                f"{mean - ordinary[0]:+.3f}",
            )
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
