"""One model, one order of batches, and 1, 2 and 3 ranks: DDP ends on three sets of weights, samestep on one.

python examples/same_bits.py

DDP is used correctly here. It starts from the same weights, reads the same global batches in equal shares, and has
one thread a rank and no dropout. It differs only because the rank count decides the order in which floats are added.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import samestep

STEPS, BATCH = 20, 48  # 1, 2 and 3 ranks all divide the batch, so the mean of their means is the batch's mean


def set_up():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    points = torch.randn(STEPS * BATCH, 16)
    data = torch.utils.data.TensorDataset(points, points[:, :4].argmax(1))
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))
    return data, model, torch.optim.AdamW(model.parameters(), lr=0.01)


def train_with_ddp():
    data, model, optimizer = set_up()
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    wrapped = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    for rows in torch.arange(len(data)).split(BATCH):
        inputs, labels = data[rows.chunk(ranks)[rank]]
        optimizer.zero_grad()
        F.cross_entropy(wrapped(inputs), labels).backward()
        optimizer.step()
    return model


def train_with_samestep():
    data, model, optimizer = set_up()

    def loss(batch):
        inputs, labels = batch
        return F.cross_entropy(model(inputs), labels, reduction="sum"), len(labels)

    stepper = samestep.Stepper(model, data, batch=BATCH, micro_batch=8, sampler=range(len(data)))
    for step in range(STEPS):
        stepper.backward(loss, step)
        optimizer.step()
    return model


def train_both():
    """Return the hash of each one's weights, and the largest difference between them."""
    ours, theirs = train_with_samestep(), train_with_ddp()
    gap = max((a - b).abs().max().item() for a, b in zip(ours.parameters(), theirs.parameters(), strict=True))
    return samestep.weights_sha256(theirs), samestep.weights_sha256(ours), gap


if __name__ == "__main__":
    print("ranks  DDP           samestep      largest gap")
    for ranks in (1, 2, 3):
        ddp, exact, gap = samestep.launch(train_both, ranks=ranks)
        print(f"{ranks:<7}{ddp[:12]}  {exact[:12]}  {gap:.0e}")
