import json
import math
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, command, train

from samestep.hf.locate import find_model
from samestep.run import score_text

TEXT = "Naïve 日本語 text, with a tail that fills no window 🙂.\n" * 3


def measure(*args):
    result = command("eval", *args, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


@pytest.mark.parametrize("flags", ["--no-bf16 --dropout 0.1", "--bf16 --slices 2 --tp 2 --ranks 2"])
def test_it_reproduces_the_summary_on_any_ranks(tmp_path, corpus, flags):
    run = train(tmp_path / "run", corpus, TINY, "--val-tokens 3000 --ranks 1", flags)
    for ranks in (1, 2):
        result = measure(run.folder, flags.split()[0], f"--ranks {ranks}")
        assert (result["loss"], result["step"]) == (run.summary["val_loss"], 6)


def test_the_equilibrium_model(equilibrium_run):
    assert measure(equilibrium_run.folder)["loss"] == equilibrium_run.summary["val_loss"]
    assert "positions" in command("eval", equilibrium_run.folder, "--seq 9").err


def test_checkpoints_and_the_best_model(run):
    result = command("eval", run.folder / "checkpoints/step-00000004")
    assert "loaded step 4" in result.err and f"{run.rows[3]['val_loss']:.4f}" in result.out
    assert measure(run.folder / "best")["loss"] == run.summary["best_val_loss"]


@pytest.mark.parametrize(("text", "seq"), [(TEXT, 16), (TEXT, 7), ("Qz", 16)])
def test_every_token_but_the_first_counts(run, tmp_path, text, seq):
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    saved = find_model(str(run.folder))
    ids, model = torch.tensor(saved.tokenizer.encode(text)), saved.build()
    with torch.no_grad():
        windows = zip(ids[:-1].split(seq), ids[1:].split(seq), strict=True)
        nats = sum(F.cross_entropy(model(x[None])[0], y, reduction="sum").item() for x, y in windows)
    size = len(text.encode()) - len(saved.tokenizer.decode(ids[:1]))
    result = measure(run.folder, tmp_path / "text.txt", f"--no-bf16 --seq {seq}")
    assert (result["tokens"], result["bytes"]) == (len(ids) - 1, size)
    assert result["loss"] == pytest.approx(nats / (len(ids) - 1), rel=1e-5)
    assert result["perplexity"] == math.exp(result["loss"])
    assert result["bits_per_byte"] == pytest.approx(nats / size / math.log(2), rel=1e-5)


def test_bytes_count_once_at_the_edges_of_blocks(run, monkeypatch):
    tokenizer = find_model(str(run.folder)).tokenizer
    ids = np.array([tokenizer.eos_id, *tokenizer.encode(TEXT)] * 2)
    monkeypatch.setattr(score_text, "DECODE_BLOCK", 5)
    assert score_text.target_bytes(ids, tokenizer) == 2 * len(TEXT.encode())


def test_the_data_flags(run, tmp_path):
    text = "Café au lait, déjà vu.\n" * 3
    (tmp_path / "plain.txt").write_text(text, encoding="utf-8")
    (tmp_path / "old.txt").write_text(text, encoding="cp1252")
    (tmp_path / "records.jsonl").write_text(json.dumps({"body": text}))
    expected = measure(run.folder, tmp_path / "plain.txt")
    assert measure(run.folder, tmp_path / "old.txt", "--encoding cp1252") == expected
    assert measure(run.folder, tmp_path / "records.jsonl", "--text-field body") == expected


def test_a_corpus_that_moved_or_changed(tmp_path, corpus):
    mine, ckpt = shutil.copy(corpus, tmp_path / "mine.txt"), tmp_path / "kept"
    run = train(tmp_path / "run", mine, TINY, "--ranks 1 --ckpt", ckpt)
    assert "trained on this corpus" in command("eval", ckpt, corpus, "--ranks 1").err
    for model, change, cause in [
        (ckpt, lambda: None, "does not say where"),
        (run.folder, lambda: mine.write_text(TEXT * 9), "not the text"),
        (run.folder, mine.unlink, "If it has moved"),
    ]:
        change()
        refused = command("eval", model)
        assert refused.status == 2 and cause in refused.err
        assert measure(model, corpus, "--held-out")["loss"] == run.summary["val_loss"]


def test_too_little_to_measure(run, tmp_path, corpus):
    (tmp_path / "one.txt").write_text("Q")
    assert "none to predict" in command("eval", run.folder, tmp_path / "one.txt").err
    unsplit = train(tmp_path / "run", corpus, TINY, "--val-tokens 0 --ranks 1")
    assert "no validation split" in command("eval", unsplit.folder).err
    assert "holds no model" in command("eval", tmp_path).err


def test_a_baseline_is_what_a_new_run_measures_at_step_0(run, corpus, tmp_path):
    (other := tmp_path / "other.txt").write_text(corpus.read_text()[::-1])
    tuned = train(tmp_path / "tuned", other, "--steps 1 --eval-batches 0 --ranks 1 --init", run.folder)
    first = tuned.rows[0]
    assert first["step"] == 0 and first["val_loss"] == tuned.summary["first_val_loss"]
    assert measure(run.folder, other, "--held-out")["loss"] == first["val_loss"]
    assert first["val_loss"] not in (run.summary["val_loss"], tuned.summary["val_loss"])
