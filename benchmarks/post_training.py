"""A step of DPO and of GRPO on a CPU, with LoRA on SmolLM2-135M-Instruct, against TRL's trainers with PEFT.

    python benchmarks/post_training.py [dpo] [grpo] [--steps N]

All have the same cores, adapters and batch, in fp32. TRL recomputes no activations, and is tried with two sizes of
micro-batch. Speed leaves out the first step. Memory is the peak of all processes together, with shared pages
counted once.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import psutil

MODEL, RANK, GENERATIONS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 8, 32
CORES = len(os.sched_getaffinity(0))
# The words of each pair's prompt, chosen reply and rejected reply.
PAIRS = [
    (8, 12, 30),
    (15, 40, 25),
    (60, 45, 20),
    (12, 90, 60),
    (40, 25, 35),
    (6, 20, 10),
    (30, 60, 70),
    (25, 55, 15),
]
SUBJECTS = [
    "a lighthouse",
    "the last train of the night",
    "a fox who keeps bees",
    "two rival bakers in a small town",
]
# For each objective, the rows in TRL's step, and its micro-batches to try.
ROWS = {"dpo": (len(PAIRS), (1, 2)), "grpo": (len(SUBJECTS) * GENERATIONS, (8, 32))}


def reward(completion_ids, **kwargs):
    return [len(set(ids)) / len(ids) for ids in completion_ids]


def records(objective: str) -> list[dict]:
    if objective == "grpo":  # stories, so that hardly any completion ends early
        return [
            {"prompt": [{"role": "user", "content": f"Write a long story about {each}."}]}
            for each in SUBJECTS
        ]
    words = iter(word for word in topics["types"].split() if word.isalpha())
    parts = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [
        {
            name: [{"role": role, "content": " ".join(next(words) for _ in range(count))}]
            for (name, role), count in zip(parts.items(), counts, strict=True)
        }
        for counts in PAIRS
    ]


def ours(objective: str, steps: int, folder: Path, ranks: int) -> list[tuple[float, float]]:
    """Each step's seconds, and for GRPO its new tokens."""
    from samestep.cli.main import main

    data, out = folder / "data.jsonl", folder / "run"
    data.write_text("".join(json.dumps(record) + "\n" for record in records(objective)))
    flags = f"--objective {objective} --init {MODEL} --lora {RANK} --batch {len(records(objective))} --steps {steps}"
    flags += f" --val-tokens 0 --no-bf16 --device cpu --ranks {ranks} --threads {CORES // ranks}"
    if objective == "grpo":
        flags += f" --reward {__file__}:reward --generations {GENERATIONS} --max-new-tokens {NEW_TOKENS}"
    assert main(["train", str(data), *flags.split(), "--out", str(out)]) == 0
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [(row["targets"] / row["tokens_per_second"], row["targets"]) for row in rows]


def theirs(objective: str, steps: int, folder: Path, micro_batch: int) -> list[tuple[float, float]]:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    torch.set_num_threads(CORES)
    seconds, rows = [], ROWS[objective][0]

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *args: object, **kwargs: object) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, *args: object, **kwargs: object) -> None:
            seconds.append(time.perf_counter() - self.began)

    settings = {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rows // micro_batch,
    }
    settings |= {
        "model_init_kwargs": {"dtype": torch.float32},
        "bf16": False,
        "use_cpu": True,
        "max_steps": steps,
    }
    settings |= {
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    shared = {
        "train_dataset": datasets.Dataset.from_list(records(objective)),
        "peft_config": peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
        "callbacks": [Clock()],
    }
    if objective == "dpo":
        trainer = trl.DPOTrainer(MODEL, args=trl.DPOConfig(folder, **settings), **shared)
    else:
        config = trl.GRPOConfig(
            folder, num_generations=GENERATIONS, max_completion_length=NEW_TOKENS, **settings
        )
        trainer = trl.GRPOTrainer(MODEL, reward, config, **shared)
    trainer.train()
    lengths = [row.get("completions/mean_length", 0) * rows for row in trainer.state.log_history]
    return list(zip(seconds, lengths, strict=False))


def measure(objective: str, steps: int, who: str, setting: int) -> tuple[float, float, int]:
    """One contender in a process of its own: a step's seconds and new tokens, and the peak of memory."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        flags = [objective, "--steps", str(steps), "--be", who, str(setting), "--folder", folder]
        process, peak = psutil.Popen([sys.executable, __file__, *flags], stdout=log, stderr=log), 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.5)
        if process.returncode:
            sys.exit(Path(log.name).read_text())
        timed = json.loads(Path(folder, "steps.json").read_text())[1:]
    return statistics.median(each for each, _ in timed), statistics.median(each for _, each in timed), peak


def compare(objective: str, steps: int) -> None:
    contenders = {f"TRL, micro-batches of {size}": ("theirs", size) for size in ROWS[objective][1]}
    contenders |= {f"samestep, --ranks {ranks}": ("ours", ranks) for ranks in (CORES, 1)}
    fastest = leanest = math.inf  # of TRL's
    for name, (who, setting) in contenders.items():
        seconds, tokens, peak = measure(objective, steps, who, setting)
        line = f"{objective:5}{name:26}{seconds:6.2f} s a step, {peak / 1e9:.2f} GB"
        if objective == "grpo":
            line, seconds = f"{line}, {tokens:,.0f} new tokens", seconds / tokens
        if who == "theirs":
            fastest, leanest = min(fastest, seconds), min(leanest, peak)
        else:
            line += f": {fastest / seconds:.2f}× as fast as TRL's best, in {peak / leanest:.2f}× its memory"
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("objectives", nargs="*", default=list(ROWS), help="dpo, grpo or both")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--be", nargs=2, help=argparse.SUPPRESS)  # who, and our ranks or TRL's micro-batch
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    for each in options.objectives:
        if options.be is None:
            compare(each, options.steps)
        else:
            contender = ours if options.be[0] == "ours" else theirs
            timed = contender(each, options.steps, options.folder, int(options.be[1]))
            (options.folder / "steps.json").write_text(json.dumps(timed))
