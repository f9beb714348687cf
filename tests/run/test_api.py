"""`samestep.train` and `samestep.load`."""

import pytest
import torch
from helpers import train
from models.support import EXAMPLES

import samestep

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
    assert summary["weights_sha256"] in capsys.readouterr().out


def test_bad_usage_raises(corpus, tmp_path):
    with pytest.raises(samestep.UsageError, match="--stpes"):
        samestep.train(corpus, stpes=3, out=tmp_path / "run")
    with pytest.raises(samestep.UsageError, match="writefile"):
        samestep.train(corpus, model=lambda vocab_size: None, out=tmp_path / "run")


def test_load_gives_the_trained_model(run, corpus):
    model, tokenizer = samestep.load(run.folder)
    assert samestep.weights_sha256(model) == run.summary["weights_sha256"] and not model.training
    ids = tokenizer.encode(text := corpus.read_text()[:20])
    assert tokenizer.decode(ids) == text and model(torch.tensor([ids])).shape == (1, len(ids), 300)
