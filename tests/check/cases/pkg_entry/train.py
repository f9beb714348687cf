"""Has a relative import, so it runs only as `python -m pkg_entry.train`.

ok: correct. bad: every rank reads the same rows.
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

from .model import build

if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = DistributedDataParallel(build())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for batch in torch.randn(20, 16, 8):
        x = batch[rank if sys.argv[1] == "ok" else 0 :: ranks]
        F.cross_entropy(model(x), x.argmax(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()
