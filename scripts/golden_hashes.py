"""Train a few tiny recipes with --ops portable, and compare their hashes with the ones that every machine gives.

    python scripts/golden_hashes.py [--only NAME ...] [--device cuda] [--compile] [other flags of the layout]

Exits 1 if any differs. These hashes may change only with the version of docs/reference/portable.md.
"""

import argparse
import contextlib
import hashlib
import io
import json
import sys
import tempfile
from pathlib import Path

from samestep.cli.main import main

CORPUS = "".join(f"{number}\n" for number in range(1, 3001))  # what `seq 3000` prints
SHAPE = "--dim 24 --heads 4 --layers 2 --ffn 40 --seq 12 --batch 6 --micro-batch 2 --steps 5 --warmup 2 --val-tokens 49"
RECIPES = {
    "readme": "--dim 32 --layers 2 --batch 4 --steps 10",
    "adamw": f"{SHAPE} --kv-heads 2 --dropout 0.1 --clip 0.5 --val-tokens 25",
    "lora": "--lora 2 --batch 6 --micro-batch 2 --steps 3 --seed 1 --val-tokens 25",  # of adamw's model
    "muon": f"{SHAPE} --optimizer muon --schedule wsd --no-tie --slices 2",
    "lamb": f"{SHAPE} --optimizer lamb --no-qk-norm --bias-correction lr --slices 2",
    "sgd": "--dim 8 --heads 1 --layers 1 --seq 300 --batch 7 --micro-batch 7 --steps 2 --val-tokens 301 "
    "--optimizer sgd --momentum 0.9 --schedule constant",  # two bands of attention, and two chunks of the loss
}
# The start of `weights_sha256`, and of a hash of everything that is logged but the timings.
GOLDEN = {
    "readme": ("7f673e8c58f9fb2e", "ff779ea768bb16ae"),
    "adamw": ("28887f600b1f8ace", "29f472889952d823"),
    "lora": ("688c83f64be869d0", "ebf7dbd6815f944f"),
    "muon": ("2383a4f58a583725", "f0e1bca7d5281202"),
    "lamb": ("119a55595da00cb0", "fe15d42a75371afc"),
    "sgd": ("ac67240959c96d88", "6263a59ebab17a7b"),
}


def hashes_of(run: Path) -> tuple[str, str]:
    summary = json.loads((run / "summary.json").read_text())
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    logged = [[row[name] for name in ("loss", "lr", "grad_norm", "hash")] for row in rows if row["step"]]
    digest = hashlib.sha256(json.dumps([logged, summary["val_loss"]]).encode()).hexdigest()
    return summary["weights_sha256"][:16], digest[:16]


def arguments(name: str, folder: Path) -> list[str]:
    """For `samestep train`. What the recipe needs is made in `folder`."""
    (folder / "numbers.txt").write_text(CORPUS, newline="\n")
    recipe = [str(folder / "numbers.txt"), "--ops", "portable", *RECIPES[name].split()]
    return [*recipe, "--init", str(folder / "adamw")] if name == "lora" else recipe


def check(names: list[str], flags: list[str], folder: Path) -> bool:
    matches = []
    for name in [name for name in RECIPES if name in names or (name == "adamw" and "lora" in names)]:
        with contextlib.redirect_stdout(io.StringIO()):
            if main(["train", *arguments(name, folder), "--ranks", "1", *flags, "--out", str(folder / name)]):
                raise SystemExit(f"the recipe {name} failed")
        found = hashes_of(folder / name)
        matches.append(found == GOLDEN.get(name))
        print(f"{name:8}", *found, "same" if matches[-1] else "DIFFERENT", flush=True)
    return all(matches)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    args, layout = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not check(args.only, layout, Path(scratch)))
