"""A run's history only grows, and its config.toml replays all of it."""

import json
import random
import re
import shlex
import shutil

import pytest
from helpers import command, train

from samestep.config.flags import ROLES
from samestep.config.presets import PRESETS
from samestep.config.request import Request
from samestep.report.experiment import Run
from samestep.run.plan import resolve_run
from samestep.run.stored import StoredRun

SMALL = "--dim 16 --heads 2 --layers 1 --ffn 16 --seq 8 --batch 4 --micro-batch 2 --warmup 1 --val-tokens 60"
# What a branch may change, each with values to draw from.
CHANGES = {
    "--lr": [0.01, 0.02, 0.005],
    "--schedule": ["wsd", "constant", "cosine"],
    "--batch": [3, 6],
    "--accum-steps": [1, 2],
    "--micro-batch": [1, 3],
    "--slices": [1, 2],
    "--seq": [8, 12],
    "--seed": [1, 2],
    "--dropout": [0, 0.2],
    "--rope-theta": [500, 10000],
    "--clip": [0.05, 0],
    "--wd": [0, 0.5],
    "--betas": ["0.8 0.9", "0.9 0.99"],
    "--momentum": [0, 0.5],
    "--ops": ["reference", "tuned", "portable"],
    "--threads": [1, 2],
}


@pytest.fixture(scope="module")
def texts(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("texts")
    for number in range(3):
        (folder / f"{number}.txt").write_text(corpus.read_text()[number * 900 :][:900])
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def parent(tmp_path_factory, texts):
    out = tmp_path_factory.mktemp("parent") / "run"
    return train(out, texts[0], SMALL, "--steps 4 --stop-after 2 --ranks 1")


def trace(run):
    """Step 0, where a run has it, only validates."""
    return [[row.get(name) for name in ("step", "loss", "lr", "grad_norm", "hash")] for row in run.rows]


def assert_replays(run, out, layout="--ranks 2"):
    last = run.summary["step"]
    replay = train(out, "--config", run.folder / "config.toml", f"--stop-after {last}", layout)
    assert trace(replay) == trace(run) and replay.summary["recipe"] == run.summary["recipe"]
    assert replay.summary["weights_sha256"] == run.summary["weights_sha256"]
    audit = command("audit", run.folder, "--ranks 1")
    assert audit.status == 0, audit.out + audit.err


@pytest.mark.parametrize("seed", range(5))
def test_any_chain_of_stops_resumes_extensions_and_branches_replays(seed, texts, tmp_path):
    draw = random.Random(seed)
    optimizer, steps = ["adamw", "sgd", "muon"][seed % 3], 4
    start = f"--optimizer {optimizer} --steps {steps} --keep-every 1 --stop-after 2 --ranks 1"
    run = train(tmp_path / "0", texts[0], SMALL, start)
    for link in range(1, 6):
        move, done, before = (
            draw.choice(["resume", "extend", "branch", "branch", "branch"]),
            run.summary["step"],
            trace(run),
        )
        if move == "branch":  # from its last checkpoint or the one before
            done, checkpoint = draw.choice(list(StoredRun(run.folder).checkpoints.items())[-2:])
        if move == "extend" or done == steps:
            steps += draw.randint(1, 3)
        flags = f"--steps {steps} --stop-after {done + 2} --ranks {draw.choice([1, 1, 1, 2])}"
        if move == "branch":
            changes = [f"{name} {draw.choice(CHANGES[name])}" for name in draw.sample(sorted(CHANGES), 4)]
            corpus = draw.sample(texts, draw.randint(0, 1))
            run = train(tmp_path / str(link), corpus, "--from", checkpoint, *changes, flags)
        else:
            run = train(run.folder, "--resume", flags)
        assert trace(run)[:done] == before[:done]
    assert_replays(
        run, tmp_path / "replay", ["--ranks 2 --zero 3", "--ranks 3", "--ranks 2 --zero 0"][seed // 2]
    )
    step = draw.randint(1, run.summary["step"])
    found = json.loads(command("inspect", run.folder, f"--step {step} --json --ranks 1").out)
    assert found["loss"] == run.rows[step - 1]["loss"]


def test_a_branch_may_change_all_of_those_at_once(parent, tmp_path):
    changes = [
        f"{name} {values[-1] if name == '--dropout' else values[0]}" for name, values in CHANGES.items()
    ]
    branch = train(
        tmp_path / "branch", "--from", parent.folder, *changes, "--norm-eps 1e-3 --seq 12 --ranks 1"
    )
    assert {"dropout", "rope_theta", "norm_eps", "seq", "seed"} <= branch.summary["recipe"]["earlier"][
        0
    ].keys()
    assert_replays(branch, tmp_path / "replay")


def test_each_change_of_a_branch_takes_effect_at_its_step(parent, tmp_path):
    """Against the parent itself, whose next step has the same rows and the same state."""
    same = train(tmp_path / "same", "--from", parent.folder, "--ranks 1")
    recut = train(tmp_path / "recut", "--from", parent.folder, "--micro-batch 1 --slices 2 --tp 2 --ranks 2")
    assert [row["loss"] for row in recut.rows] == pytest.approx([row["loss"] for row in same.rows], rel=1e-3)
    assert_replays(recut, tmp_path / "replay")
    for number, flags in enumerate(["--clip 1e-6", "--wd 9", "--betas 0.1 0.1"]):
        rows = train(tmp_path / str(number), "--from", parent.folder, flags, "--ranks 1").rows
        assert rows[2]["loss"] == same.rows[2]["loss"] and rows[3]["loss"] != same.rows[3]["loss"]

    # Twice the batch reads the rows of the parent's next two steps.
    wide = train(tmp_path / "wide", "--from", parent.folder, "--batch 8 --bf16 --tokens 190 --ranks 1")
    rows = [
        [
            row["text"]
            for row in json.loads(command("inspect", run.folder, f"--step {step} --json --ranks 1").out)[
                "rows"
            ]
        ]
        for run, step in [(wide, 3), (same, 3), (same, 4)]
    ]
    assert rows[0] == rows[1] + rows[2]
    assert Run("", wide.rows, {}, wide.summary["recipe"]).places("tokens") == [32, 64, 128, 192]
    assert_replays(wide, tmp_path / "again")


def test_a_refused_resume_gives_the_branch_that_does_what_was_asked(parent, tmp_path):
    folder = shutil.copytree(parent.folder, tmp_path / "my run")
    refused = command("train --resume --micro-batch 1 --lr 0.01 --ranks 1 --out", folder)
    assert (
        refused.status == 2 and "--micro-batch was 2, now 1" in refused.err and "--recompute" in refused.err
    )
    assert command(shlex.split(refused.err.rpartition("  samestep ")[2])).status == 0
    recipe = StoredRun(tmp_path / "my run-continued").recipe
    assert (recipe["micro_batch"], recipe["max_lr"], recipe["min_lr"]) == (1, 0.01, 0.001)
    assert recipe["earlier"] == [{"until": 2, "micro_batch": 2, "max_lr": 0.003, "min_lr": 0.0003}]
    assert "--recompute" not in command("train --resume --wd 0 --out", folder).err
    shape = command("train --resume --layers 2 --out", folder).err
    assert "--init" in shape and "--from" not in shape


def test_only_a_derived_value_follows_its_flag(texts, tmp_path):
    assert resolve_run(Request({"max_lr": 0.01}, PRESETS["shakespeare"])).recipe["min_lr"] == 0
    chosen = train(
        tmp_path / "a", texts[0], SMALL, "--lr 0.01 --min-lr 0.001 --steps 2 --stop-after 1 --ranks 1"
    )
    branch = train(tmp_path / "b", "--from", chosen.folder, "--lr 0.02 --ranks 1")
    assert branch.summary["recipe"]["min_lr"] == 0.001


def test_a_config_is_not_replayed_on_a_changed_corpus(texts, tmp_path):
    text = shutil.copy(texts[0], tmp_path / "text.txt")
    config = train(tmp_path / "run", text, SMALL, "--steps 1 --ranks 1").folder / "config.toml"
    shutil.copy(texts[1], text)
    refused = command("train --dry-run --config", config, cwd=tmp_path)
    assert refused.status == 2 and "the corpus has changed" in refused.err
    assert command("train --dry-run", text, "--config", config, cwd=tmp_path).status == 0


def test_a_resume_of_nothing_is_refused_unless_it_names_a_run(texts, tmp_path):
    refused = command("train --resume --steps 9 --ranks 2 --out", tmp_path / "typo")
    assert refused.status == 2 and "holds no run" in refused.err and not (tmp_path / "typo").exists()
    started = command("train", texts[0], "--resume --dry-run --out", tmp_path / "new")
    assert started.status == 0 and started.err.startswith(f"{tmp_path / 'new'} holds no run")


def test_every_flag_has_a_known_role():
    assert set(ROLES.values()) == {"fixed", "recipe", "files", "platform", "layout", "output"}


MODULE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, vocab_size, rate=0.0, width=8):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)
        self.drop, self.norm = nn.Dropout(rate), nn.BatchNorm1d(width)
        self.embed.weight.requires_grad = False

    def forward(self, ids):
        x = self.embed(ids)
        self.norm(x.flatten(0, 1))  # its statistics are state that a replay must carry
        return self.head(self.drop(x))
"""


@pytest.mark.parametrize("kind", ["module", "equilibrium", "adapter"])
def test_other_kinds_of_model_branch_and_replay(kind, parent, texts, tmp_path):
    (tmp_path / "net.py").write_text(MODULE)
    code = ["--model", f"{tmp_path / 'net.py'}:Net"] if kind == "module" else []
    first, change, shape = {
        "module": ("--seq 8", "--model-args rate=0.5 --seq 12", "--model-args width=4"),
        "equilibrium": (
            "--rule eqprop --dim 8 --heads 2 --seq 4 --t1 10",
            "--rule adjoint --t1 12",
            "--seq 8",
        ),
        "adapter": (f"--init {parent.folder} --lora 2", "--seq 12 --dropout 0.1", "--rope-theta 9"),
    }[kind]
    run = train(tmp_path / "a", texts[1], code, first, "--batch 2 --steps 2 --stop-after 1 --ranks 1")
    branch = train(tmp_path / "b", "--from", run.folder, code, change, "--batch 3 --seed 1 --ranks 1")
    replay = train(tmp_path / "c", "--config", branch.folder / "config.toml", code, "--ranks 2")
    assert trace(replay) == trace(branch) and replay.bits[:2] == branch.bits[:2]
    assert command("audit", branch.folder, code, "--ranks 1").status == 0
    refused = command("train --dry-run --from", run.folder, code, shape, cwd=tmp_path)
    assert refused.status == 2 and re.search("cannot change the model's shape|positions", refused.err)
