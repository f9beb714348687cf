"""`samestep.train` and `samestep.load`."""

import inspect
import json
import os

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import command, train
from models.support import EXAMPLES

import samestep
from samestep.run.in_memory import SavedData

NET = f"{EXAMPLES}/sliding_attention.py:Net"


def test_train_gives_the_commands_bits_on_several_ranks(corpus, tmp_path, capsys):
    flags = "--seq 16 --batch 4 --steps 2 --lr 0.01 --betas 0.8 0.9 --no-bf16 --ranks 1 --model-args dim=16 layers=1"
    run = train(tmp_path / "command", corpus, flags, "--model", NET)
    torch.ones(8, requires_grad=True).sum().backward()  # as a notebook's earlier cells may have
    summary = samestep.train(
        corpus,
        **{"seq": 16, "batch": 4, "steps": 2, "lr": 0.01, "betas": (0.8, 0.9), "bf16": False, "ranks": 2},
        **{"model": NET, "model_args": {"layers": 1, "dim": 16}, "out": tmp_path / "python"},
    )
    assert summary["ranks"] == 2 and summary["recipe"] == run.summary["recipe"]
    assert summary["weights_sha256"] == run.summary["weights_sha256"]
    assert (
        summary.folder == tmp_path / "python"
        and {"max_lr", "from_"} < inspect.signature(samestep.train).parameters.keys()
    )
    assert summary["weights_sha256"] in capsys.readouterr().out


def test_bad_usage_raises(corpus, tmp_path):
    with pytest.raises(samestep.UsageError) as refusal:
        samestep.train(
            ["a text"], stpes=3, learning_rate=0.1, gradient_checkpointing=False, out=tmp_path / "a/run"
        )
    assert str(refusal.value).isascii() and not list(tmp_path.iterdir())
    assert "with steps=3, max_lr=0.1, recompute=False and without stpes, " in str(refusal.value)
    with pytest.raises(samestep.UsageError, match="did you mean tokens"):
        samestep.sample("run", max_new_tokens=3)
    with pytest.raises(samestep.UsageError, match="writefile"):
        samestep.train(corpus, model=lambda vocab_size: None, out=tmp_path / "run")


def test_load_gives_the_trained_model(run, corpus):
    model, tokenizer = samestep.load(run.folder)
    assert samestep.weights_sha256(model) == run.summary["weights_sha256"] and not model.training
    ids = tokenizer.encode(text := corpus.read_text()[:20])
    assert tokenizer.decode(ids) == text and model(torch.tensor([ids])).shape == (1, len(ids), 300)


def test_texts_in_memory_train_as_their_file_does_and_the_run_resumes_and_audits(corpus, tmp_path):
    texts = corpus.read_text().splitlines()
    for name, part in (("train", texts[:100]), ("val", texts[100:120])):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
    flags = {"dim": 16, "layers": 1, "seq": 16, "batch": 2, "steps": 4, "ranks": 1}
    words = [f"--{name}={value}" for name, value in flags.items()]
    whole = train(tmp_path / "whole", tmp_path / "train.jsonl", words, "--val", tmp_path / "val.jsonl")

    run = samestep.train(iter(texts[:100]), val=texts[100:120], stop_after=2, out=tmp_path / "run", **flags)
    assert run["step"] == 2 and os.fspath(run) == str(tmp_path / "run")
    moved = run.folder.rename(tmp_path / "moved")  # the data goes with it
    assert command("audit", moved, "--ranks 1").status == 0
    assert train(moved, "--resume --ranks 1").bits == whole.bits
    moved.rename(run.folder)
    assert command("audit", run.folder, "--ranks 1").status == 0
    assert samestep.weights_sha256(samestep.load(run)[0]) == whole.summary["weights_sha256"]


TURNS = [{"role": "user", "content": "Hé"}, {"role": "assistant", "content": "Ahoy"}]


@pytest.mark.parametrize(
    ("data", "records"),
    [
        ([TURNS], [{"messages": TURNS}]),
        (datasets.Dataset.from_list([{"messages": TURNS}]), [{"messages": TURNS}]),
        (
            pd.DataFrame({"body": ["a", "b"], "n": [1, None]}),
            [{"body": "a", "n": 1}, {"body": "b", "n": None}],
        ),
        (np.array(["a", "."]), [{"body": "a"}, {"body": "."}]),
    ],
)
def test_each_form_of_data_becomes_its_records(data, records, tmp_path):
    with open(SavedData(tmp_path, "body").path_of(data, "corpus")) as file:
        assert list(map(json.loads, file)) == records


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"train": ["a"], "test": ["b"]}, "Give one split"),
        ([__file__], "list of files' names"),
        (iter([]), "is empty"),
        (["a", None], "item 2 of corpus is of type NoneType"),
        ([{"text": "a", "image": object()}], "item 1 of corpus cannot be saved"),
        (3, "of type int"),
    ],
)
def test_what_is_not_data_is_refused_and_leaves_nothing(data, cause, tmp_path):
    with pytest.raises(samestep.UsageError, match=cause):
        samestep.train(data, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())
