"""Four small programs. Commit 30bf384 ran each for two steps, which left the folder of its name in library/.

Each takes a folder to resume from and save in, and a number of steps, and returns its trained weights.
"""

import lightning
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from samestep import Stepper
from samestep.lightning import Strategy
from samestep.transformers import Trainer

ROWS = [torch.arange(start, start + 2 + start % 4) % 8 for start in range(24)]


class Net(nn.Module):
    """The matrix `up` has the embedding's shape, for which that commit gave it to AdamW and not to Muon."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.frozen = nn.Embedding(8, 4), nn.Linear(4, 4).requires_grad_(False)
        self.up, self.norm, self.down = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)
        self.head = nn.Linear(4, 8)

    def forward(self, input_ids):
        hidden = self.norm(self.up(self.frozen(self.table(input_ids)))).tanh()
        return {"loss": F.cross_entropy(self.head(self.down(hidden)), (input_ids + 1) % 8)}


def weights(state):
    return {name: state[name].flatten().tolist() for name in ("up.weight", "norm.running_mean")}


def own_optimizer(folder, steps):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    stepper = Stepper(model, ROWS, batch=4, micro_batch=2, collate=torch.cat)
    for step in range(stepper.resume(folder, optimizer), steps):
        stepper.backward(lambda ids: (model(ids)["loss"] * len(ids), len(ids)), step)
        optimizer.step()
    stepper.save(folder, optimizer)
    return weights(model.state_dict())


def muon(folder, steps):
    model = Net()
    stepper = Stepper(model, ROWS, batch=4, micro_batch=2, collate=torch.cat, optimizer="muon")
    for step in range(stepper.resume(folder), steps):
        stepper.step(lambda ids: (model(ids)["loss"] * len(ids), len(ids)), step, lr=0.05)
    stepper.save(folder)
    return weights(stepper.state_dict())


def trainer(folder, steps):
    settings = {"learning_rate": 0.05, "lr_scheduler_type": "constant", "use_cpu": True, "disable_tqdm": True}
    settings |= {"per_device_train_batch_size": 2, "train_sampling_strategy": "group_by_length"}
    fitting = Trainer(
        Net(),
        transformers.TrainingArguments(str(folder), max_steps=steps, save_steps=2, report_to=[], **settings),
        lambda rows: {"input_ids": torch.cat([row["input_ids"] for row in rows])},
        [{"input_ids": row} for row in ROWS],
        batch=4,
    )
    fitting.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    return weights(fitting.model.state_dict())


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, ids):
        return self.net(ids)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.05)


def strategy(folder, steps):
    module, saved = Module(), folder / "last.ckpt"
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    fitting = lightning.Trainer(
        strategy=Strategy(4, 2), accelerator="cpu", devices=1, max_steps=steps, **quiet
    )
    loader = torch.utils.data.DataLoader(ROWS, shuffle=True, collate_fn=torch.cat)
    fitting.fit(module, loader, ckpt_path=saved if saved.exists() else None)
    fitting.save_checkpoint(saved)
    return weights(module.net.state_dict())
