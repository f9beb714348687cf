"""No false alarms. Each case also says which checks may go unmade, so that none passes by looking away."""

import pytest

from samestep.testing import assert_script_passes

ADAMW = "torch.optim.AdamW(model.parameters(), lr=1e-2)"
SGD = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)"
ROWS = "torch.arange(step * 48, step * 48 + 48)[rank::world]"
UPDATE = "    loss.backward()\n    optimizer.step()\n"
LOOP = "for step in range(10):\n"
UNCOMPARED = ["gradients", "weights"]
DOUBLED = {"reference": "--batch 16"}

SUBCLASS = """
class Clipped(torch.optim.Adam):
    def step(self):
        super().step()
        for p in self.param_groups[0]["params"]:
            p.data.clamp_(-0.2, 0.2)
optimizer = Clipped(model.parameters(), lr=1e-2)"""

REDUCING = """
class Reducing(torch.optim.Optimizer):
    def step(self):
        for p in self.param_groups[0]["params"]:
            dist.all_reduce(p.grad)
            p.data -= self.defaults["lr"] * p.grad / world
optimizer = Reducing(model.parameters(), {"lr": 0.1})"""

RANDOM_ITEMS = """
class Drawn(TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(torch.randint(len(self), ()))"""

OWN_STORE = """store, rank, world = next(dist.rendezvous("env://"))
assert isinstance(store, dist.FileStore)
dist.init_process_group("gloo", store=store, rank=rank, world_size=world)"""

PROCESSES = """ranks = [mp.Process(target=main, args=(rank, 2)) for rank in range(2)]
    [each.start() for each in ranks], [each.join() for each in ranks]"""

CLOSURE = """    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x[rows]), y[rows])
        loss.backward()
        return loss
    optimizer.step(closure)
"""


def case(name, base, edits=None, unchecked=(), **options):
    return pytest.param(base, edits, list(unchecked), options, id=name)


CASES = [
    case("no_sync", "no_sync"),
    case("no_sync on 3 ranks", "no_sync", ranks=3),
    case("manual all-reduce", "manual"),
    case("DistributedSampler", "sampler", **DOUBLED),
    case("per-rank batch without a reference", "sampler"),
    case(
        "short epochs and workers", "sampler", args="--size 32 --workers 1", reference="--size 32 --batch 16"
    ),
    case("dropout", "language"),
    case("bf16 autocast", "language", args="--bf16"),
    case("Accelerate", "accelerated", args="8"),
    case("two optimizers", "gan"),
    case("NCCL, CUDA, spawn and compile", "tutorial"),
    case("spawn with a fixed world size", "tutorial", {"torch.cuda.device_count()": "2"}),
    case("a Process for each rank", "tutorial", {"mp.spawn(main, args=(size,), nprocs=size)": PROCESSES}),
    case("streams, SyncBatchNorm and other GPU calls", "gpu_calls"),
    case(
        "a CUDA call after some steps", "plain", {UPDATE: f"{UPDATE}    step and torch.cuda.synchronize()\n"}
    ),
    case(
        "DDP only where there is a GPU",
        "plain",
        {
            '"gloo"': '"nccl"',
            "DistributedDataParallel(toy.mlp())": (
                "DistributedDataParallel(toy.mlp().cuda()) if torch.cuda.is_available() else toy.mlp()"
            ),
        },
    ),
    case(
        "one epoch needs no set_epoch",
        "sampler",
        {"    sampler.set_epoch(epoch)\n": ""},
        ["shuffle"],
        args="--epochs 1",
        reference="--epochs 1 --batch 16",
    ),
    case(
        "set_epoch after the epoch",
        "sampler",
        {"    sampler.set_epoch(epoch)\n    train()": "    train()\n    sampler.set_epoch(epoch + 1)"},
        ["shuffle"],
        **DOUBLED,
    ),
    case(
        "one loader, sliced by rank",
        "sampler",
        {
            "sampler=sampler": "shuffle=True",
            "model(x), y).backward": (
                "model(x[rank::dist.get_world_size()]), y[rank::dist.get_world_size()]).backward"
            ),
        },
    ),
    case(
        "a dataset for each rank",
        "sampler",
        {"toy.data(args.size))": "(t[rank::2] for t in toy.data()))", "sampler=sampler": "shuffle=True"},
        ["shuffle"],
    ),
    case(
        "random batches from few samples",
        "plain",
        {"manual_seed(0)": "manual_seed(rank)", ROWS: "torch.randint(20, (48 // world,))"},
    ),
    case(
        "a dataset that ignores its index",
        "sampler",
        {
            "manual_seed(0)": f"manual_seed(rank){RANDOM_ITEMS}",
            "= TensorDataset(*toy.data(args": "= Drawn(*toy.data(args",
            "sampler=sampler": "shuffle=False",
        },
    ),
    case(
        "noise in the targets",
        "plain",
        {"    loss = F": "    y = torch.randint(3, (512 // world,)).repeat(world).roll(rank)\n    loss = F"},
        UNCOMPARED,
    ),
    case(
        "a model built on the meta device",
        "plain",
        {"x, y = ": "with torch.device('meta'):\n    assert torch.randn(2).is_meta\nx, y = "},
    ),
    case(
        "summed losses of per-rank batches",
        "manual",
        {
            "y[rows])": "y[rows], reduction='sum')",
            "        p.grad /= world\n": "",
            "+ 24).chunk(world)[rank]": "+ 24) + 200 * rank",
            "lr=0.1": "lr=1e-3",
        },
    ),
    case("BatchNorm", "plain", {"toy.mlp()": "toy.mlp(torch.nn.BatchNorm1d(24))"}),
    case("noise in the model", "plain", {"toy.mlp()": "toy.mlp(torch.nn.RReLU())"}, UNCOMPARED),
    case("Muon", "plain", {ADAMW: "torch.optim.Muon([p for p in model.parameters() if p.ndim == 2])"}),
    case(
        "GradScaler that overflows at first",
        "plain",
        {
            LOOP: f"scaler = torch.amp.GradScaler('cpu', 2.0**22, backoff_factor=2.0**-10)\n{LOOP}",
            "    loss = F": "    with torch.autocast('cpu', torch.float16):\n        loss = F",
            UPDATE: "    scaler.scale(loss).backward()\n    scaler.step(optimizer)\n    scaler.update()\n",
        },
    ),
    case("optimizer subclass", "plain", {f"optimizer = {ADAMW}": SUBCLASS}),
    case(
        "its own rendezvous",
        "plain",
        {'dist.init_process_group("gloo")': OWN_STORE},
    ),
    case("closure", "plain", {UPDATE: CLOSURE}),
    case(
        "no optimizer",
        "manual",
        {SGD: "", "    optimizer.step()": "        p.data -= 0.1 * p.grad"},
        ["schedule"],
    ),
    case(
        "reduction inside the optimizer",
        "manual",
        {
            "    for p in model.parameters():\n        dist.all_reduce(p.grad)\n        p.grad /= world\n": (
                ""
            ),
            SGD: REDUCING,
        },
        ["reduction", "gradients"],
    ),
    case(
        "summed gradients at a smaller rate",
        "manual",
        {"        p.grad /= world\n": "", "lr=0.1": "lr=0.1 / world"},
    ),
    case(
        "ZeroRedundancyOptimizer",
        "plain",
        {
            "import toy": "import toy\nfrom torch.distributed.optim import ZeroRedundancyOptimizer as Zero",
            ADAMW: "Zero(model.parameters(), torch.optim.AdamW, lr=1e-2)",
        },
    ),
    case(
        "FSDP2",
        "plain",
        {
            "import toy": "import toy\nfrom torch.distributed.fsdp import fully_shard",
            "DistributedDataParallel(toy": "fully_shard(toy",
        },
    ),
    case(
        "DTensor tensor parallelism",
        "plain",
        {
            "import toy": "import toy\nfrom torch.distributed.tensor import init_device_mesh, parallel as tp",
            "DistributedDataParallel(toy.mlp())": (
                "tp.parallelize_module(toy.mlp(), init_device_mesh('cpu', (world,)), "
                "{'0': tp.ColwiseParallel(), '2': tp.RowwiseParallel()})"
            ),
            "[rank::world]": "",
        },
        ["samples"],
    ),
    case("TorchScript", "plain", {"toy.mlp()": "torch.jit.script(toy.mlp(torch.nn.Dropout(0.0)))"}),
    case(
        "activation checkpointing",
        "manual",
        {"model(x[rows])": "torch.utils.checkpoint.checkpoint(model, x[rows], use_reentrant=False)"},
    ),
    case(
        "ends early, and loads other weights on one rank",
        "plain",
        {
            "range(10)": "range(2)",
            "zero_grad()\n": "zero_grad()\nif rank:\n    model.module[0].reset_parameters()\n",
        },
    ),
    case(
        "uneven inputs under Join",
        "plain",
        {LOOP: "with model.join():\n  for step in range(2 + rank):\n"},
    ),
]


@pytest.mark.parametrize(("base", "edits", "unchecked", "options"), CASES)
def test_passes(script, base, edits, unchecked, options):
    report = assert_script_passes(script(base, edits), **options)
    assert report.not_checked == unchecked, "\n".join(report.lines())
    assert not any("; then" in outcome.detail for outcome in report.checks.values()), report.checks


@pytest.mark.parametrize(
    ("base", "edits", "words"),
    [
        ("sampler", {"(x), y).backward": "(x).view(args.batch, 3), y).backward"}, "pass --reference"),
        (
            "no_sync",
            {"toy.mlp()": "toy.mlp(torch.nn.BatchNorm1d(24))", "6 // world": "4 // world - 1"},
            "BatchNorm",
        ),
        ("plain", {"manual_seed(0)": "manual_seed(world)"}, "starts from other weights"),
        ("plain", {"x, y = ": "assert world == 2\nx, y = "}, "assert world == 2"),
    ],
)
def test_says_why_it_could_not_compare(script, base, edits, words):
    assert words in assert_script_passes(script(base, edits), steps=2).checks["gradients"].detail


def test_says_what_it_changed(script):
    notes = " ".join(
        assert_script_passes(script("tutorial", {"mlp()": "mlp(torch.nn.Dropout())"}), steps=1).notes
    )
    assert all(word in notes for word in ("NCCL", "CUDA", "dropout", "torch.compile"))


def test_rounding_that_grows_over_many_steps_is_no_fault(script):
    edits = {
        "toy.mlp()": "toy.mlp(torch.nn.ReLU(), torch.nn.LayerNorm(24)).bfloat16()",
        "x[rows]": "x[rows].bfloat16()",
        ADAMW: "torch.optim.RMSprop(model.parameters(), lr=0.03)",
    }
    assert assert_script_passes(script("plain", edits), steps=10, ranks=3).not_checked == []
