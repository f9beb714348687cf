"""The drop-ins against the stock Trainer and stock Lightning under DDP, on two CPU ranks.

    python benchmarks/frameworks.py [--dim 256] [--steps 6] [--rounds 2]

Each trains the same Llama with the same micro-batches and AdamW. The contenders take turns, in new processes.
A step's time is the median from one step's end to the next. Memory is the larger rank's resident peak, in
which shared pages count in full.
"""

import argparse
import contextlib
import io
import itertools
import logging
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import transformers

from samestep.lightning import Strategy
from samestep.mesh.launch import launch
from samestep.transformers import Trainer

RANKS, VOCAB, SEQ = 2, 8192, 128


def build(options):
    torch.manual_seed(0)
    sizes = {"hidden_size": options.dim, "intermediate_size": 3 * options.dim, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=VOCAB, num_hidden_layers=options.layers, use_cache=False, **sizes
    )
    rows = torch.randint(VOCAB, (options.batch * (options.steps + 2), SEQ))
    return transformers.LlamaForCausalLM(config), [{"input_ids": row, "labels": row} for row in rows]


def trainer(exact, options, folder, step_ended):
    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            step_ended()

    model, data = build(options)
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=options.micro_batch,
        gradient_accumulation_steps=1 if exact else options.batch // options.micro_batch // RANKS,
        ddp_find_unused_parameters=False,
        num_train_epochs=1,
        use_cpu=True,
        disable_tqdm=True,
        save_strategy="no",
    )
    kind, batch = (Trainer, {"batch": options.batch}) if exact else (transformers.Trainer, {})
    kind(model, args, train_dataset=data, callbacks=[Timer], **batch).train()


def strategy(exact, options, folder, step_ended):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            loss = self.model(**batch).loss
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            optimizer.register_step_post_hook(lambda *args: step_ended())
            return optimizer

    module = Module()
    module.model, data = build(options)
    lightning.Trainer(
        strategy=Strategy(options.batch, options.micro_batch) if exact else "ddp",
        accumulate_grad_batches=1 if exact else options.batch // options.micro_batch // RANKS,
        accelerator="cpu",
        devices=RANKS,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(module, torch.utils.data.DataLoader(data, options.micro_batch))


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def measure(framework, exact, options, folder):
    """One rank's figures."""
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(os.environ["RANK"]), world_size=RANKS)
    idle, ends = resident("VmRSS"), []
    with contextlib.redirect_stdout(io.StringIO()):
        framework(exact, options, folder, lambda: ends.append(getattr(time, options.clock)()))
    seconds = statistics.median(after - before for before, after in itertools.pairwise(ends[1:]))
    return {
        "step time": seconds,
        "peak memory": resident("VmHWM"),
        "memory above idle": resident("VmHWM") - idle,
    }


def main(options):
    for name, framework in {"transformers.Trainer": trainer, "lightning.Strategy": strategy}.items():
        figures = {True: [], False: []}
        for _, exact in itertools.product(range(options.rounds), figures):
            with tempfile.TemporaryDirectory() as folder:
                ranks = launch(measure, RANKS, framework, exact, options, folder)
            figures[exact].append({what: max(rank[what] for rank in ranks) for what in ranks[0]})
        for what in figures[True][0]:
            ours, stock = (statistics.median(each[what] for each in figures[exact]) for exact in figures)
            print(f"samestep.{name}: {what} over the stock class's under DDP: {ours / stock:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, default in {
        "dim": 256,
        "layers": 4,
        "batch": 16,
        "micro-batch": 4,
        "steps": 6,
        "rounds": 2,
    }.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--clock", choices=("perf_counter", "process_time"), default="perf_counter")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main(parser.parse_args())
