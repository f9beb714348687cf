"""LoRA on SmolLM2-135M-Instruct with conversations of mixed length, against TRL's SFTTrainer with PEFT.

    pip install trl peft
    python benchmarks/fine_tune.py [--steps N] [--fp32] [--lean] [--loss] [--device cuda]

Each contender is one process with the same threads, precision, adapters and batch of eight conversations. Speed
leaves out the first step. Memory is the process's peak, or on a GPU the allocator's. TRL has its defaults, which
pad the batch and recompute activations; --lean adds it with neither, one conversation at a time. --loss compares
the first step's loss in fp32 instead.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

MODEL, RANK, SEQ = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 512
# The words of each message, which alternate between the user and the assistant.
WORDS = [(8, 12), (15, 40), (30, 20, 10, 45), (12, 150), (60, 25), (6, 20), (20, 60, 15, 70), (25, 55)]


def write_conversations(path: Path) -> None:
    words = iter(word for word in topics["types"].split() if word.isalpha())
    with path.open("w") as file:
        for counts in WORDS:
            texts = [" ".join(next(words) for _ in range(count)) for count in counts]
            messages = [
                {"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)
            ]
            print(json.dumps({"messages": messages}), file=file)


def ours(options: argparse.Namespace) -> tuple[float, list[float]]:
    """The first loss, and the seconds of each step."""
    from samestep.cli.main import main

    out = options.data.with_name("run")
    flags = f"--init {options.model} --lora {RANK} --seq {SEQ} --batch {len(WORDS)} --steps {options.steps} --ranks 1"
    flags += (
        f" --val-tokens 0 --threads {options.threads} --device {options.device} --{'no-' * options.fp32}bf16"
    )
    assert main(["train", str(options.data), *flags.split(), "--out", str(out)]) == 0
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return rows[0]["loss"], [row["targets"] / row["tokens_per_second"] for row in rows]


def trl(options: argparse.Namespace, lean: bool) -> tuple[float, list[float]]:
    import datasets
    import peft
    import torch
    import transformers
    from trl import SFTConfig, SFTTrainer

    torch.set_num_threads(options.threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    # The model's own template, with the replies marked, which TRL needs to count only those.
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    reply = "{{ message['content'] + '<|im_end|>' }}"
    marked = (
        "{% if message['role'] == 'assistant' %}{% generation %}" + reply + "{% endgeneration %}{% else %}"
    )
    assert turn in tokenizer.chat_template
    tokenizer.chat_template = tokenizer.chat_template.replace(
        turn, "{{ '<|im_start|>' + message['role'] + '\n' }}" + marked + reply + "{% endif %}{{ '\n' }}"
    )
    seconds: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *args: object, **kwargs: object) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, *args: object, **kwargs: object) -> None:
            if options.device == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - self.began)

    one_by_one = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(WORDS)}
    config = SFTConfig(
        str(options.data.with_name("trl")),
        model_init_kwargs={"dtype": torch.float32 if options.fp32 else torch.bfloat16},
        **{"bf16": not options.fp32, "use_cpu": options.device == "cpu", "max_steps": options.steps},
        **{"assistant_only_loss": True, "max_length": SEQ, "logging_steps": 1, "save_strategy": "no"},
        **(
            one_by_one | {"gradient_checkpointing": False}
            if lean
            else {"per_device_train_batch_size": len(WORDS)}
        ),
        report_to="none",
    )
    trainer = SFTTrainer(
        options.model,
        config,
        train_dataset=datasets.Dataset.from_list(
            list(map(json.loads, options.data.read_text().splitlines()))
        ),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
        callbacks=[Clock()],
    )
    trainer.train()
    return trainer.state.log_history[0]["loss"], seconds


def contend(options: argparse.Namespace) -> None:
    loss, seconds = ours(options) if options.contender == "ours" else trl(options, options.contender != "TRL")
    import torch

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if options.device == "cuda" else peak
    print(json.dumps({"loss": loss, "seconds": statistics.median(seconds[1:] or seconds), "peak": peak}))


def compare(options: argparse.Namespace) -> None:
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        write_conversations(data := Path(folder, "chats.jsonl"))
        for name in ["ours", "TRL", *["TRL, lean"] * options.lean]:
            command = [sys.executable, __file__, *sys.argv[1:], "--contender", name, "--data", data]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            figures[name] = each = json.loads(done.stdout.splitlines()[-1])
            print(
                f"  {name:10}{each['seconds']:7.2f} s a step {each['peak'] / 1e6:6.0f} MB, loss {each['loss']:.6f}"
            )
    mine = figures.pop("ours")
    for name, theirs in figures.items():
        if options.loss:
            print(f"first step's loss in fp32, less that of {name}: {mine['loss'] - theirs['loss']:.1e}")
        else:  # a step has the same targets for all
            print(f"target tokens/s over those of {name}: {theirs['seconds'] / mine['seconds']:.2f}")
            print(f"peak memory over that of {name}: {mine['peak'] / theirs['peak']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--model", default=MODEL, help="a folder with that model, where there is no hub")
    for switch in ("--fp32", "--lean", "--loss"):
        parser.add_argument(switch, action="store_true")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--data", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.loss:
        arguments.steps, arguments.fp32 = 1, True
    (contend if arguments.contender else compare)(arguments)
