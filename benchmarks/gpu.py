"""On one GPU: race a compiled GPT with nanoGPT's GPU settings.

python benchmarks/gpu.py tinyshakespeare.txt [--only small baby medium gpt2] [--flags "..."]

Contenders compile side by side, and then take turns with the GPU to themselves.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import plain_gpt
import torch

from samestep.cli import display
from samestep.cli.main import main


class Shape(NamedTuple):
    layers: int
    dim: int
    heads: int
    seq: int
    batch: int
    flags: str  # the rest of our model
    vocab_size: int  # the baseline's, which nanoGPT pads
    micro_batch: int  # the baseline's
    steps: int  # in one turn


SHAPES = {
    "small": Shape(4, 128, 4, 64, 12, "--tokenizer char", 65, 12, 150),
    "baby": Shape(6, 384, 6, 256, 64, "--tokenizer char", 65, 64, 60),
    "medium": Shape(12, 384, 12, 256, 64, "--ffn 1536 --vocab-size 50257", 50304, 64, 20),
    "gpt2": Shape(12, 768, 12, 1024, 128, "--vocab-size 50257", 50304, 32, 3),
}
ROUNDS, WARM_UP = 3, 5


def turn_taker(shape: Shape) -> Callable[[int], None]:
    """To be called after each step. Between turns it prints the last one's figures, and waits for a line."""
    began = time.perf_counter()

    def stepped(step: int) -> None:
        nonlocal began
        turn, place = divmod(step - WARM_UP, shape.steps + 1)
        if turn >= 0 and place in (0, 1):  # the first step of a turn wakes the GPU, and is not timed
            torch.cuda.synchronize()
            if place == 0:
                rate = shape.steps * shape.batch * shape.seq / (time.perf_counter() - began)
                torch.cuda.empty_cache()  # for the others
                print(json.dumps([rate, torch.cuda.max_memory_allocated() / 2**30]), flush=True)
                if not sys.stdin.readline():
                    os._exit(0)
            began = time.perf_counter()

    return stepped


def ours(corpus: Path, shape: Shape, flags: str) -> None:
    """The command itself, with its log."""
    stepped = turn_taker(shape)

    def hear(_: object, row: Mapping[str, Any]) -> None:
        stepped(row["step"])

    display.Progress.stepped = hear
    model = f"--layers {shape.layers} --dim {shape.dim} --heads {shape.heads} --seq {shape.seq} {shape.flags}"
    run = f"--batch {shape.batch} --device cuda --ranks 1 --eval-every 0 --save-every 0 {flags}"
    main(["train", str(corpus), *f"{model} {run}".split(), "--out", "run"])


def baseline(corpus: Path, shape: Shape, flags: str) -> None:
    model = plain_gpt.Gpt(shape.vocab_size, shape.dim, shape.heads, shape.layers, shape.seq).cuda()
    step = plain_gpt.gpu_stepper(
        model, plain_gpt.characters(corpus), shape.batch, int(flags or shape.micro_batch)
    )
    stepped = turn_taker(shape)
    for done in range(1, 10**9):
        step()
        stepped(done)


class Contender:
    def __init__(self, kind: str, corpus: Path, shape: str, flags: str = "") -> None:
        self.folder = tempfile.TemporaryDirectory()
        command = [sys.executable, Path(__file__).resolve(), corpus.resolve(), "--only", shape, "--be", kind]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([*command, f"--flags={flags}"], cwd=self.folder.name, **pipes)

    def figures(self) -> list[float]:
        """Tokens/s and peak GiB, once the turn or the warm-up has ended."""
        for line in self.process.stdout:
            if line.startswith("["):
                return json.loads(line)
        raise SystemExit(f"{self.process.args} failed")

    def turn(self) -> list[float]:
        print(file=self.process.stdin, flush=True)
        return self.figures()

    def close(self) -> None:
        self.process.communicate()
        self.folder.cleanup()


def race(corpus: Path, names: list[str], flags: str) -> None:
    pairs = {
        name: [Contender("ours", corpus, name, flags), Contender("baseline", corpus, name)] for name in names
    }
    everyone = {contender for pair in pairs.values() for contender in pair}
    for contender in everyone:
        contender.figures()
    print(f"{'shape':30}{'tokens/s':>12}{'baseline':>12}{'ratio':>7}{'GiB':>7}{'baseline':>10}")
    for name, pair in pairs.items():
        rounds = [[contender.turn() for contender in pair] for _ in range(ROUNDS)]
        (_, memory), (_, their_memory) = rounds[-1]
        rate, theirs = (statistics.median(each[side][0] for each in rounds) for side in (0, 1))
        print(
            f"{name:30}{rate:12,.0f}{theirs:12,.0f}{rate / theirs:7.2f}{memory:7.1f}{their_memory:10.1f}",
            flush=True,
        )
    for contender in everyone:
        contender.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--flags", default="", help="more flags for samestep")
    parser.add_argument("--be", choices=("ours", "baseline"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.be:
        {"ours": ours, "baseline": baseline}[args.be](args.corpus, SHAPES[args.only[0]], args.flags)
    else:
        roomy = torch.cuda.get_device_properties(0).total_memory > 75 * 2**30
        for names in [args.only] if roomy else [[name] for name in args.only]:
            race(args.corpus, names, args.flags)
