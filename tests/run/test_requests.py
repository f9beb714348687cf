"""What is asked for is done or refused, and what is private or held out stays so."""

import gzip
import json
import math
import random
import resource
import shutil
import sys

import pytest
from helpers import TINY, command, train

import samestep
from samestep.cli.flags import Sources, parse_training
from samestep.config.request import Request
from samestep.errors import UsageError
from samestep.models.user_code import parse_arguments
from samestep.run.api import _words
from samestep.run.plan import resolve_run

SPLIT_BY_DEFAULT = TINY.replace(" --val-tokens 400", "")


@pytest.fixture
def texts(tmp_path, corpus, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate("abv"):
        (tmp_path / f"{name}.txt").write_text(corpus.read_text()[number * 3000 :][:3000])
    return tmp_path


def plan(**flags):
    return resolve_run(Request({"seq": 16, "dim": 16, "layers": 1, **flags}))


@pytest.mark.parametrize("form", ["copy", "saved otherwise", "its end", "joined to another"])
def test_validation_on_training_text_is_refused(texts, form):
    text = (texts / "a.txt").read_bytes()
    forms = {
        "copy": text,
        "saved otherwise": gzip.compress(text.replace(b"\n", b"\r\n")),
        "its end": text[-500:],
        "joined to another": (texts / "v.txt").read_bytes() + text,
    }
    (texts / "leak.txt").write_bytes(forms[form])
    with pytest.raises(UsageError, match=r"validation data .*leak\.txt.* is in the training data"):
        plan(corpus=("b.txt", "a.txt"), val=("v.txt", "leak.txt"))
    assert len(plan(corpus=("b.txt",), val=("v.txt", "leak.txt")).data.validation) == 2


def test_validation_on_trained_conversations_is_refused_and_a_shared_system_prompt_is_not(texts):
    def write(name, numbers):
        records = ({"system": "Be brief. " * 30, "prompt": f"Say {n}", "completion": str(n)} for n in numbers)
        (texts / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return (name,)

    flags = {"corpus": write("a.jsonl", range(40)), "chat_template": "plain", "seq": 512}
    assert plan(val=write("v.jsonl", range(40, 50)), **flags).data.validation
    with pytest.raises(UsageError, match="is in the training data"):
        plan(val=write("v.jsonl", random.Random(0).sample(range(40), 10)), **flags)


def test_a_branch_does_not_validate_on_what_its_parent_trained_on(texts):
    train("run", "a.txt b.txt", SPLIT_BY_DEFAULT, "--stop-after 1 --ranks 1")
    for flags in ("a.txt b.txt --weights 1 3", "a.txt", "--val-tokens 700", "v.txt --val a.txt"):
        refused = command("train", flags, "--from run --dry-run")
        assert refused.status == 2 and "is in the training data" in refused.err, flags
    for flags in ("a.txt b.txt --weights 1 3 --val v.txt", "a.txt --val-tokens 0", "--val-tokens 100"):
        assert command("train", flags, "--from run --dry-run").status == 0


def test_the_cache_is_private(texts, monkeypatch):
    (folder := texts / "cache" / "tokens-v1").mkdir(parents=True)  # as an earlier release left it
    monkeypatch.setenv("SAMESTEP_CACHE", str(folder.parent))
    plan(corpus=("a.txt",), tokenizer="char")
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.glob("*.tokens"))} == {0}


@pytest.mark.parametrize(
    "pair",
    [
        "hf_token=abc",
        "API_KEY='abc'",
        "hub={'token': 'abc'}",
        "url=https://me:abc@host/x",
        "x=hf_" + "abc" * 11,
    ],
)
def test_a_secret_is_refused_without_being_shown(pair):
    with pytest.raises(UsageError, match="environment") as refused:
        Request({"model_args": (pair,)})
    assert "abc" not in str(refused.value)
    Request({"model_args": ("pad_token='<pad>'", "token_dim=4", "use_auth_token=True", "token=3")})


def test_a_repeated_list_counts_whole():
    argv = [
        "--val",
        "a",
        "--skip-steps",
        "2",
        "--steps",
        "3",
        "--val=b",
        "--skip_steps",
        "3",
        "4",
        "--steps",
        "5",
    ]
    _, flags, _ = parse_training(Sources, ["c", *argv], "train")
    assert flags == {"corpus": ("c",), "val": ("a", "b"), "skip_steps": (2, 3, 4), "steps": 5}


def test_a_corpus_after_val_is_not_lost(texts):
    refused = command("train --val v.txt a.txt --dry-run")
    assert refused.status == 2 and "name the corpus first" in refused.err


def test_values_from_python_arrive_as_they_are_or_are_refused():
    values = {"a": math.inf, "b": [-math.inf, None], "c": "inf", "d": {"e": True}}
    assert parse_arguments(_words("model_args", values)[1:]) == values
    assert _words("fields", {"prompt": "question"}) == ["--fields", "prompt=question"]
    with pytest.raises(UsageError, match="cannot hold a range"):
        samestep.train(model_args={"v": range(3)})


def test_home_and_globs_are_expanded_for_training_and_audit(texts):
    (texts / "c.toml").write_text('val = ["~/v.txt"]\nckpt = "~/kept"\n')
    home = {"env": {"HOME": str(texts)}, "cwd": "/"}
    done = command(
        "train ~/[ab].txt", SPLIT_BY_DEFAULT, "--config=~/c.toml --out=~/run --steps 1 --ranks 1", **home
    )
    assert done.status == 0 and (texts / "kept" / "model.safetensors").is_file()
    assert command("audit run --ranks 1").status == 0
    assert command("audit ~/run --ranks 1 --corpus ~/[ab].txt", **home).status == 0


def test_diff_compares_validation_only_where_it_was_alike(texts):
    flags = "a.txt", SPLIT_BY_DEFAULT, "--val b.txt v.txt --eval-every 1 --steps 2 --ranks 1"
    one, every = train("one", *flags, "--eval-batches 1"), train("all", *flags, "--eval-batches 0")
    assert one.rows[0]["val_loss/b.txt"] != every.rows[0]["val_loss/b.txt"]
    assert command("diff one all").status == 0
    shutil.copytree("one", "edited")
    shutil.copy("all/metrics.jsonl", "edited")
    assert command("diff one edited").status == 1


def test_eval_computes_as_the_run_did(texts):
    run = train("bf16", "a.txt", TINY, "--bf16 --steps 1 --ranks 1")
    assert json.loads(command("eval bf16 --json --ranks 1").out)["loss"] == run.summary["val_loss"]
    train("portable", "a.txt", TINY, "--ops portable --steps 1 --ranks 1")
    refused = command("eval portable --bf16")
    assert refused.status == 2 and "leave --bf16 out" in refused.err


def test_bytes_that_are_not_text_get_a_message(run, tmp_path):
    (tmp_path / "input").write_bytes(b"caf\xe9\n")

    def pipe():
        sys.stdin = (tmp_path / "input").open(encoding="utf-8")

    refused = command("chat", run.folder, "--chat-template plain --tokens 2", patch=pipe)
    assert refused.status == 2 and "not valid UTF-8" in refused.err
    refused = command("train", ["--x\x1b[2J"])
    assert refused.status == 2 and "\x1b" not in refused.out + refused.err and "--x\\x1b[2J" in refused.err


def test_a_config_json_whose_architectures_are_no_list_is_refused(run, tmp_path):
    command("export", run.folder, tmp_path / "hf")
    config = tmp_path / "hf" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": 5}))
    refused = command("sample", tmp_path / "hf")
    assert refused.status == 2 and "architectures" in refused.err


def test_a_corpus_too_large_for_the_disk_is_named(texts):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    refused = command("train a.txt --dry-run", patch=limit, env={"SAMESTEP_CACHE": "cache"})
    assert refused.status == 2 and "a.txt" in refused.err and "SAMESTEP_CACHE" in refused.err


def test_a_line_past_its_limit_is_refused_in_every_reader(run, texts, monkeypatch):
    monkeypatch.setattr("samestep.data.records.MAX_LINE_CHARS", 100)
    (texts / "a.csv").write_text("text,other\n" + "a," * 100)
    with pytest.raises(UsageError, match="line 2: the record has over 100"):
        plan(corpus=("a.csv",))
    monkeypatch.undo()
    (texts / "long.jsonl").write_text(json.dumps({"prompt": "a" * 5_000_000}))

    def pipe():
        sys.stdin = (texts / "long.jsonl").open()

    for words in (["chat", "--chat-template", "plain"], ["sample", "--prompts", texts / "long.jsonl"]):
        refused = command(words, run.folder, patch=pipe)
        assert refused.status == 2 and "over 4,194,304 characters" in refused.err
