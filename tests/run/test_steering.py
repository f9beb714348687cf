"""Validation files, mixtures, lengths, branches and skipped steps, through the command."""

import json
import math
import shlex
import shutil

import pytest
from helpers import TINY, command, on_two_then_three_ranks, train

from samestep.config.length import parse_tokens
from samestep.errors import UsageError
from samestep.run.trainer import Trainer

NO_VAL_TOKENS = TINY.replace(" --val-tokens 400", "")
NO_STEPS = TINY.replace(" --steps 6", "")


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    path = tmp_path_factory.mktemp("other") / "digits.txt"
    path.write_text(" ".join(str(number**2) for number in range(900)))
    return path


@pytest.fixture(scope="module")
def parent(tmp_path_factory, corpus):
    flags = (
        "--tokenizer bpe:300 --dropout 0.1 --schedule constant --warmup 2 --keep-every 2 --keep 1 --ranks 1"
    )
    return train(tmp_path_factory.mktemp("parent") / "run", corpus, TINY, flags)


def at(run, step):
    return run.folder / "checkpoints" / f"step-{step:08d}"


def sha(run):
    return run.summary["weights_sha256"]


def refused(*args):
    result = command("train", *args)
    assert result.status == 2, result.out + result.err
    return result.err


def test_each_validation_file_has_its_own_loss(corpus, digits, tmp_path):
    short = tmp_path / "short.txt"
    short.write_text(corpus.read_text()[100:0:-1])
    run = train(tmp_path / "run", corpus, NO_VAL_TOKENS, "--ranks 2 --val", digits, short)
    assert sha(run) == sha(train(tmp_path / "all", corpus, TINY, "--ranks 1 --val-tokens 0"))
    losses = run.summary["val_losses"]
    assert losses == {name: run.rows[-1][f"val_loss/{name}"] for name in ("digits.txt", "short.txt")}
    windows = [(path.stat().st_size - 1) // 16 for path in (digits, short)]
    mean = sum(count * loss for count, loss in zip(windows, losses.values(), strict=True)) / sum(windows)
    assert run.summary["val_loss"] == pytest.approx(mean, rel=1e-12)
    assert json.loads(command("eval", run.folder, "--json --ranks 1").out)["loss"] == pytest.approx(
        mean, rel=1e-12
    )
    short.write_text(short.read_text()[:97])  # its whole windows
    alone = json.loads(command("eval", run.folder, short, "--json --ranks 1").out)["loss"]
    assert alone == losses["short.txt"] < losses["digits.txt"]
    assert "corpus has changed" in refused("--resume --out", run.folder)


def test_the_plan_names_a_file_that_is_wholly_held_out(corpus, tmp_path):
    (tmp_path / "b.txt").write_text("A short file.")
    assert (
        f"all of {tmp_path / 'b.txt'}" in command("train", corpus, tmp_path / "b.txt", TINY, "--dry-run").out
    )


def test_a_report_in_the_corpus_folder_does_not_join_the_corpus(corpus, tmp_path):
    (texts := tmp_path / "texts").mkdir()
    shutil.copy(corpus, texts)
    straight = train(tmp_path / "straight", texts, TINY, "--ranks 1")
    run = train(tmp_path / "run", texts, TINY, "--ranks 1 --stop-after 1")
    assert command("report", run.folder, "--out r.html --csv r.csv", cwd=texts).status == 0
    assert sha(train(run.folder, "--resume --ranks 1")) == sha(straight)


def test_a_mixture_with_skipped_steps_has_one_hash(corpus, digits, tmp_path):
    flags = corpus, digits, TINY, "--weights 3 1 --skip-steps 2 5 --dropout 0.1 --keep-every 5"
    run = train(tmp_path / "one", *flags, "--ranks 1")
    assert on_two_then_three_ranks(tmp_path / "many", *flags).bits == run.bits
    assert [row["step"] for row in run.rows if row.get("skipped") and row["loss"] is None] == [2, 5]
    assert f"25.0%, {12 / ((digits.stat().st_size - 401) // 16):.3g} epochs" in run.result.out
    rows = json.loads(command("inspect", run.folder, "--step 3 --json --ranks 1").out)["rows"]
    assert [row["source"] for row in rows if row["text"].replace(" ", "").isdigit()] == [str(digits)] * 2
    assert command("audit", run.folder).status == 0
    assert "--weights was" in refused("--resume --weights 1 1 --out", run.folder)


def test_a_skipped_step_changes_nothing_and_moves_no_other(parent, tmp_path):
    config = parent.folder / "config.toml"
    stopped = train(tmp_path / "stopped", "--config", config, "--stop-after 5")
    assert sha(train(tmp_path / "last", "--config", config, "--skip-steps 6")) == sha(stopped) != sha(parent)
    still = [train(tmp_path / f"still{n}", "--config", config, f"--lr 0 --skip-steps {n}") for n in (1, 2)]
    assert [row["loss"] for row in still[0].rows[2:]] == [row["loss"] for row in still[1].rows[2:]]


def test_tokens_and_epochs_stand_for_steps(corpus, tmp_path):
    rows = (corpus.stat().st_size - 401) // 16
    for name, flags, steps in [("a", "--tokens 1.3e3", 11), ("b", "--epochs 0.05", math.ceil(rows / 20 / 8))]:
        run = train(tmp_path / name, corpus, NO_STEPS, flags, "--ranks 1 --stop-after 2")
        assert train(run.folder, corpus, flags, "--resume --ranks 1").summary["step"] == steps
    assert sha(run) == sha(train(tmp_path / "steps", corpus, TINY, f"--steps {steps} --ranks 1"))
    assert [parse_tokens(text) for text in ("2.5B", "1e9", 1e9, "1,500k")] == [
        25 * 10**8,
        10**9,
        10**9,
        1_500_000,
    ]
    for text in ("", "0", "-5", "1,5M", "2.5X", "nan", "1e999", "e9"):
        with pytest.raises(UsageError, match="--tokens must be"):
            parse_tokens(text)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--val-tokens -5", "--val-tokens must be at least 0"),
        ("--weights 1 2", "2 numbers for 1 corpus"),
        ("--weights nan", "must be finite"),
        ("--epochs 1", "--steps and --epochs"),
        ("--skip-steps 0", "--skip-steps"),
        ("--skip-steps 7", "--skip-steps"),
        ("--from nowhere", "not a checkpoint"),
    ],
)
def test_bad_flags(flags, message, corpus, tmp_path):
    assert message in refused(corpus, TINY, flags, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_unchanged_branch_ends_on_its_parents_bits(parent, tmp_path):
    assert sorted(path.name for path in at(parent, 2).parent.iterdir()) == [
        at(parent, n).name for n in (2, 4, 6)
    ]
    branch = train(tmp_path / "branch", "--from", at(parent, 2), "--ranks 2")
    assert branch.bits == parent.bits and branch.summary["recipe"] == parent.summary["recipe"]
    assert command("report", parent.folder, "branch", cwd=tmp_path).status == 0
    assert f"branch, from step 2 of {parent.folder}" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("change", ["cool-down", "data", "mixture"])
def test_a_changed_branch_has_one_hash_and_replays_without_its_parent(
    change, parent, corpus, digits, tmp_path
):
    flags = {
        "cool-down": ["--steps 8 --schedule wsd --decay-fraction 0.5 --min-lr 0 --skip-steps 3 8"],
        "data": [digits, "--encoding ascii --lr 1e-3"],
        "mixture": [corpus, digits, "--weights 1 1 --tokens 1k"],
    }[change]
    start = shutil.copytree(parent.folder, tmp_path / "parent") / "checkpoints" / at(parent, 2).name
    branch = train(tmp_path / "one", *flags, "--from", start, "--ranks 1")
    resumed = train(tmp_path / "many", *flags, "--from", start, "--ranks 2 --stop-after 4")
    shutil.rmtree(tmp_path / "parent")
    assert train(resumed.folder, *flags, "--from", start, "--resume --ranks 3").bits == branch.bits
    replay = train(tmp_path / "replay", "--config", branch.folder / "config.toml")
    assert sha(replay) == sha(branch) != sha(parent)
    assert replay.bits[2][:2] == parent.bits[2][:2] and replay.summary["recipe"] == branch.summary["recipe"]

    assert command("audit", branch.folder).status == 0
    assert sha(train(tmp_path / "early", "--from", at(replay, 2))) == sha(branch)
    twig = train(tmp_path / "twig", "--from", at(branch, 4), "--steps 5 --ranks 1")
    assert sha(train(tmp_path / "again", "--config", twig.folder / "config.toml")) == sha(twig)


def test_what_a_branch_cannot_replay_is_refused(parent, corpus, tmp_path):
    for flags, message in [
        ("--dim 64", "--dim was 32, now 64"),
        ("--optimizer sgd", "--optimizer was adamw, now sgd"),
        ("--no-tie", "--tie was True"),
        ("--tokenizer byte", "tokenizer has changed"),
        ("--steps 3", "give --steps above 4"),
        ("--steps 4 --lr 1e-3", "give --steps above 4"),
        ("--skip-steps 4", "has taken step 4 already"),
    ]:
        assert message in refused("--from", at(parent, 4), flags, "--out", tmp_path / "run")
    text = shutil.copy(corpus, tmp_path / "text.txt")
    run = train(tmp_path / "edited", text, TINY, "--ranks 1 --stop-after 2")
    text.write_text(corpus.read_text()[1:])
    assert "has changed since" in refused("--from", run.folder, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_inspect_finds_a_planted_row_and_changes_nothing(corpus, tmp_path):
    planted = tmp_path / "planted.txt"
    planted.write_text("\x1b[2J#@\n" * 20)
    run = train(tmp_path / "run", corpus, planted, TINY, "--weights 31 1 --steps 12 --keep-every 4 --ranks 1")
    before = {path: path.is_file() and path.read_bytes() for path in run.folder.rglob("*")}
    for step, ranks in [(2, 1), (10, 3)]:  # from the first weights, and from a checkpoint
        found = json.loads(command("inspect", run.folder, f"--step {step} --json --ranks {ranks}").out)
        logged, rows = run.rows[step - 1], found["rows"]
        assert (
            found["loss"] == logged["loss"] == pytest.approx(sum(row["loss"] for row in rows) / 8, rel=1e-3)
        )
        assert math.hypot(*(each["norm"] for each in found["gradients"])) == pytest.approx(
            logged["grad_norm"], rel=1e-4
        )
        assert all(row["text"] in (planted if "#" in row["text"] else corpus).read_text() for row in rows)
    assert max(rows, key=lambda row: row["loss"])["source"] == str(planted)
    for flags, step in [("", 2), ("--step 10", 10)]:  # it finds the planted row's first visit by itself
        shown = command("inspect", run.folder, flags, "--ranks 1").out
        assert shown.startswith(f"step {step} ") and f"of the batch, from {planted}" in shown
        assert "\\x1b[2J#@" in shown and "\x1b" not in shown
        *words, _, out = shlex.split(shown.splitlines()[-1])[2:]
        assert [row["step"] for row in train(out, words, "--ranks 1").rows if row.get("skipped")] == [step]
    assert command("inspect", run.folder, "--step 13").status == 2
    assert {path: path.is_file() and path.read_bytes() for path in run.folder.rglob("*")} == before
    planted.write_text("other text " * 20)
    assert "corpus has changed" in command("inspect", run.folder, "--step 10").err


def test_a_token_cache_overwritten_during_a_run_costs_no_bit(corpus, tmp_path):
    def spoil_after_step_3():
        step = Trainer.step

        def spoiling(self, flags):
            if self.steps_done == 3:
                with next(tmp_path.glob("cache/*/*.tokens")).open("r+b") as file:
                    file.write(bytes(20_000))
            return step(self, flags)

        Trainer.step = spoiling

    flags, env = (corpus, TINY, "--ranks 1 --save-every 2"), {"SAMESTEP_CACHE": str(tmp_path / "cache")}
    result = command("train", *flags, "--out", tmp_path / "run", env=env, patch=spoil_after_step_3)
    assert result.status == 1 and "changed while in use" in result.err
    assert train(tmp_path / "run", "--resume", env=env).bits == train(tmp_path / "straight", *flags).bits
