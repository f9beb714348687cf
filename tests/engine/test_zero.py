"""Buckets and the stages of ZeRO change no bit, for our model and for any module."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, train
from torch import nn

from samestep import UsageError
from samestep.data.micro_batches import TokenBatches
from samestep.engine import module as sharding
from samestep.engine.engine import Engine
from samestep.engine.module import ShardedModule
from samestep.engine.objective import Objective
from samestep.mesh import axis
from samestep.mesh.launch import launch
from samestep.mesh.mesh import connect
from samestep.ops.reference import Ops
from samestep.optim.config import OptimConfig
from samestep.seeds import seed_of


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """A bucket for each block of a tiny model, and several turns through shared memory for a table."""
    monkeypatch.setitem(sharding.BUCKET_ELEMENTS, "cpu", 1)
    monkeypatch.setattr(axis, "RELAY_BYTES", 1)


@pytest.mark.parametrize(
    "flags", ["--no-bf16 --optimizer lamb", "--bf16 --no-tie --vocab-size 5000", "--bf16 --optimizer muon"]
)
def test_every_stage_on_one_to_four_ranks(tmp_path, corpus, flags):
    # 7 micro-batches, the last short, so that some rank is idle in the last round.
    recipe = (corpus, TINY, "--layers 3 --batch 13 --steps 3 --dropout 0.1 --eval-every 2", flags)
    alone = train(tmp_path / "alone", *recipe, "--ranks 1 --zero 3")
    layouts = [
        "--ranks 3 --zero 0 --no-shared-memory",
        "--ranks 4 --zero 1 --no-shared-memory",
        "--ranks 2 --zero 2",
        "--ranks 3 --zero 2 --no-shared-memory --recompute",
        "--ranks 4 --zero 3",
        "--ranks 3 --zero 3 --no-shared-memory --recompute",
    ]
    for index, layout in enumerate(layouts):
        assert train(tmp_path / str(index), *recipe, layout).bits == alone.bits, layout


def test_a_run_resumes_across_stages_and_tensor_parallelism(tmp_path, corpus):
    recipe = (
        corpus,
        TINY,
        "--bf16 --slices 2 --optimizer sgd --momentum 0.5 --dropout 0.1 --batch 6 --steps 4",
    )
    moved = tmp_path / "moved"
    train(moved, *recipe, "--ranks 4 --tp 2 --zero 3 --recompute --stop-after 1")
    train(moved, "--resume --ranks 4 --tp 2 --zero 2 --no-shared-memory --stop-after 2")
    train(moved, "--resume --ranks 4 --zero 1 --stop-after 3")  # a rank is idle
    assert (
        train(moved, "--resume --ranks 4 --zero 3").bits
        == train(tmp_path / "alone", *recipe, "--ranks 1").bits
    )


class Branching(nn.Module):
    """Tied tables, a frozen layer, an unused one, and a block that only some micro-batches enter."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 40), nn.Linear(40, 11)
        self.head.weight = self.table.weight
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(40, 40), nn.Tanh()) for _ in range(4))
        self.blocks[1][0].weight.requires_grad_(False)
        self.unused = nn.Linear(3, 3)
        self.order = range(4)

    def forward(self, ids):
        x = self.table(ids)
        for index in self.order:
            if index != 2 or ids[0, 0] % 2:
                x = x + self.blocks[index](x)
        return self.head(x)


class Backprop(Objective):
    single_backward = True

    def __init__(self, model):
        self.model = model

    def evaluate(self, batch):
        return F.cross_entropy(
            self.model(batch.inputs).flatten(0, 1), batch.targets.flatten(), reduction="sum"
        )

    def gradients(self, batch):
        (loss := self.evaluate(batch)).backward()
        return {"loss": loss, "targets": batch.targets.numel()}


class Random:
    batch = 5

    def rows(self, step, start, stop):
        return np.random.default_rng(step).integers(11, size=(self.batch, 7))[start:stop]


def first_value(name, shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed_of(name))) * 0.1


def run_branching(zero, shared_memory=True, prepare=lambda model: None):
    with connect(shared_memory=shared_memory) as mesh, torch.no_grad():
        model = Branching()
        sharded = ShardedModule(model, mesh, torch.float32, zero)
        sharded.fill(lambda tensor: first_value(tensor.name, tensor.full_shape))
        result = prepare(model)
        optimizer = OptimConfig("sgd", wd=0, clip=0).resolved(2, 40)
        settings = {"optimizer": optimizer, "seed": 0}
        engine = Engine(
            sharded, Backprop(model), TokenBatches(Random(), Random.batch, 1), ops=Ops(), **settings
        )
        with torch.enable_grad():
            engine.step(1, 0.5), engine.step(2, 0.5)
        return {name: tensor.clone() for name, tensor in engine.full_weights()}, result


def test_any_module_gives_one_result_which_is_a_plain_loops():
    alone, _ = launch(run_branching, 1, 0)[0]
    for ranks, zero, shared_memory in [
        (2, 0, False),
        (3, 1, False),
        (3, 2, True),
        (2, 3, False),
        (4, 3, True),
    ]:
        spread, _ = launch(run_branching, ranks, zero, shared_memory)[0]
        assert spread.keys() == alone.keys() and all(torch.equal(spread[name], alone[name]) for name in alone)

    model = Branching()
    for name, parameter in model.named_parameters():
        parameter.data = first_value(name, parameter.shape)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in (1, 2):
        optimizer.zero_grad()
        for row in torch.from_numpy(Random().rows(step, 0, 5)):
            (F.cross_entropy(model(row[None, :-1])[0], row[1:]) / 5).backward()
        optimizer.step()
    torch.testing.assert_close(alone, {n: p.detach() for n, p in model.named_parameters() if p.requires_grad})


@pytest.mark.parametrize(("zero", "most"), [(3, 2), (2, 4)])
def test_zero_3_holds_the_bytes_of_one_block_and_the_next(zero, most):
    def run():
        storages, held = {}, []

        def count(*_):
            held.append(sum(storage.nbytes() > 0 for storage in storages.values()))

        def watch(model):
            for index, block in enumerate(model.blocks):
                # A released parameter is pointed at an empty tensor, which says nothing of the block's memory.
                def keep_storage(layer, inputs, index=index):
                    storages[index] = layer.bias.untyped_storage()
                    assert storages[index].nbytes() >= 40 * 4

                block[0].register_forward_pre_hook(keep_storage)
                block[0].register_forward_hook(count)
                block[0].bias.register_hook(count)

        run_branching(zero, True, watch)
        count()
        return len(storages), max(held), held[-1]

    assert launch(run, 2) == [(4, most, 0 if zero == 3 else 4)] * 2


def test_zero_3_refuses_blocks_that_run_out_of_order():
    with pytest.raises(UsageError, match="block 0 ran after a later one"):
        launch(run_branching, 2, 3, True, lambda model: setattr(model, "order", [0, 1, 0]))


def test_a_bucket_is_sent_before_the_backward_pass_ends(monkeypatch):
    def watch(model):
        events, scatter = [], axis.Axis.scatter_runs
        monkeypatch.setattr(axis.Axis, "scatter_runs", lambda *args: events.append("send") or scatter(*args))
        model.blocks[0][0].weight.register_hook(lambda _: events.append("first block"))
        return events

    for _, events in launch(run_branching, 5, 1, False, watch):
        assert events[0] == "send" and "first block" in events
