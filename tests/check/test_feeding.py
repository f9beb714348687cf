"""The single process is fed the ranks' samples, so gradients are compared without --reference."""

import pytest

from samestep.testing import check_script

LOSS = "F.cross_entropy(model(x), y).backward()"
WORLD = "dist.get_world_size()"
MATCH = "match the single process for 3 steps"

IN_TURN = {
    "x, y = ": "torch.manual_seed(rank)\nx, y = ",
    "        last = ": (
        "        part = torch.randint(512, (8,))\n"
        "        inputs, labels = (each[part] for each in (x, y))\n"
        "        last = "
    ),
    "model(x[part]), y[part]": "model(inputs), labels",
}
LISTED = {
    "model = ": "batches = [(x[i : i + 8], y[i : i + 8]) for i in range(8 * rank, 512, 8 * world)]\nmodel = ",
    "model(x[rows]), y[rows]": "model(batches[step][0]), batches[step][1]",
}
NOISE = {
    "model = ": "torch.manual_seed(rank)\nmodel = ",
    LOSS: "noise = torch.randn_like(x)\n        F.mse_loss(model(x + noise), noise[:, :3]).backward()",
}
DROP_PATH = """class DropPath(torch.nn.Module):
    def forward(self, x):
        return x * x.new_empty(len(x), 1).bernoulli_(0.8)
model = """
COSINE = {
    "def train": "scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(loader))\ndef train",
    "optimizer.step()": "optimizer.step()\n        scheduler.step()",
}
MIXUP = """weight = float(__import__("numpy").random.rand())
        output = model(x)
        (weight * F.cross_entropy(output, y) + (1 - weight) * output.square().mean()).backward()"""


def summed(divisor):
    return {LOSS: f"(F.cross_entropy(model(x), y, reduction='sum') / ({divisor})).backward()"}


def assert_matches(report):
    details = [report.checks[name].detail for name in ("gradients", "weights")]
    assert (report.verdict, details) == ("passed", [MATCH, MATCH]), "\n".join(report.lines())


@pytest.mark.parametrize(
    "source", ["padded", "masked", "stream", "whole", "sliced", "split", "drawn", "numpy"]
)
def test_a_mean_of_means_is_found_wherever_batches_come_from(script, source):
    assert_matches(check_script(script("ragged"), source, steps=3))
    bad = check_script("ragged.py", [source, "bad"], steps=1)
    assert [finding.code for finding in bad.findings] == ["gradients-differ"], "\n".join(bad.lines())


@pytest.mark.parametrize(
    ("base", "edits", "options"),
    [
        pytest.param("sampler", None, {"ranks": 3, "args": "--size 40"}, id="short epochs on 3 ranks"),
        pytest.param("sampler", None, {"args": "--size 32 --workers 1"}, id="persistent workers"),
        pytest.param("sampler", {"toy.mlp()": "toy.mlp(torch.nn.BatchNorm1d(24))"}, {}, id="BatchNorm"),
        pytest.param("sampler", NOISE, {}, id="noise as in diffusion"),
        pytest.param(
            "sampler", {"model = ": DROP_PATH, "mlp()": "mlp(DropPath())"}, {}, id="stochastic depth"
        ),
        pytest.param("sampler", COSINE, {}, id="a schedule as long as the loader"),
        pytest.param("no_sync", IN_TURN, {}, id="more micro-batches in place of ranks"),
        pytest.param("plain", LISTED, {}, id="batches made before the model"),
    ],
)
def test_correct_scripts_match(script, base, edits, options):
    assert_matches(check_script(script(base, edits), steps=3, **options))


def test_a_loss_divided_by_the_ranks_batch_size_is_sound(script):
    report = check_script(script("sampler", summed("args.batch")), steps=3)
    assert_matches(report)
    assert "divided by a constant" in " ".join(report.notes)


def test_a_loss_divided_by_the_global_batch_size_is_not(script):
    (finding,) = check_script(script("sampler", summed(f"args.batch * {WORLD}")), steps=1).findings
    assert (finding.code, finding.ratio) == ("gradient-factor", pytest.approx(0.5))


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        ("F.cross_entropy(model(x).cumsum(0), y).backward()", "order of its batch"),
        ("(F.cross_entropy(model(x), y) + model(x).square().sum() / args.batch).backward()", "size"),
        (MIXUP, "random numbers"),
    ],
)
def test_what_feeding_cannot_reproduce_is_no_fault(script, loss, words):
    report = check_script(script("sampler", {LOSS: loss}), steps=1)
    assert (report.verdict, report.not_checked) == ("passed", ["gradients", "weights"]), report.lines()
    assert words in report.checks["gradients"].detail


def test_labels_that_feeding_does_not_reach_are_no_fault(script):
    edits = {
        "import toy": "import numpy, toy",
        "torch.arange(step * 48, step * 48 + 48)[rank::world]": "numpy.random.randint(512, size=48 // world)",
        "y[rows]": "torch.LongTensor(y.numpy()[rows])",
    }
    report = check_script(script("plain", edits), steps=1)
    assert (report.verdict, report.not_checked) == ("passed", ["gradients", "weights"]), report.lines()


@pytest.mark.parametrize(("scale", "verdict"), [(WORLD, "passed"), (f"{WORLD} ** 2", "cannot tell")])
def test_a_rate_may_follow_the_global_batch(script, scale, verdict):
    report = check_script(script("sampler", {"lr=1e-2": f"lr=1e-2 * {scale}"}), steps=1)
    assert (report.verdict, report.not_checked) == (verdict, ["schedule", "weights"]), report.lines()
