"""One contender: `contenders.py KIND SETTINGS_JSON` reads a count of steps a line, and answers with its figures."""

import gc
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import plain_gpt
import torch
from torch import Tensor, nn

from samestep.config.request import Request
from samestep.mesh import hardware
from samestep.mesh.launch import launch
from samestep.mesh.mesh import Mesh, connect
from samestep.models.transformer import Transformer
from samestep.ops.cpu import CpuOps
from samestep.run.job import connect_for
from samestep.run.plan import resolve_run
from samestep.run.spec import RunSpec
from samestep.run.trainer import Trainer

PRODUCT_SHAPE, PRODUCTS = (1024, 1024, 1024), 40


def memory(field: str) -> int:
    """Resident bytes, now (VmRSS) or at the peak (VmHWM). Shared pages count in full for every rank."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def serve(mesh: Mesh, step: Callable[[], object], idle: int = 0) -> None:
    """Take turns at the driver's call. All ranks sleep between turns."""
    with open(TURNS, closefd=False) as turns:
        while steps := mesh.world.on_first(lambda: int(turns.readline() or 0)):
            seconds = []
            for _ in range(steps):
                began = time.perf_counter()
                step()
                seconds.append(time.perf_counter() - began)
            mine = {
                "seconds": statistics.median(seconds),
                "peak": memory("VmHWM"),
                "growth": memory("VmHWM") - idle,
            }
            everyone = mesh.world.gather_json(mine)
            if mesh.rank == 0:
                print(json.dumps({name: max(rank[name] for rank in everyone) for name in mine}), flush=True)


def ours(spec: RunSpec) -> None:
    with connect_for(spec) as mesh:
        idle = memory("VmRSS")
        trainer = Trainer(spec, mesh)
        trainer.start()
        serve(mesh, trainer.step, idle)


def passes(spec: RunSpec) -> None:
    """Our forward and backward passes with no exchange and no update: the least that a step can take."""
    with connect_for(spec) as mesh:
        trainer = Trainer(spec, mesh)
        trainer.start()
        serve(mesh, lambda: (trainer.engine.accumulate(1), mesh.world.barrier()))


def plain(spec: RunSpec) -> None:
    torch.set_num_threads(hardware.cores())
    shape, kernels = spec.config.model, spec.config.kernels
    model = plain_gpt.Gpt(shape.vocab_size, shape.dim, shape.heads, shape.layers, shape.seq)
    tokens = torch.from_numpy(spec.corpus.tokens[:].astype("int64"))
    serve(Mesh(), plain_gpt.stepper(model, tokens, spec.config.step.sequences, kernels.bf16, kernels.compile))


class Loss(nn.Module):
    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        self.model = Transformer(spec.model.config, CpuOps(spec.config.kernels.flash))
        for name, parameter in self.model.named_parameters():
            parameter.data = self.model.initial(name, parameter.shape, torch.Generator().manual_seed(0))

    def forward(self, rows: Tensor) -> Tensor:
        return self.model.loss(rows[:, :-1], rows[:, 1:]) / rows[:, 1:].numel()


class InBf16(nn.Module):
    """What autocast does, for kernels that it cannot see into: fp32 weights are cast on the way in."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, rows: Tensor) -> Tensor:
        cast = {name: parameter.bfloat16() for name, parameter in self.inner.named_parameters()}
        return torch.func.functional_call(self.inner, cast, rows, tie_weights=False)


def wrapped_step(spec: RunSpec, mesh: Mesh, model: nn.Module) -> Callable[[], float]:
    """Each rank takes its whole share of the batch at once."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    batch = spec.config.step.sequences
    source, share, steps = spec.dataset(), batch // mesh.size, iter(range(1, 10**9))

    def step() -> float:
        loss = model(torch.from_numpy(source.rows(next(steps), mesh.rank * share, (mesh.rank + 1) * share)))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def ddp(spec: RunSpec, keep_memory: bool = True) -> None:
    if keep_memory:
        hardware.keep_freed_memory()
    with connect(shared_memory=False, timeout=1e5) as mesh:
        model = InBf16(Loss(spec)) if spec.config.kernels.bf16 else Loss(spec)
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        serve(mesh, wrapped_step(spec, mesh, wrapped))


def fsdp(spec: RunSpec, keep_memory: bool = True) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if keep_memory:
        hardware.keep_freed_memory()
    with connect(shared_memory=False, timeout=1e5) as mesh:
        model, grid = Loss(spec), init_device_mesh("cpu", (mesh.size,))
        dtype = torch.bfloat16 if spec.config.kernels.bf16 else torch.float32
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        for module in (*model.model.model.layers, model):
            # Keeping the gathered weights is FSDP2's fastest setting, and the one nearest to ZeRO-1.
            fully_shard(
                module,
                mesh=grid,
                mp_policy=policy,
                reshard_after_forward=spec.config.layout.zero == 3 and module is not model,
            )
        serve(mesh, wrapped_step(spec, mesh, model))


def products(spec: RunSpec) -> None:
    """A step is `PRODUCTS` large matrix products on every rank, in the run's precision."""
    hardware.keep_freed_memory()
    with connect(timeout=1e5) as mesh:
        rows, inner, columns = PRODUCT_SHAPE
        dtype = torch.bfloat16 if spec.config.kernels.bf16 else torch.float32
        a, b = torch.randn(rows, inner, dtype=dtype), torch.randn(columns, inner, dtype=dtype)
        serve(mesh, lambda: sum(len(a @ b.T) for _ in range(PRODUCTS)))


KINDS: dict[str, Any] = {
    "ours": ours,
    "passes": passes,
    "plain": plain,
    "ddp": ddp,
    "ddp-lean": lambda spec: ddp(spec, keep_memory=False),
    "fsdp": fsdp,
    "fsdp-lean": lambda spec: fsdp(spec, keep_memory=False),
    "products": products,
}

if __name__ == "__main__":
    TURNS = os.dup(0)  # multiprocessing closes a rank's standard input
    gc.freeze()
    spec = resolve_run(Request({"device": "cpu", "timeout": 1e5, **json.loads(sys.argv[2])}))
    launch(KINDS[sys.argv[1]], 1 if sys.argv[1] == "plain" else spec.ranks, spec)
