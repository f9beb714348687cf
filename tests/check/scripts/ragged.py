"""Rows with unequal numbers of targets, in batches of a size that is per rank.

The first argument picks where batches come from. With `bad`, each rank takes the mean of its own targets.
"""

import sys

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
lengths = 2 ** torch.randint(1, 5, (256, 1))
text = torch.randint(1, 20, (256, 16)).masked_fill(torch.arange(16) >= lengths, 0)
layers = nn.Sequential(nn.Embedding(20, 12), nn.Tanh(), nn.Linear(12, 20))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
torch.manual_seed(rank)


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for row in text[rank::world][worker.id :: worker.num_workers]:
            yield {"ids": row}


def masked(rows):
    batch = torch.stack(rows)
    return batch * (torch.rand(batch.shape) < 0.9)


def padded():
    rows = [row[row > 0] for row in text[rank::world]]
    return DataLoader(rows, 3, collate_fn=lambda items: pad_sequence(items, batch_first=True))


def drawn():
    while True:
        yield torch.stack([text[i] for i in torch.randint(256, (4,))])


SOURCES = {
    "padded": padded,
    "masked": lambda: DataLoader(list(text[rank::world]), 4, collate_fn=masked),
    "stream": lambda: (batch["ids"] for batch in DataLoader(Stream(), 4, num_workers=2)),
    "whole": lambda: DataLoader(text[rank::world].split(4), batch_size=None),
    "sliced": lambda: (text[4 * (step * world + rank) :][:4] for step in range(20)),
    "split": lambda: text[rank::world].split(4),
    "drawn": drawn,
    "numpy": lambda: (torch.from_numpy(text.numpy()[np.random.randint(256, size=4)]) for _ in range(20)),
}

for x in SOURCES[sys.argv[1]]():
    y = x[:, 1:]
    count = (y > 0).sum().float()
    if "bad" not in sys.argv:
        dist.all_reduce(count)
        count /= world
    total = F.cross_entropy(model(x[:, :-1]).transpose(1, 2), y, ignore_index=0, reduction="sum")
    (total / count).backward()
    optimizer.step()
    optimizer.zero_grad()
