"""One rank of test_cuda.py's jobs: `on_one_gpu.py FOLDER DEVICE`. It prints a line of JSON for each result."""

import json
import os
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn

import samestep
from samestep.lightning import Strategy
from samestep.transformers import Trainer

FOLDER, DEVICE = Path(sys.argv[1]), sys.argv[2]
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def classes():
    torch.manual_seed(0)
    inputs = torch.randn(38, 8)
    layers = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.2), nn.Linear(32, 8)
    return nn.Sequential(*layers), torch.utils.data.TensorDataset(inputs, inputs.argmax(1))


def stepper(out, resume):
    os.environ["LOCAL_RANK"] = str(RANK + 7)  # which names no GPU that the model is on
    model, data = classes()
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), 0.01)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**17)

    def loss(batch):
        with torch.autocast(DEVICE, torch.float16):
            total = F.cross_entropy(model(batch[0]), batch[1], reduction="sum")
        return scaler.scale(total), len(batch[1])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exact = samestep.Stepper(model, data, batch=12, micro_batch=4, timeout=30)
    assert ("share a GPU" in str([each.message for each in caught])) == (
        DEVICE == "cuda" and (RANK, RANKS) == (0, 2)
    )
    for step in range(exact.resume(out, optimizer, scaler) if resume else 0, 8):
        exact.backward(loss, step)
        scaler.step(optimizer)
        scaler.update()
        if step == 4:
            exact.save(out, optimizer, scaler)
    assert optimizer.state, "every step was skipped"
    return samestep.weights_sha256(model), exact.evaluate(loss, data)


def sharded(out, resume):
    model, data = classes()

    def loss(batch):
        return F.cross_entropy(model(batch[0].bfloat16()).float(), batch[1], reduction="sum"), len(batch[1])

    options = {"optimizer": "adamw", "bf16": True, "zero": 3 * (RANKS - 1), "timeout": 60}
    exact = samestep.Stepper(model.to(DEVICE), data, batch=12, micro_batch=4, **options)
    for step in range(exact.resume(out) if resume else 0, 4):
        exact.step(loss, step, lr=0.01)
        if step == 1:
            exact.save(out)
    hashes = [samestep.weights_sha256(exact.state_dict())]
    dist.broadcast_object_list(hashes)
    return hashes[0], exact.evaluate(loss, data)


def trainer(out, resume):
    os.environ["LOCAL_RANK"] = "0"
    torch.manual_seed(0)
    tokens = torch.randint(32, (38, 12))
    labels = tokens.masked_fill(torch.arange(12) >= torch.randint(2, 13, (38, 1)), -100)
    data = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    config = transformers.GPT2Config(vocab_size=32, n_positions=12, n_embd=32, n_layer=1, n_head=2)
    settings = {"per_device_train_batch_size": 4, "max_steps": 5, "save_steps": 2, "learning_rate": 0.01}
    settings |= {"bf16": True, "use_cpu": DEVICE == "cpu", "ddp_backend": "gloo", "ddp_timeout": 30}
    args = transformers.TrainingArguments(str(out), disable_tqdm=True, report_to=[], **settings)
    exact = Trainer(transformers.GPT2LMHeadModel(config), args, train_dataset=data, batch=12)
    exact.train(str(out / "checkpoint-2") if resume else None)
    assert exact.model.device.type == DEVICE
    return samestep.weights_sha256(exact.model), exact.evaluate(data)["eval_loss"]


class Classifier(lightning.LightningModule):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def training_step(self, batch, batch_idx):
        assert batch[0].device.type == DEVICE
        loss = F.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.layers(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def strategy(out, resume):
    os.environ |= {
        "LOCAL_RANK": "0",
        "NODE_RANK": str(RANK),
    }  # as two hosts, since Lightning wants a GPU each
    layers, data = classes()
    saving = lightning.pytorch.callbacks.ModelCheckpoint(out, "{step}", save_top_k=-1, every_n_train_steps=3)
    exact = Strategy(batch=12, micro_batch=4, process_group_backend="gloo", timeout=timedelta(seconds=30))
    settings = {"accelerator": DEVICE, "devices": 1, "num_nodes": RANKS, "precision": "bf16-mixed"}
    settings |= {"max_epochs": 2, "callbacks": [saving], "logger": False, "enable_progress_bar": False}
    fitting, loader = lightning.Trainer(strategy=exact, **settings), torch.utils.data.DataLoader(data, 8)
    fitting.fit(Classifier(layers), loader, loader, ckpt_path=out / "step=3.ckpt" if resume else None)
    return samestep.weights_sha256(layers), fitting.callback_metrics["val_loss"].item()


CASES = [stepper, sharded, trainer, strategy]


def run_all(ranks, resume):
    for case in CASES:
        try:
            result = case(FOLDER / f"{case.__name__}-{ranks}", resume)
        except Exception:
            result = traceback.format_exc()
        print(f"\nresult {json.dumps([case.__name__, result])}", flush=True)


dist.init_process_group("gloo", f"file://{FOLDER}/store-{RANKS}", timedelta(seconds=120), RANKS, RANK)
run_all(RANKS, resume=False)
if RANKS == 1:
    sys.stdin.read()  # until the job of two ranks has ended
    run_all(2, resume=True)
