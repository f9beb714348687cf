"""The CPU kernels, in training and in decoding. It prints a table, and takes about four minutes on two cores.

    python benchmarks/cpu_kernels.py tinyshakespeare.txt [ROW ...] [--before CHECKOUT] [--gguf FILE]

--before is a checkout of an earlier commit, which the rows `medium` and `lora` need. --gguf is SmolLM2-135M in fp32, as
llama.cpp's converter writes it. Contenders take turns, and a ratio is the median over the rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from run import FP32, MEDIUM, SMALL, over, race

from samestep.config.request import Request
from samestep.generate.batch import generate
from samestep.generate.config import SamplingConfig
from samestep.generate.text import TextGenerator
from samestep.hf.locate import find_model
from samestep.mesh import hardware
from samestep.ops.cpu import library, products, vocabulary
from samestep.run.job import connect_for
from samestep.run.plan import resolve_run
from samestep.run.trainer import Trainer

MODEL = "HuggingFaceTB/SmolLM2-135M"
LORA = {"init": MODEL, "lora": 16, "seq": 256, "batch": 2, "micro_batch": 1, "ranks": 2}
PROMPT_TOKENS = 12
Rows = Iterator[tuple[str, str]]  # a measure, and its figure


def speedup(figures: Any, ours: str, other: str) -> str:
    mine, theirs = (statistics.median(each["seconds"] for each in figures[name]) for name in (ours, other))
    return f"{over(figures, other, ours):.2f}× ({mine * 1e3:,.1f} ms a step against {theirs * 1e3:,.1f})"


def small(options: argparse.Namespace) -> Rows:
    contenders = {"ours": ("ours", SMALL | FP32), "plain": ("plain", SMALL | FP32)}
    if hardware.has_bf16("cpu"):
        contenders["bf16"] = ("ours", SMALL)
    if options.before:
        contenders["before"] = ("ours", SMALL | FP32, options.before)
    figures = race(options, 9, 15, contenders)
    yield "`small`, fp32: tokens/s over the plain loop's", speedup(figures, "ours", "plain")
    if "bf16" in figures:
        yield "`small`, bf16: the same", speedup(figures, "bf16", "plain")
    if options.before:
        yield "`small`, fp32: tokens/s over the earlier commit's", speedup(figures, "ours", "before")


def against_before(name: str, settings: dict[str, Any], rounds: int) -> Callable[[argparse.Namespace], Rows]:
    def row(options: argparse.Namespace) -> Rows:
        if options.before:
            contenders = {"ours": ("ours", settings), "before": ("ours", settings, options.before)}
            figures = race(options, 1, rounds, contenders)
            yield f"{name}: tokens/s over the earlier commit's", speedup(figures, "ours", "before")

    return row


def profile(options: argparse.Namespace) -> Rows:
    """Where a step of `small` goes, in fp32 on one rank."""
    seconds: Counter[str] = Counter()

    def watch(owner: Any, name: str, part: str) -> Callable[[], None]:
        function = getattr(owner, name)

        def timed(*args: Any) -> Any:
            began = time.perf_counter()
            result = function(*args)
            seconds[part] += time.perf_counter() - began
            return result

        setattr(owner, name, timed)
        return lambda: setattr(owner, name, function)

    parts = {"linear": "products", "attention": "attention", "attention_backward": "attention"}
    restore = [
        watch(library.kernels(), name, parts.get(name, "other kernels")) for name in library.SIGNATURES
    ]
    restore += [watch(module, "vendor_product", "products") for module in (products, vocabulary)]
    spec = resolve_run(Request(SMALL | FP32 | {"ranks": 1, "device": "cpu", "corpus": [options.corpus]}))
    with connect_for(spec) as mesh:
        trainer = Trainer(spec, mesh)
        trainer.start()
        trainer.step()
        seconds.clear()
        watch(trainer, "step", "step")
        for _ in range(50):
            trainer.step()
    for undo in restore:
        undo()
    step = seconds.pop("step")
    seconds["Python, autograd and the update"] = step - seconds.total()
    shares = ", ".join(f"{part} {spent / step:.0%}" for part, spent in seconds.most_common())
    yield "`small`, fp32, one rank: shares of a step", shares


def decoding(options: argparse.Namespace) -> Rows:
    """Greedy, with no stop token, and with the reading of the prompts counted."""
    from transformers import AutoModelForCausalLM

    ours = TextGenerator(find_model(MODEL), "cpu")
    theirs = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ours.claim_process()
    torch.set_num_threads(hardware.cores())
    text = torch.tensor(ours.tokenizer.encode(Path(options.corpus).read_text()[:10_000]))

    def rate(tokens: int, work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        return tokens / (time.perf_counter() - began)

    def by_us(ids: torch.Tensor, tokens: int) -> float:
        drawn = generate(ours.spec, ours.model, ids.tolist(), SamplingConfig(tokens, 0), ours.spec.vocab_size)
        return rate(len(ids) * tokens, lambda: list(drawn))

    def by_transformers(ids: torch.Tensor, tokens: int) -> float:
        settings = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        mask = torch.ones_like(ids)
        return rate(len(ids) * tokens, lambda: theirs.generate(ids, attention_mask=mask, **settings))

    def by_llama_cpp(ids: torch.Tensor, tokens: int) -> float:
        """Its own benchmark, which reads no prompt and draws no token."""
        flags = ["-m", options.gguf, "-p", 0, "-n", tokens, "-t", hardware.cores(), "-r", 1, "-o", "json"]
        done = subprocess.run([options.llama_bench, *map(str, flags)], capture_output=True, check=True)
        return json.loads(done.stdout)[0]["avg_ts"]

    for rows, tokens, rounds in ((32, 48, 3), (1, 64, 5)):
        ids = text[: rows * PROMPT_TOKENS].view(rows, -1)
        contenders = {"ours": by_us, "`transformers`": by_transformers}
        if rows == 1 and options.gguf:
            contenders["llama.cpp"] = by_llama_cpp
        for contender in contenders.values():
            contender(ids, 2)
        rates = [
            {name: each(ids, tokens) for name, each in contenders.items()}
            for _ in range(options.rounds or rounds)
        ]
        medians = {name: statistics.median(each[name] for each in rates) for name in contenders}
        for name in list(contenders)[1:]:
            ratio = statistics.median(each["ours"] / each[name] for each in rates)
            yield (
                f"Decoding SmolLM2-135M in fp32, a batch of {rows}: tokens/s over {name}",
                f"{ratio:.2f}× ({medians['ours']:.1f} against {medians[name]:.1f})",
            )


ROWS = {
    "small": small,
    "medium": against_before("`medium`", MEDIUM, 3),
    "lora": against_before("LoRA on SmolLM2-135M", LORA, 5),
    "profile": profile,
    "decoding": decoding,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", help="Tiny Shakespeare")
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; default: all")
    parser.add_argument("--before", type=Path)
    parser.add_argument("--gguf")
    parser.add_argument("--llama-bench", default="llama-bench", help="llama.cpp's benchmark program")
    parser.add_argument("--rounds", type=int, help="instead of each row's own number")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown rows {', '.join(unknown)}; choose from {', '.join(ROWS)}")
    sys.stdout.reconfigure(line_buffering=True)
    platform = hardware.describe(torch.device("cpu"))
    print(f"{platform['device']}, {hardware.cores()} cores, torch {platform['torch']}")
    table = []
    for name in options.rows or ROWS:
        for measure, figure in ROWS[name](options):
            print(f"{measure}: {figure}")
            table.append((measure, figure))
    print(
        "\n| Measure | Result |\n|---|---|",
        *(f"| {measure} | {figure} |" for measure, figure in table),
        sep="\n",
    )
