"""`--model FILE.py:NAME`."""

import json
import runpy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import Run, command, train
from safetensors.torch import load_file

import samestep
from samestep.models import constants

STEP = "--seq 16 --batch 6 --micro-batch 2 --steps 3 --val-tokens 200"
# Tied, unused and frozen parameters; a random buffer; dropout; and an fp32 table that meets bf16 weights.
SOURCE = """
import torch
from torch import nn
from sizes import WIDTH

class Net(nn.Module):
    def __init__(self, vocab_size, dropout=0.0, depth=2):
        super().__init__()
        self.table, self.unused = nn.Embedding(vocab_size, WIDTH), nn.Sequential(nn.Linear(3, 3))
        self.frozen = nn.Parameter(torch.rand(WIDTH), requires_grad=False)
        self.register_buffer("places", torch.randn(64, WIDTH))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(dropout))
            for _ in range(depth)
        )
        self.head = nn.Linear(WIDTH, vocab_size, bias=False)
        self.head.weight = self.table.weight
        nn.init.orthogonal_(self.table.weight)

    def forward(self, ids):
        x = self.table(ids) * self.frozen + self.places[: ids.shape[1]]
        for block in self.blocks:
            x = x + block(x.cumsum(1))
        return self.head(x)
"""


def write(folder, source=SOURCE):
    (folder / "sizes.py").write_text("WIDTH = 80\n")  # so that the table is large enough to be spilled
    (folder / "net.py").write_text(source)
    return f"{folder}/net.py:Net"


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return write(tmp_path_factory.mktemp("net"))


@pytest.fixture(scope="module")
def own_run(net, corpus, tmp_path_factory):
    flags = (
        "--no-bf16 --optimizer sgd --wd 0 --clip 0 --schedule constant --warmup 0 --lr 0.1 --seed 5 --ranks 1"
    )
    return train(tmp_path_factory.mktemp("own") / "run", corpus, STEP, flags, "--model", net)


def by_hand(net, monkeypatch):
    monkeypatch.syspath_prepend(net.rpartition("/")[0])
    make = runpy.run_path(net.rpartition(":")[0])["Net"]
    torch.manual_seed(5)
    return make(256)


def test_it_trains_as_a_plain_loop_does_from_its_own_seeded_weights(
    own_run, net, corpus, tmp_path, monkeypatch
):
    from samestep.data.batches import Shuffle

    model, tokens = by_hand(net, monkeypatch), torch.tensor(list(corpus.read_bytes()))[:-200]
    windows = tokens.unfold(0, 17, 16)
    for step, row in enumerate(own_run.rows):
        rows = windows[Shuffle(len(windows), 5).at(6 * step, 6 * step + 6)]
        loss = F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        assert row["loss"] == pytest.approx(loss.item(), rel=1e-5)
        loss.backward()
        for parameter in (each for each in model.parameters() if each.grad is not None):
            parameter.data -= 0.1 * parameter.grad
            parameter.grad = None

    result = command("export", own_run.folder, tmp_path / "out", "--model", net)
    assert own_run.summary["weights_sha256"] in result.out and not (tmp_path / "out" / "config.json").exists()
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), dict(model.state_dict()))
    loaded, tokenizer = samestep.load(own_run.folder / "best", model=net)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert loaded.head.weight is loaded.table.weight and tokenizer.encode("a") == [97]


@pytest.mark.parametrize("recipe", ["--bf16 --optimizer muon", "--no-bf16 --optimizer lamb"])
def test_one_hash_on_any_layout_and_across_a_resume(net, corpus, tmp_path, recipe):
    flags = (corpus, STEP, recipe, "--model", net, "--model-args dropout=0.1 depth=3")
    alone = train(tmp_path / "alone", *flags, "--ranks 1 --zero 0")
    assert train(tmp_path / "four", *flags, "--ranks 4 --zero 2").bits == alone.bits
    train(tmp_path / "moved", *flags, "--ranks 2 --zero 3 --stop-after 1")
    train(tmp_path / "moved", "--resume --ranks 3 --zero 3 --recompute --stop-after 2 --model", net)
    assert train(tmp_path / "moved", "--resume --ranks 2 --zero 1 --model", net).bits == alone.bits


def test_it_is_measured_and_sampled(own_run, net):
    measured = json.loads(command("eval", own_run.folder, "--json --ranks 2 --model", net).out)
    assert measured["loss"] == own_run.summary["val_loss"]
    result = command("sample", own_run.folder, "--prompt abc --tokens 30 --model", net)
    assert result.status == 0 and result.out.startswith("abc") and len(result.out) > 10


def test_verify_covers_it(corpus, net):
    result = command("verify", corpus, STEP, "--json --model", net, "--model-args dropout=0.1")
    assert result.status == 0, result.out + result.err
    report = json.loads(result.out)
    assert report["verdict"] == "passed" and any("--zero 3" in row["name"] for row in report["rows"])


def test_a_stored_run_never_runs_code(corpus, tmp_path):
    net = write(tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{SOURCE}")
    run = train(tmp_path / "run", corpus, STEP, "--ranks 1 --stop-after 1 --model", net)
    assert f"--resume --model {net}" in run.result.out
    (tmp_path / "ran").unlink()
    for words in (
        ("sample", run.folder),
        ("eval", run.folder),
        ("train --resume --out", run.folder),
        ("train --dry-run --init", run.folder),
        ("train --dry-run --config", run.folder / "config.toml"),
        ("verify --config", run.folder / "config.toml"),
    ):
        result = command(*words)
        assert result.status == 2 and f"--model {net}" in result.err, words
    result = command("export", run.folder, tmp_path / "out")
    assert result.status == 2 and "places" in result.err and not (tmp_path / "out").exists()
    result = command("export", run.folder, tmp_path / "out", "--trained-only")
    assert result.status == 0 and "Qwen" not in result.out
    assert not (tmp_path / "ran").exists()

    (tmp_path / "sizes.py").write_text("WIDTH = 80  # now with a comment\n")
    assert "source has changed" in command("train --resume --out", run.folder, "--model", net).err
    for words in (("eval", run.folder, "--ranks 1"), ("export", run.folder, tmp_path / "changed")):
        result = command(*words, "--model", net)
        assert result.status == 2 and "has changed since" in result.err
    assert command("eval", run.folder, "--ranks 1 --allow-changed-model --model", net).status == 0
    with pytest.raises(samestep.UsageError, match="has changed since"):
        samestep.load(run.folder, net)


@pytest.mark.parametrize(
    ("old", "new", "flags", "named"),
    [
        ("", "", "--model missing.py:Net", "no file"),
        ("", "", "--model net.py", "FILE.py:NAME"),
        ("", "", "--model net.py:Other", "no class or function Other; it defines Net"),
        ("", "", "--model-args width=3", "unexpected keyword argument 'width'"),
        ("", "", "--tp 2", "cannot take --tp"),
        ("", "", "--dim 64", "--model-args"),
        ("class Net", "clas Net", "", "SyntaxError"),
        ("import torch\n", "import torhc\n", "", "line 2, in <module>"),
        ("self.head(x)", "self.head(x)[:, -1]", "", "returned shape [2, 256]"),
        ("self.head(x)", "self.head(x), None", "", "returned a tuple"),
        ("self.head(x)", "self.head(x) * (1 // (len(ids) - 2))", "--ranks 2", "in forward"),
        ("self.head(x)", "self.head(x).long()", "", "floating-point type, not torch.int64"),
        ("torch.rand(WIDTH)", "torch.rand(WIDTH) * 1j", "", "torch.complex64 parameter frozen"),
        ("x.cumsum(1)", "x * next(vars(self).setdefault('n', iter(range(99))))", "", "computed again"),
        (
            "x.cumsum(1)",
            "x + torch.rand(1, generator=vars(self).setdefault('g', torch.Generator()))",
            "--ranks 2",
            "computed again",
        ),
        ("x.cumsum(1)", "x + x.mean(1, True)", "", "not causal"),
        ("x.cumsum(1)", "x if self.training else x.roll(-1, 1)", "--bf16", "not causal"),
        ("x.cumsum(1)", "x.roll(-self.training, 1)", "--ranks 2 --zero 3", "not causal"),
    ],
)
def test_a_bad_model_gets_one_clear_message(corpus, tmp_path, old, new, flags, named):
    net = write(tmp_path, SOURCE.replace(old, new))
    result = command("train", corpus, STEP, "--out run --ranks 1 --model", net, flags, cwd=tmp_path)
    assert result.status == 2 and result.err.count("error: ") == 1 and named in result.err
    assert "samestep/" not in result.err and "torch/" not in result.err
    assert not (tmp_path / "run" / "config.toml").exists()


def test_a_leak_behind_a_weight_that_starts_at_zero_is_found_once_that_has_moved(corpus, tmp_path):
    source = SOURCE.replace(
        "        nn.init.orth", "        self.gate = nn.Parameter(torch.zeros(1))\n        nn.init.orth"
    )
    net = write(tmp_path, source.replace("x.cumsum(1)", "x + self.gate * x.roll(-1, 1)"))
    result = command("train", corpus, STEP, "--steps 6 --ranks 1 --out run --model", net, cwd=tmp_path)
    assert result.status == 2 and "not causal" in result.err and len(Run(tmp_path / "run").rows) == 3


@pytest.mark.parametrize("precision", ["--no-bf16", "--bf16"])
def test_a_causal_model_whose_rounding_depends_on_later_tokens_trains(corpus, tmp_path, precision):
    spectrum = "torch.fft.rfft(x.float(), 32, 1) * torch.fft.rfft(self.places[:16], 32, 0)"
    by_fft = f"torch.fft.irfft({spectrum}, 32, 1)[:, :16]"
    train(
        tmp_path / "run",
        corpus,
        STEP,
        precision,
        "--ranks 1 --model",
        write(tmp_path, SOURCE.replace("x.cumsum(1)", by_fft)),
    )


def test_so_does_one_whose_experts_have_dropout(corpus, tmp_path):
    chosen = "x[..., 0] > x[..., 1]"
    expert = f"x.index_put(({chosen},), nn.functional.dropout(x[{chosen}], 0.5, self.training))"
    train(
        tmp_path / "run",
        corpus,
        STEP,
        "--ranks 1 --model",
        write(tmp_path, SOURCE.replace("x.cumsum(1)", expert)),
    )


@pytest.mark.parametrize("constant", ["torch.rand(WIDTH)", "torch.randn(64, WIDTH)"])
def test_frozen_weights_or_buffers_that_have_changed_are_refused(corpus, tmp_path, constant):
    scale = tmp_path / "scale.txt"
    net = write(tmp_path, SOURCE.replace(constant, f"{constant} * float(open({str(scale)!r}).read())"))
    scale.write_text("1")
    run = train(tmp_path / "run", corpus, STEP, "--ranks 1 --stop-after 1 --model", net)
    scale.write_text("1.000001")
    result = command("train --resume --out", run.folder, "--model", net)
    assert result.status == 2 and "frozen state has changed" in result.err
    with pytest.raises(samestep.UsageError, match="other frozen weights or buffers"):
        samestep.load(run.folder, net)


def test_on_another_platform_only_rounding_of_the_constants_is_excused():
    table = torch.arange(9.0).sin()
    before = constants.fingerprint({"table": table}) | {"platform": "another"}
    assert constants.is_same(before, constants.fingerprint({"table": table * (1 + 2e-7)}))
    assert not constants.is_same(before, constants.fingerprint({"table": table * 1.001}))


NORMALISED = """
from torch import nn

class Net(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.table, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        mixing = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.blocks = nn.Sequential(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8)), mixing)

    def forward(self, ids):
        return self.head(self.blocks(self.table(ids.flatten()))).view(*ids.shape, -1)
"""


@pytest.mark.filterwarnings("ignore:.*unfinished")
def test_buffers_move_once_a_step_and_are_part_of_the_model(corpus, tmp_path):
    from samestep.data.batches import Shuffle

    net = write(tmp_path, NORMALISED)
    flags = (corpus, STEP, "--no-bf16 --seed 5 --model", net)
    moved = train(tmp_path / "moved", *flags, "--ranks 2 --zero 3 --stop-after 1")
    torch.manual_seed(5)
    table, tokens = (
        torch.nn.Embedding(256, 8),
        torch.tensor(list(corpus.read_bytes()))[:-200].unfold(0, 17, 16),
    )
    expected = 0.1 * table(tokens[Shuffle(len(tokens), 5).at(0, 6)][:, :-1]).mean((0, 1))
    torch.testing.assert_close(samestep.load(moved.folder, net)[0].blocks[0][0].running_mean, expected)

    alone = train(tmp_path / "alone", *flags, "--ranks 1")
    assert train(moved.folder, "--resume --ranks 3 --zero 0 --recompute --model", net).bits == alone.bits
    measured = command("eval", alone.folder / "best", "--json --ranks 1 --model", net)
    assert json.loads(measured.out)["loss"] == alone.summary["val_loss"]
    assert command("audit", alone.folder, "--ranks 1 --model", net).status == 0
    assert alone.summary["weights_sha256"] in command("export", alone.folder, tmp_path / "out").out
    assert load_file(tmp_path / "out" / "model.safetensors")["blocks.0.0.num_batches_tracked"] == 3

    adapted = train(
        tmp_path / "adapted",
        corpus,
        STEP,
        "--no-bf16 --ranks 1 --lora 2 --init",
        alone.folder,
        "--model",
        net,
    )
    assert samestep.load(adapted.folder, net)[0].blocks[0][0].num_batches_tracked == 6


def test_statistics_stay_in_fp32_under_bf16(corpus, tmp_path):
    net = write(tmp_path, NORMALISED.replace(", mixing)", ")"))
    run = train(tmp_path / "run", corpus, STEP, "--bf16 --ranks 1 --model", net)
    mean = samestep.load(run.folder, net)[0].blocks[0][0].running_mean
    assert not mean.equal(mean.bfloat16().float())


def test_a_sharded_rank_never_holds_the_constructors_weights(tmp_path):
    net = write(tmp_path, SOURCE.replace("nn.Linear(WIDTH, WIDTH)", "nn.Linear(1024, 1024)"))
    script = f"""
from samestep.models.custom import CustomSpec
from samestep.models.spec import Options
spec = CustomSpec.from_flags(dict(model={net!r}, model_args=("depth=40",), seed=0, vocab_size=256, seq=8), None)
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
peaks, sums = [peak()], []
for sharded in (True, False):
    model, first = spec.build(Options(sharded=sharded))
    sums.append([first(name).sum().item() for name, _ in model.named_parameters()])
    peaks.append(peak())
assert sums[0] == sums[1]
assert peaks[1] - peaks[0] < 50_000 and peaks[2] - peaks[0] > 140_000, peaks  # kB, of a model of 168 MB
"""
    subprocess.run([sys.executable, "-c", script], check=True)
