"""Optimizer state for each rank, and a LAMB step against one that reduces each tensor's norms on its own."""

import math
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from samestep.mesh import hardware
from samestep.mesh.launch import launch
from samestep.mesh.mesh import Mesh, connect
from samestep.mesh.partition import Partition
from samestep.mesh.shard import Shard
from samestep.ops.cpu import CpuOps
from samestep.optim import Lamb
from samestep.optim.base import HeldWeights
from samestep.optim.config import OptimConfig
from samestep.optim.update import Update

ROUNDS, STEPS = 7, 10


def tensors(dim: int) -> list[Shard]:
    """150 tensors: those of 15 blocks with two norms, QK-norm, and separate projections."""
    block = [(dim, dim)] * 4 + [(3 * dim, dim), (dim, 3 * dim)] + [(dim,)] * 4
    return [Shard(f"t{index}", shape) for index, shape in enumerate(block * 15)]


def sharded(mesh: Mesh, dim: int, optimizer: str) -> tuple[Update, torch.Tensor]:
    partition = Partition(tensors(dim), mesh.size, zero=True)
    config = OptimConfig(optimizer, clip=0).resolved(100, dim)
    master = torch.randn(partition.updated_numel(mesh.rank))
    return Update(config, HeldWeights(mesh, partition, CpuOps(), master, master)), master


def state_bytes(optimizer: str) -> int:
    with connect() as mesh:
        update, _ = sharded(mesh, 128, optimizer)
        return sum(state.nbytes for each in update.optimizers for state in each.state.values())


def per_tensor(pieces: list[torch.Tensor]) -> Callable[[], None]:
    """LAMB as it is usually distributed: one all-reduce for each tensor's two norms."""
    moments = [(torch.zeros_like(piece), torch.zeros_like(piece)) for piece in pieces]

    def step() -> None:
        for piece, (mean, square) in zip(pieces, moments, strict=True):
            mean.lerp_(piece.grad, 0.1)
            square.mul_(0.999).addcmul_(piece.grad, piece.grad, value=0.001)
            update = (mean / square.sqrt().add_(1e-6)).add_(piece, alpha=0.1)
            squares = torch.stack([piece.dot(piece), update.dot(update)])
            dist.all_reduce(squares)
            piece.sub_(update, alpha=1e-3 * (squares[0] / squares[1]).sqrt().item())

    return step


def lamb_steps(dim: int) -> dict[str, float]:
    """All contenders talk through Gloo, not shared memory."""
    hardware.keep_freed_memory()
    with connect(shared_memory=False) as mesh:
        pieces = [torch.randn(math.prod(tensor.full_shape) // mesh.size) for tensor in tensors(dim)]
        for piece in pieces:
            piece.grad = torch.randn_like(piece)
        public = Lamb(pieces, weight_decay=0.1)
        public.setup_distributed(dp_group=mesh.world.group)
        update, master = sharded(mesh, dim, "lamb")
        gradient, scratch = torch.randn_like(master), torch.empty_like(master)
        one = torch.ones((), dtype=torch.float64)

        def trainers() -> None:
            update.prepare(1e-3, [True] * 150)
            update.apply(scratch.copy_(gradient), one, one)

        contenders = {
            "per tensor": per_tensor(pieces),
            "trainer": trainers,
            "optim.Lamb": public.step,
        }
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, step in contenders.items():
                mesh.world.barrier()
                for _ in range(STEPS):
                    began = time.perf_counter()
                    step()
                    seconds[name].append(time.perf_counter() - began)
        return {name: statistics.median(times) for name, times in seconds.items()}


def main() -> None:
    for optimizer in ("adamw", "lamb", "muon"):
        (whole,) = launch(state_bytes, 1, optimizer)
        shares = [f"{max(launch(state_bytes, n, optimizer)) * n / whole:.3f} on {n} ranks" for n in (2, 3, 4)]
        print(f"{optimizer} state on the fullest rank, over 1/N: {', '.join(shares)} (target: at most 1.1)")
    for dim in (64, 128, 384):
        seconds = launch(lamb_steps, 2, dim)[0]
        base, size = seconds.pop("per tensor"), sum(math.prod(tensor.full_shape) for tensor in tensors(dim))
        ours = ", ".join(f"{name} {took * 1e3:.1f} ms ({base / took:.1f}x)" for name, took in seconds.items())
        print(
            f"LAMB step, 150 tensors, {size / 1e6:.1f}M weights, 2 ranks: per tensor {base * 1e3:.1f} ms, {ours}"
        )


if __name__ == "__main__":
    main()
