"""Written for GPUs only, with the calls that such scripts make around their training."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
import toy
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

assert torch.cuda.is_available() and torch.accelerator.is_available()
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device(rank)
torch.accelerator.set_device_index(rank)
dist.init_process_group(dist.get_default_backend_for_device(device), device_id=device)
mesh = init_device_mesh("cuda", (world,))
dist.barrier(device_ids=[rank])
print(torch.cuda.get_device_properties(device).total_memory, torch.cuda.mem_get_info())
torch.cuda.manual_seed_all(0)
x, y = toy.data()
x = x.to(device) + torch.randn(512, 12, device=device, generator=torch.Generator(device).manual_seed(0)) / 9
with torch.device(device):
    model = toy.mlp(torch.nn.BatchNorm1d(24))
model = DistributedDataParallel(torch.nn.SyncBatchNorm.convert_sync_batchnorm(model), [rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler, stream = torch.amp.GradScaler(), torch.cuda.Stream()

for step in range(10):
    rows = torch.arange(step * 48, step * 48 + 48)[rank::world]
    with torch.cuda.stream(stream), torch.cuda.nvtx.range("copy"):
        labels = y[rows].pin_memory().cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(stream)
    labels.record_stream(torch.cuda.current_stream())
    loss = F.cross_entropy(model(x[rows]), labels)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
    print(scaler.state_dict()["scale"], torch.cuda.max_memory_reserved())
