"""Train a dozen recipes with a commit's code and with the work tree's, and compare their bits.

    python scripts/compare_hashes.py [COMMIT] [--only NAME ...] [--device cuda]

Moving code must not change a bit. A faster kernel may, if its commit raises the arithmetic revision.
Exits 1 if any recipe differs.
"""

import argparse
import contextlib
import hashlib
import io
import json
import os
import random
import runpy
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMMON = "--batch 6 --micro-batch 2 --steps 4 --val-tokens 300"
TRANSFORMER = "--dim 32 --heads 4 --layers 2 --ffn 48 --seq 16"
EQUILIBRIUM = "--dim 16 --heads 2 --seq 8 --t1 20 --steps 2 --config stored.toml"
# As a stored run has them, so that a newer default is not taken for a change in the arithmetic.
STORED = """format = 1
micro_batch = 2
vocab_size = 260
val_tokens = 300
[eqprop]
free_tol = 1e-3
nudge_tol = 0.025
"""
RECIPES = {
    "adamw": f"{TRANSFORMER} --no-bf16 --ranks 1 --dropout 0.1",
    "adamw-bf16": f"{TRANSFORMER} --bf16 --ranks 2 --tokenizer char --kv-heads 2",
    "muon-bf16": f"{TRANSFORMER} --bf16 --ranks 3 --optimizer muon --no-tie",
    "lamb-tp": f"{TRANSFORMER} --no-bf16 --ranks 2 --tp 2 --optimizer lamb",
    "sgd-slices": f"{TRANSFORMER} --bf16 --ranks 1 --slices 2 --optimizer sgd --momentum 0.9 --recompute",
    "flash": f"{TRANSFORMER} --no-bf16 --ranks 1 --flash --no-qk-norm",
    "long": f"{TRANSFORMER} --bf16 --ranks 1 --seq 128 --steps 2",
    "eqprop": f"{EQUILIBRIUM} --rule eqprop --ranks 2",
    "adjoint": f"{EQUILIBRIUM} --rule adjoint --ranks 1",
    "bptt": f"{EQUILIBRIUM} --rule bptt --ranks 1",
    "stepper": None,
}


def bits_of(name: str, tree: Path, folder: Path, device: str) -> str:
    """A hash of one recipe's final weights and logged numbers. Imports whichever samestep is first on the path."""
    if RECIPES[name] is None:
        return runpy.run_path(str(tree / "examples" / "classifier.py"))["main"](steps=3)[1]
    from samestep.cli.main import main

    out, ranks = folder / name, "--ranks 1 --tp 1" if device == "cuda" else ""
    flags = f"{COMMON} {RECIPES[name]} --device {device} {ranks}".split()
    if main(["train", str(folder / "corpus.txt"), *flags, "--out", str(out)]):
        raise SystemExit(f"the recipe {name} failed with the code in {tree}")
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    summary = json.loads((out / "summary.json").read_text())
    logged = [
        summary["weights_sha256"],
        summary["val_loss"],
        [(row["loss"], row["grad_norm"]) for row in rows if row["step"]],  # step 0 only validates
    ]
    return hashlib.sha256(json.dumps(logged).encode()).hexdigest()


def train_all(tree: Path, names: list[str], device: str) -> None:
    sys.path.insert(0, str(tree / "src"))
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 7))) for _ in range(60)]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        os.environ["SAMESTEP_CACHE"] = folder
        Path(folder, "corpus.txt").write_text(" ".join(draw.choices(words, k=2000)))
        Path(folder, "stored.toml").write_text(STORED)
        with contextlib.chdir(folder):
            hashes = {name: bits_of(name, tree, Path(folder), device) for name in names}
    print(json.dumps(hashes))


def hashes_of(tree: Path, names: list[str], device: str) -> dict[str, str]:
    command = [sys.executable, __file__, "--tree", str(tree), "--device", device, "--only", *names]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-4000:])
    return json.loads(done.stdout.splitlines()[-1])


def compare(commit: str, names: list[str], device: str) -> int:
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", commit, "src", "examples"], stdout=subprocess.PIPE
    )
    if archive.returncode:
        return 2
    with tempfile.TemporaryDirectory() as folder:
        tarfile.open(fileobj=io.BytesIO(archive.stdout)).extractall(folder, filter="data")  # noqa: SIM115
        before = hashes_of(Path(folder), names, device)
    after = hashes_of(ROOT, names, device)
    for name in names:
        verdict = "same" if before[name] == after[name] else "DIFFERENT"
        print(f"{name:12} {before[name][:12]}  {after[name][:12]}  {verdict}")
    return int(before != after)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit", nargs="?", default="HEAD")
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--tree", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.tree:
        train_all(args.tree, args.only, args.device)
    else:
        sys.exit(compare(args.commit, args.only, args.device))
