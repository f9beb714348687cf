"""The public `Lamb`: alone, on hand-split tensors, and on DTensors."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from synthetic import CORRECTIONS, DTYPES, GRIDS, NETWORK, SETTINGS, gradient, unsharded, weight
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from samestep.mesh import axis
from samestep.mesh.launch import launch
from samestep.mesh.mesh import connect
from samestep.optim import Lamb


@pytest.mark.parametrize("correction", CORRECTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 2e-6)])
def test_against_the_formula(correction, dtype, tolerance):
    draw = np.random.default_rng(0)
    w, m, v = draw.normal(size=50), 0, 0
    parameter = nn.Parameter(torch.tensor(w, dtype=dtype))
    optimizer = Lamb([parameter], 0.01, (0.8, 0.95), 1e-3, 0.1, correction)
    for t in range(1, 21):
        g = draw.normal(size=50)
        parameter.grad = torch.tensor(g, dtype=dtype)
        optimizer.step()
        m, v = 0.8 * m + 0.2 * g, 0.95 * v + 0.05 * g * g
        c1, c2 = 1 - 0.8**t, 1 - 0.95**t
        u = (m / c1 / (np.sqrt(v / c2) + 1e-3) if correction is True else m / (np.sqrt(v) + 1e-3)) + 0.1 * w
        w = (
            w
            - 0.01
            * (np.sqrt(c2) / c1 if correction == "lr" else 1)
            * np.linalg.norm(w)
            / np.linalg.norm(u)
            * u
        )
    assert np.abs(parameter.detach().numpy() - w).max() < tolerance


def test_zero_weights_move_and_zero_updates_do_not():
    zero, still = nn.Parameter(torch.zeros(5)), nn.Parameter(torch.ones(5))
    zero.grad, still.grad = torch.ones(5), torch.zeros(5)
    Lamb([zero, still], lr=0.1, eps=0).step()
    assert zero.tolist() == pytest.approx([-0.1] * 5) and still.tolist() == [1] * 5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_fp32_state_through_a_state_dict(dtype):
    def stepped(optimizer):
        (parameter,) = optimizer.param_groups[0]["params"]
        parameter.grad = torch.linspace(-1, 2, 900).to(dtype)
        optimizer.step()
        return parameter, optimizer.state[parameter]["exp_avg_sq"]

    first = Lamb(
        [nn.Parameter(torch.full((900,), 10.0, dtype=dtype))], lr=0.1
    )  # its squared norm overflows fp16
    parameter, _ = stepped(first)
    assert parameter.isfinite().all() and (parameter - 10).abs().mean().item() == pytest.approx(1, rel=0.02)
    second = Lamb([copy.deepcopy(parameter)], lr=0.5)
    second.load_state_dict(first.state_dict())
    for ours, theirs in zip(stepped(second), stepped(first), strict=True):
        assert torch.equal(ours, theirs)
    assert ours.dtype == torch.float32


def test_closures_schedulers_and_groups():
    torch.manual_seed(0)
    layer, late, unused = nn.Linear(4, 1), nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(3))
    x = torch.randn(64, 4)
    optimizer = Lamb(
        [{"params": [layer.weight, unused], "weight_decay": 0.01}, {"params": [layer.bias], "lr": 0}], 0.1
    )
    optimizer.add_param_group({"params": [late]})
    scheduler, bias = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 80), layer.bias.item()

    def closure():
        optimizer.zero_grad()
        loss = (layer(x) + late - 2 - x.sum(1, True)).square().mean()
        loss.backward()
        return loss

    losses = [(optimizer.step(closure).item(), scheduler.step())[0] for _ in range(80)]
    assert losses[-1] < 0.01 * losses[0]
    assert layer.bias.item() == bias and unused.tolist() == [1] * 3


@pytest.mark.parametrize("bad", [{"lr": -1}, {"betas": (0.9, 1)}, {"eps": -1}, {"bias_correction": "yes"}])
def test_bad_settings(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Lamb([nn.Parameter(torch.ones(1))], **bad)


def hand_split(tp):
    """Split by columns and rows over tp, then flattened and cut over dp, as ZeRO does."""
    with connect(tp=tp, shared_memory=False) as mesh:

        def piece(name, full):
            dim = NETWORK[name][1]
            column = full if dim is None else full.chunk(tp, dim)[mesh.tp.index]
            return column.flatten().chunk(mesh.dp.size)[mesh.dp.index].clone()

        worst = {}
        for correction in CORRECTIONS:
            for dtype in DTYPES:
                mine = {name: nn.Parameter(piece(name, weight(name))) for name in NETWORK}
                groups = [{"params": [p], "weight_decay": 0.1 * ("bias" not in n)} for n, p in mine.items()]
                optimizer = Lamb(groups, **SETTINGS, bias_correction=correction)
                optimizer.setup_distributed(mesh.tp.group, mesh.dp.group)
                for step in range(3):
                    for name, parameter in mine.items():
                        parameter.grad_dtype = dtype
                        parameter.grad = piece(name, gradient(name, step, dtype))
                    optimizer.step()
                worst[correction, dtype] = max(
                    (piece(name, full) - (p if kind == "weights" else optimizer.state[p][kind]))
                    .abs()
                    .max()
                    .item()
                    for (kind, name), full in unsharded(correction, dtype, 3).items()
                    for p in [mine[name]]
                )
        return worst


@pytest.mark.parametrize("tp", GRIDS)
def test_hand_split_tensors(tp):
    for worst in launch(hand_split, 4, tp):
        assert len(worst) == 9 and all(error <= DTYPES[dtype] for (_, dtype), error in worst.items()), worst


def collectives_and_mismatch():
    with connect(shared_memory=False) as mesh:
        counts = []
        for tensors in (3, 60):
            parameters = [nn.Parameter(torch.ones(4)) for _ in range(tensors)]
            for parameter in parameters[mesh.rank :]:  # one gradient is missing on one rank
                parameter.grad = torch.ones(4)
            optimizer = Lamb(parameters)
            optimizer.setup_distributed(mesh.world.group, None)
            optimizer.step()
            before = mesh.world.group._get_sequence_number_for_group()
            with mock.patch.object(axis, "_all_gather_into", wraps=axis._all_gather_into) as spy:
                optimizer.step()
            counts.append((spy.call_count, mesh.world.group._get_sequence_number_for_group() - before))
        optimizer = Lamb(parameters[mesh.rank :])
        optimizer.setup_distributed(mesh.world.group)
        with pytest.raises(ValueError, match=r"\[60, 59\]"):
            optimizer.step()
        return counts


def test_one_collective_whatever_the_number_of_tensors():
    assert launch(collectives_and_mismatch, 2) == [[(1, 1), (1, 1)]] * 2


def on_dtensors(style):
    with connect():
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 5), nn.LayerNorm(5))
        split = copy.deepcopy(plain)
        mesh = init_device_mesh(
            "cpu",
            (2, 2) if style == "both" else (dist.get_world_size(),),
            mesh_dim_names=("dp", "tp") if style == "both" else None,
        )
        if style != "fsdp":  # the norm stays a plain tensor
            parallelize_module(
                split,
                mesh["tp"] if style == "both" else mesh,
                {"0": ColwiseParallel(), "2": RowwiseParallel()},
            )
        if style != "tp":
            fully_shard(split, mesh=mesh["dp"] if style == "both" else mesh)
        x, y = torch.randn(8, 7), torch.randn(8, 5)
        for model in (plain, split):
            optimizer = Lamb(model.parameters(), lr=0.05, weight_decay=0.1)
            for _ in range(5):
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()
                optimizer.load_state_dict(optimizer.state_dict())
        whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in split.parameters()]
        return max(
            (ours - theirs).abs().max().item() for ours, theirs in zip(whole, plain.parameters(), strict=True)
        )


@pytest.mark.parametrize(("style", "ranks"), [("fsdp", 3), ("tp", 2), ("both", 4)])
def test_dtensors_need_no_setup(style, ranks):
    assert max(launch(on_dtensors, ranks, style)) < 2e-6
