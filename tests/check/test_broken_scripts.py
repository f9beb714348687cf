"""Each case plants one fault in a correct script. The report must name it, and nothing else."""

import pytest

from samestep.testing import check_script

REDUCE = "        dist.all_reduce(p.grad)\n        p.grad /= world\n"
SGD = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)"
ROWS = "torch.arange(step * 48, step * 48 + 48)[rank::world]"
NO_SET_EPOCH = {"    sampler.set_epoch(epoch)\n": ""}
DOUBLED = {"reference": "--batch 16"}


def case(name, base, edits, code, step, also=(), ratio=None, tensor=None, words="", **options):
    expected = {
        "codes": {code, *also},
        "code": code,
        "step": step,
        "ratio": ratio,
        "tensor": tensor,
        "words": words,
    }
    return pytest.param(base, edits, options, expected, id=name)


PARTS = ["replicas-differ"]
CASES = [
    case("no all-reduce", "manual", {REDUCE: "        pass\n"}, "gradients-not-reduced", 1, PARTS),
    case(
        "all-reduce of a copy",
        "manual",
        {"reduce(p.grad)": "reduce(p.grad.clone())"},
        "gradients-not-reduced",
        1,
        PARTS,
    ),
    case("DDP bypassed", "no_sync", {"model(x[": "model.module(x["}, "gradients-not-reduced", 1, PARTS),
    case(
        "one tensor left out",
        "manual",
        {
            "    for p in model.parameters():\n" + REDUCE: "    for p in list(model.parameters())[:-1]:\n"
            + REDUCE
        },
        "gradients-not-reduced",
        1,
        PARTS,
        tensor="2.bias",
    ),
    case(
        "no all-reduce, in a script that only seems to average its weights",
        "manual",
        {
            "range(10)": "range(99)",
            "step * 24, step * 24 + 24": "24",
            REDUCE: "        g = p.grad + 0\n        dist.all_reduce(g)\n",
        },
        "gradients-not-reduced",
        1,
        PARTS,
    ),
    case(
        "no_sync on the wrong micro-batch",
        "no_sync",
        {"micro == accumulate - 1": "micro == 0"},
        "micro-batch-not-reduced",
        1,
        PARTS,
        words="2 to 3 of 3",
    ),
    case(
        "reduce for all_reduce",
        "manual",
        {"all_reduce(p.grad)": "reduce(p.grad, 0)"},
        "gradients-differ-by-rank",
        1,
        PARTS,
    ),
    case(
        "no broadcast",
        "manual",
        {"dist.broadcast(p.data, 0)": "pass"},
        "initial-weights-differ",
        0,
        tensor="0.weight",
    ),
    case(
        "scheduler on rank 0 only",
        "no_sync",
        {"    scheduler.step()": "    if rank == 0:\n        scheduler.step()"},
        "replicas-differ",
        2,
        words="lr",
    ),
    case("sum for mean", "manual", {"        p.grad /= world\n": ""}, "gradient-factor", 1, ratio=3, ranks=3),
    case(
        "sum hidden by clipping and Adam",
        "no_sync",
        {"/ accumulate\n": "/ accumulate * world\n"},
        "gradient-factor",
        1,
        ratio=2,
    ),
    case(
        "divided twice, with dropout and bf16",
        "language",
        {"loss * world": "loss"},
        "gradient-factor",
        1,
        ratio=0.5,
        args="--bf16",
    ),
    case(
        "loss not divided by micro-batches",
        "no_sync",
        {" / accumulate\n": "\n"},
        "gradient-factor",
        1,
        ratio=0.5,
    ),
    case(
        "sum on per-rank random batches",
        "plain",
        {
            "manual_seed(0)": "manual_seed(rank)",
            ROWS: "torch.randint(512, (512 // world,))",
            "loss.back": "(loss * world).back",
        },
        "gradient-factor",
        1,
        ratio=2,
    ),
    case(
        "sum on per-rank batches that cannot be fed",
        "plain",
        {
            "optimizer = ": "x, y = x.numpy(), y.numpy()\noptimizer = ",
            "model(x[rows]), y[rows]": "model(torch.Tensor(x[rows])), torch.LongTensor(y[rows])",
            ROWS: "__import__('numpy').random.randint(512, size=512 // world)",
            "loss.back": "(loss * world).back",
        },
        "gradient-factor",
        1,
        words="about",
    ),
    case(
        "sum under FSDP2",
        "plain",
        {
            "import toy": "import toy\nfrom torch.distributed.fsdp import fully_shard",
            "DistributedDataParallel(toy": "fully_shard(toy",
            "loss.back": "(loss * world).back",
        },
        "gradient-factor",
        1,
        ratio=2,
    ),
    case(
        "mean of means",
        "language",
        {"    dist.all_reduce(count)\n": "", "loss * world": "loss"},
        "gradients-differ",
        1,
        words="global count",
    ),
    case(
        "clipping before the reduction",
        "manual",
        {"backward()\n": "backward()\n    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)\n"},
        "gradients-differ",
        1,
        words="Reduce first",
    ),
    case(
        "zero_grad between micro-batches",
        "no_sync",
        {"        last = ": "        optimizer.zero_grad()\n        last = "},
        "gradients-differ",
        1,
        words="zero_grad",
    ),
    case(
        "a short batch weighted as a full one",
        "plain",
        {"step * 48 + 48)": "step * 48 + (5 if step == 2 else 48))"},
        "gradients-differ",
        3,
    ),
    case(
        "one gradient reduced twice",
        "manual",
        {"    optimizer.step()": "    dist.all_reduce(model[0].weight.grad)\n    optimizer.step()"},
        "gradients-differ",
        1,
        ratio=2,
        tensor="0.weight",
    ),
    case(
        "sum of per-rank batches, without a reference",
        "sampler",
        {
            "        optimizer.step()": (
                "        for p in model.parameters():\n            dist.all_reduce(p.grad)\n"
                "        optimizer.step()"
            )
        },
        "gradient-factor",
        1,
        args="--batch 32",
    ),
    case("data not split", "plain", {"[rank::world]": ""}, "same-samples", 1),
    case(
        "data not split, constant inputs",
        "language",
        {"100)[rank::world]": "100)", "text[rank::world,": "text[:,"},
        "same-samples",
        1,
    ),
    case(
        "one seed for random batches",
        "plain",
        {ROWS: "torch.randint(512, (48 // world,))"},
        "same-samples",
        1,
    ),
    case("overlapping slices", "plain", {"[rank::world]": "[rank : rank + 48 // world]"}, "same-samples", 1),
    case(
        "position advanced by the local batch",
        "plain",
        {ROWS: "torch.arange(48 // world) + (step + rank) * 48 // world"},
        "same-samples",
        None,
    ),
    case(
        "no DistributedSampler", "sampler", {"sampler=sampler": "shuffle=True"}, "same-samples", 1, **DOUBLED
    ),
    case(
        "sampler seeded by rank",
        "sampler",
        {"seed=7": "seed=rank"},
        "same-samples",
        1,
        words="same seed",
        **DOUBLED,
    ),
    case(
        "no set_epoch, long epoch",
        "sampler",
        NO_SET_EPOCH,
        "same-order-every-epoch",
        None,
        words="sampler.py:",
        **DOUBLED,
    ),
    case(
        "set_epoch(0)",
        "sampler",
        {"set_epoch(epoch)": "set_epoch(0)"},
        "same-order-every-epoch",
        3,
        args="--size 32",
    ),
    case(
        "permutation with a fixed seed",
        "plain",
        {
            ROWS: (
                "torch.randperm(96, generator=torch.Generator().manual_seed(0)).chunk(2)[step % "
                "2][rank::world]"
            )
        },
        "same-order-every-epoch",
        3,
    ),
    case(
        "rate scaled by the ranks",
        "plain",
        {"lr=1e-2": "lr=1e-2 * world"},
        "learning-rate-differs",
        1,
        ratio=2,
    ),
    case(
        "schedule advanced once per rank",
        "no_sync",
        {"    scheduler.step()": "    for _ in range(world):\n        scheduler.step()"},
        "schedule-differs",
        2,
    ),
    case(
        "decay scaled by the ranks",
        "plain",
        {"lr=1e-2": "lr=1e-2, weight_decay=0.1 * world"},
        "settings-differ",
        1,
        ratio=2,
    ),
    case(
        "hand-written update scaled by the ranks",
        "manual",
        {SGD: "", "    optimizer.step()": "        p.data -= 0.1 * world * p.grad\n        p.grad = None"},
        "weights-differ",
        1,
        ratio=2,
    ),
    case(
        "weights averaged in place of gradients under Adam",
        "plain",
        {
            "DistributedDataParallel(toy.mlp())": "toy.mlp()",
            "    optimizer.zero": (
                "    for p in model.parameters():\n        dist.all_reduce(p.data)\n        p.data /= "
                "world\n    optimizer.zero"
            ),
        },
        "weights-differ",
        2,
    ),
]


@pytest.mark.parametrize(("base", "edits", "options", "expected"), CASES)
def test_is_caught_and_named(script, base, edits, options, expected):
    report = check_script(script(base, edits), **options)
    text = "\n".join(report.lines())
    assert report.exit_status == 1, text
    assert {finding.code for finding in report.findings} == expected["codes"], text
    finding = next(finding for finding in report.findings if finding.code == expected["code"])
    assert finding.step == expected["step"], text
    assert expected["words"] in f"{finding.message} {finding.remedy}", text
    if expected["ratio"]:
        assert finding.ratio == pytest.approx(expected["ratio"], rel=0.02), text
    if expected["tensor"]:
        assert finding.tensor == expected["tensor"], text
