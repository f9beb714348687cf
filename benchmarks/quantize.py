"""`--quantize nf4`: its loss against PEFT on bitsandbytes, its speed against plain LoRA, and its peak memory.

    pip install peft bitsandbytes
    python benchmarks/quantize.py [loss] [speed] [memory]

All is in fp32. `loss` tunes SmolLM2-135M-Instruct for one epoch on conversations that are cut from Python's manual.
`speed` times steps on those, and the decoding of 1 and of 8 rows. `memory` takes one step on random bf16 weights of
the shape of SmolLM2-1.7B, which it writes to the temporary folder (3.4 GB). Each takes one or two CPU minutes.
"""

import argparse
import itertools
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

MODEL, RANK, RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 5e-4
BATCH, STEPS, HELD_OUT, NEW_TOKENS, TURNS = 4, 12, 16, 8, 5
LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "head_dim": 64}
LARGE |= {"num_attention_heads": 32, "num_key_value_heads": 32}
THREADS = len(os.sched_getaffinity(0))


def conversations(topic: str, count: int) -> list[list[dict[str, str]]]:
    """The user gives 8 words, and the assistant the next 32."""
    words = topics[topic].split()
    return [
        [
            {"role": "user", "content": " ".join(words[start : start + 8])},
            {"role": "assistant", "content": " ".join(words[start + 8 : start + 40])},
        ]
        for start in range(0, 40 * count, 40)
    ]


TRAINING, VALIDATION = conversations("types", BATCH * STEPS), conversations("execmodel", HELD_OUT)


def train(folder: Path, *flags: object) -> Path:
    from samestep.cli.main import main

    common = f"--lora {RANK} --ranks 1 --threads {THREADS} --no-bf16 --device cpu"
    assert main(["train", *map(str, flags), *common.split(), "--out", str(folder / "run")]) == 0
    return folder / "run"


def write_chats(path: Path, chats: list[list[dict[str, str]]]) -> Path:
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
    return path


def ours(folder: Path) -> dict[str, float]:
    flags = f"--init {MODEL} --quantize nf4 --batch {BATCH} --steps {STEPS} --lr {RATE} --schedule constant"
    flags += " --warmup 0 --wd 0 --betas 0.9 0.999 --clip 1 --val"
    training, validation = (
        write_chats(folder / "a.jsonl", TRAINING),
        write_chats(folder / "b.jsonl", VALIDATION),
    )
    run = train(folder, training, *flags.split(), validation)
    return {"loss": json.loads((run / "summary.json").read_text())["val_loss"]}


def speeds(folder: Path) -> dict[str, float]:
    """CPU seconds on one thread. The two take turns, so that a busy machine treats both alike."""
    from samestep.config.request import Request
    from samestep.generate.batch import generate
    from samestep.generate.config import SamplingConfig
    from samestep.mesh.hardware import keep_freed_memory
    from samestep.mesh.mesh import connect
    from samestep.run.plan import resolve_run
    from samestep.run.trainer import Trainer

    def decode(trainer: Trainer, rows: int) -> None:
        spec, config = trainer.spec.model, SamplingConfig(tokens=NEW_TOKENS)
        for _ in generate(spec, trainer.model, [[1 + row] for row in range(rows)], config, spec.vocab_size):
            pass

    flags = {"corpus": (str(write_chats(folder / "chats.jsonl", TRAINING)),), "init": MODEL, "lora": RANK}
    flags |= {"batch": BATCH, "val_tokens": 0, "ranks": 1, "threads": 1, "bf16": False, "device": "cpu"}
    tasks = {"step": Trainer.step} | {f"decoding {rows}": partial(decode, rows=rows) for rows in (1, 8)}
    seconds: dict[str, list[float]] = defaultdict(list)
    keep_freed_memory()
    with connect("cpu", threads=1) as mesh:
        trainers = {
            base: Trainer(resolve_run(Request(flags | {"quantize": base})), mesh) for base in ("nf4", "none")
        }
        for trainer in trainers.values():
            trainer.start()
        for task, _, base in itertools.product(tasks, range(TURNS), trainers):
            began = time.process_time()
            tasks[task](trainers[base])
            seconds[f"{task}, {base}"].append(time.process_time() - began)
    return {name: statistics.median(each) for name, each in seconds.items()}


def with_peft(folder: Path) -> dict[str, float]:
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, quantization_config=nf4, dtype=torch.float32, device_map="cpu"
    )
    adapters = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, adapters).train()  # it has no dropout

    def loss_on_replies(chats: list[list[dict[str, str]]]) -> torch.Tensor:
        texts = [each.removesuffix("\n") for each in tokenizer.apply_chat_template(chats, tokenize=False)]
        inputs = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        for row, chat in zip(labels, chats, strict=True):
            row[
                : len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
            ] = -100
        return model(**inputs, labels=labels, use_cache=False).loss

    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=0)
    for indices in torch.randperm(len(TRAINING)).split(BATCH):
        loss_on_replies([TRAINING[index] for index in indices]).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return {"loss": loss_on_replies(VALIDATION).item()}


def write_large(folder: Path) -> dict[str, float]:
    import torch
    from huggingface_hub import hf_hub_download

    from samestep.checkpoint.model_file import write_weights
    from samestep.hf.config import from_config_json
    from samestep.models.builtin import BuiltinSpec

    shutil.copy(hf_hub_download(MODEL, "tokenizer.json"), folder)
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text()) | LARGE
    (folder / "config.json").write_text(json.dumps(config))
    shapes = BuiltinSpec(from_config_json(config, "large")).stored_shapes()
    sizes = {name: torch.Size(shapes[name]).numel() for name in sorted(shapes)}
    noise = (0.02 * torch.randn(max(sizes.values()))).bfloat16()  # one draw for all, which is quicker
    tensors = ((name, noise[:size].view(shapes[name])) for name, size in sizes.items())
    write_weights(
        folder / "model.safetensors", shapes, tensors, lambda _: {}, dict.fromkeys(shapes, noise.dtype)
    )
    return {"parameters": sum(sizes.values())}


def tune_large(folder: Path) -> dict[str, float]:
    (folder / "text.txt").write_text(topics["types"])
    flags = "--quantize nf4 --recompute --seq 256 --batch 1 --steps 1 --val-tokens 0"
    train(folder, folder / "text.txt", "--init", folder.with_name("weights"), *flags.split())
    return {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


CONTENDERS = {
    "ours": ours,
    "speeds": speeds,
    "PEFT": with_peft,
    "weights": write_large,
    "large": tune_large,
}


def compare(parts: list[str], scratch: Path) -> None:
    def measure(name: str) -> dict[str, float]:
        (folder := scratch / name).mkdir()
        done = subprocess.run([sys.executable, __file__, "--contend", folder], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        figures = json.loads(done.stdout.splitlines()[-1])
        print(f"  {name:8}", ", ".join(f"{key} {value:.5g}" for key, value in figures.items()), flush=True)
        return figures

    if "loss" in parts:
        print(
            f"validation loss, less that of PEFT in NF4: {measure('ours')['loss'] - measure('PEFT')['loss']:+.4f}"
        )
    if "speed" in parts:
        seconds = measure("speeds")
        for task in (name.removesuffix(", nf4") for name in seconds if name.endswith(", nf4")):
            print(f"{task}: time over plain LoRA's: {seconds[f'{task}, nf4'] / seconds[f'{task}, none']:.2f}")
    if "memory" in parts:
        parameters, peak = measure("weights")["parameters"], measure("large")["peak"]
        print(f"peak memory for {parameters / 1e9:.2f}B parameters, loading included: {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["loss", "speed", "memory"])
    parser.add_argument("--contend", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := {*options.parts} - {*parser.get_default("parts")}:
        parser.error(f"there is no part {min(unknown)}")
    if options.contend:
        print(json.dumps(CONTENDERS[options.contend.name](options.contend)))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            compare(options.parts, Path(temporary))
