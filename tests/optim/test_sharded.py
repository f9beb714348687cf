"""The trainer's optimizers on flat shards, against whole-tensor references."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from synthetic import CORRECTIONS, DTYPES, GRIDS, NETWORK, gradient, unsharded, weight

from samestep.engine.weights import Weights, full_tensors
from samestep.mesh.launch import launch
from samestep.mesh.mesh import Mesh, connect
from samestep.mesh.partition import Partition
from samestep.mesh.shard import Shard
from samestep.ops.cpu import CpuOps
from samestep.optim import Lamb
from samestep.optim.base import HeldWeights
from samestep.optim.config import OptimConfig
from samestep.optim.muon import assign_batches
from samestep.optim.update import Update


class Sharded:
    def __init__(self, mesh, tensors, weight_of, dtype=torch.float32, **settings):
        self.mesh, self.partition = mesh, Partition(tensors, mesh.dp.size, mesh.tp.size, zero=True)
        self.weights = Weights(mesh, self.partition, dtype)
        self.weights.fill(lambda tensor: weight_of(tensor.name))
        config = OptimConfig(**{"clip": 0} | settings).resolved(10, 128)
        held = HeldWeights(mesh, self.partition, CpuOps(), self.weights.master, self.weights.rounded)
        self.update = Update(config, held)

    def flat(self, gradient_of):
        flat = torch.zeros_like(self.weights.master)
        for part in self.partition.updated(self.mesh.rank):
            part.values(flat).copy_(part.shard.take(gradient_of(part.shard.name)))
        return flat

    def step(self, gradient_of, lr):
        touched, one = [True] * len(self.partition.tensors), torch.ones((), dtype=torch.float64)
        self.update.prepare(lr, touched)
        norm = self.update.apply(self.flat(gradient_of), one, one)
        self.update.count(touched)
        return norm.item()

    def everything(self):
        parts = self.partition.unique_shards(self.mesh.rank)
        state = {
            "weights": [(p.shard, p.values(self.weights.master)) for p in parts],
            **self.update.state(parts),
        }
        names = [t.name for t in self.partition.tensors]
        kinds = ("weights",) if "momentum" in state else state
        return {
            (kind, name): t
            for kind in kinds
            for name, t in full_tensors(self.mesh, self.partition, state[kind], names)
        }


def lamb_on_grid(tp, steps):
    tensors = [
        Shard(n, shape) if dim is None else Shard(n, shape, dim, 4) for n, (shape, dim) in NETWORK.items()
    ]
    results = {}
    with connect(tp=tp) as mesh:
        for correction, name in zip(CORRECTIONS, ("moments", "lr", "none"), strict=True):
            for dtype in DTYPES:
                run = Sharded(
                    mesh, tensors, weight, optimizer="lamb", bias_correction=name, betas=(0.9, 0.999)
                )
                assert len(run.weights.master) < 0.4 * run.partition.blocks * 1024  # it is really sharded
                for step in range(steps):
                    run.step(lambda name, step=step, dtype=dtype: gradient(name, step, dtype), 1e-3)
                    if step + 1 in (3, steps):
                        results[correction, dtype, step + 1] = {
                            k: t.clone() for k, t in run.everything().items()
                        }
    return results


@pytest.mark.parametrize("tp", GRIDS)
def test_lamb_equals_unsharded_lamb_bit_for_bit(tp):
    steps = 100 if tp == 2 else 10  # the long run is on the grid that has both axes
    results = launch(lamb_on_grid, 4, tp, steps)[0]
    assert len(results) == 18
    for case, ours in results.items():
        expected = unsharded(*case)
        assert ours.keys() == expected.keys()
        assert [key for key in expected if not torch.equal(ours[key], expected[key])] == [], case


def test_trust_ratios_are_of_tensors_not_of_flat_shards():
    torch.manual_seed(0)
    weights = {
        "a": torch.randn(7) * 1e3,
        "b": torch.randn(1) * 1e-3,
        "c": torch.randn(1000),
        "d": torch.randn(5000),
    }
    weights["zero"] = torch.zeros(3)
    gradients = {name: torch.randn_like(tensor) for name, tensor in weights.items()}

    def rank():
        with connect() as mesh:
            run = Sharded(
                mesh, [Shard(n, tuple(t.shape)) for n, t in weights.items()], weights.get, optimizer="lamb"
            )
            for _ in range(3):
                run.step(gradients.get, 0.01)
            return run.everything()

    ours = launch(rank, 3)[0]
    whole = {name: torch.nn.Parameter(tensor.clone()) for name, tensor in weights.items()}
    optimizer = Lamb(whole.values(), 0.01, (0.9, 0.99), 1e-8)
    for name, parameter in whole.items():
        parameter.grad = gradients[name]
    for _ in range(3):
        optimizer.step()
    assert all(torch.equal(ours["weights", name], parameter) for name, parameter in whole.items())
    assert whole["zero"].abs().min() > 0


def test_a_replicated_tensor_counts_once_in_the_norm():
    def rank():
        with connect(tp=2) as mesh:
            gradients = {"replicated": torch.tensor([3.0]), "split": torch.full((4,), 2.0)}
            tensors = [Shard("replicated", (1,)), Shard("split", (4,), 0, 2)]
            run = Sharded(mesh, tensors, gradients.get, optimizer="sgd", clip=1.0)
            return run.step(gradients.get, 1.0), run.weights.master[0].item()

    assert launch(rank, 2) == [pytest.approx((5, 3 - 0.6))] * 2


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.02), (torch.float32, 0.03)])
def test_muon_against_torchs(dtype, tolerance):
    # torch's always works in bf16, whose rounding Newton-Schulz magnifies.
    torch.manual_seed(0)
    shapes = {
        "square": (32, 32),
        "wide": (24, 80),
        "tall": (80, 24),
        **{f"alike{i}": (16, 40) for i in range(5)},
    }
    first = {name: torch.randn(shape) for name, shape in shapes.items()}
    run = Sharded(
        Mesh(), [Shard(*item) for item in shapes.items()], first.get, dtype, optimizer="muon", wd=0.05
    )
    whole = {name: torch.nn.Parameter(tensor.clone()) for name, tensor in first.items()}
    theirs = torch.optim.Muon(
        whole.values(), 0.01, weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw"
    )
    for _ in range(5):
        for parameter in whole.values():
            parameter.grad = torch.randn_like(parameter)
        run.step(lambda name: whole[name].grad, 0.01)
        theirs.step()
    for (_, name), ours in run.everything().items():
        assert (ours - whole[name]).norm() < tolerance * (whole[name] - first[name]).norm(), name


@given(st.integers(1, 16))
def test_muons_batches_are_the_same_on_any_ranks_and_balanced(ranks):
    shapes = dict(enumerate(([(384, 384)] * 4 + [(1536, 384)] * 2 + [(384, 1536)]) * 12))
    assigned = assign_batches(shapes, ranks)
    assert sorted(batch for batches in assigned for batch in batches) == sorted(assign_batches(shapes, 1)[0])
    costs = [[len(b) * (2 * math.prod(shapes[b[0]]) + 384**2) for b in batches] for batches in assigned]
    assert max(map(sum, costs)) - min(map(sum, costs)) <= max(map(max, costs))


@pytest.mark.parametrize(("optimizer", "expected"), [("adamw", 2), ("lamb", 4), ("muon", 4), ("sgd", 2)])
def test_collectives_do_not_grow_with_the_number_of_tensors(optimizer, expected):
    def rank():
        counts = []
        with connect(tp=2, shared_memory=False) as mesh:
            groups = [axis.group for axis in (mesh.world, mesh.dp, mesh.tp)]
            for count in (4, 64):
                tensors = [Shard(f"t{i}", (8, 8), i % 2, 2) for i in range(count)]
                run = Sharded(mesh, tensors, lambda name: torch.ones(8, 8), optimizer=optimizer)
                before = sum(group._get_sequence_number_for_group() for group in groups)
                run.step(lambda name: torch.eye(8), 0.1)
                counts.append(sum(group._get_sequence_number_for_group() for group in groups) - before)
        return counts

    assert launch(rank, 4) == [[expected, expected]] * 4
