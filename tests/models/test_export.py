import errno
import json
import os
import subprocess
import sys

import pytest
import tokenizers
import torch
from helpers import TINY, command, train
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer

from samestep.generate.batch import generate
from samestep.generate.config import SamplingConfig
from samestep.hf import export as hf_export
from samestep.hf.locate import find_model

ANY_TEXT = "  Héllo ,  wörld . 日本語 🙂\n\tit 's 12345 </s> <|endoftext|>x "


def foreign_tokenizer(kind, corpus, path):
    """As others publish them: with truncation, and a token added in front."""
    if kind == "unigram":
        made = tokenizers.Tokenizer(models.Unigram())
        made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.UnigramTrainer(vocab_size=60, special_tokens=["<unk>", "</s>"], unk_token="<unk>")
    else:
        made = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
        made.normalizer, made.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(vocab_size=80, special_tokens=["<unk>", "</s>"])
    made.train([str(corpus)], trainer)
    made.post_processor = processors.TemplateProcessing(single="</s> $A", special_tokens=[("</s>", 1)])
    made.enable_truncation(4)
    made.save(str(path))
    return path


@pytest.mark.parametrize(
    ("tokenizer", "flags", "architecture"),
    [
        ("byte", "", "Qwen3"),
        ("byte", "--no-qk-norm --no-tie --kv-heads 1 --rope-theta 500 --norm-eps 1e-3", "Llama"),
        ("char", "--no-qk-norm --kv-heads 2", "Llama"),
        ("bpe:301", "--no-tie --kv-heads 2 --slices 2 --tp 2 --ranks 2", "Qwen3"),
        ("unigram", "--vocab-size 128", "Qwen3"),
        ("wordpiece", "--no-qk-norm --slices 4", "Llama"),
    ],
)
def test_transformers_computes_what_we_do(tmp_path, corpus, tokenizer, flags, architecture):
    # For good: training a tokenizer starts a pool of threads, which any later fork would wait for in vain.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    text = corpus.read_text()[:200] if tokenizer == "char" else ANY_TEXT + corpus.read_text()[:200]
    if tokenizer in ("unigram", "wordpiece"):
        tokenizer = foreign_tokenizer(tokenizer, corpus, tmp_path / "tokenizer.json")
    run = train(tmp_path / "run", corpus, TINY, "--ranks 1 --lr 0.05 --tokenizer", tokenizer, flags)
    result = command("export", run.folder, tmp_path / "hf")
    assert result.status == 0 and "step 6" in result.err
    assert run.summary["weights_sha256"] in result.out

    saved = find_model(str(run.folder))
    theirs, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert type(theirs).__name__ == f"{architecture}ForCausalLM" and not any(loading.values())
    their_tokenizer, ids = AutoTokenizer.from_pretrained(tmp_path / "hf"), saved.tokenizer.encode(text)
    assert their_tokenizer(text)["input_ids"] == ids
    assert their_tokenizer.decode(ids) == saved.tokenizer.decode(ids)
    assert their_tokenizer.eos_token_id == saved.tokenizer.eos_id

    ours, rows = saved.build(), torch.tensor(ids[:32]).view(2, 16)
    with torch.no_grad():
        assert (theirs(rows).logits - ours(rows)).abs().max() < 1e-4
    prompt = their_tokenizer(corpus.read_text()[:4], return_tensors="pt")
    start = prompt["input_ids"][0].tolist()
    written = theirs.generate(**prompt, max_new_tokens=8, do_sample=False)[0].tolist()
    greedy = SamplingConfig(tokens=8, temperature=0)
    tokens = generate(saved.spec, ours, [start], greedy, saved.config.vocab_size)
    assert written == [*start, *(token.id for token in tokens)]

    back = find_model(str(tmp_path / "hf"))
    assert back.config == saved.config and back.tokenizer.fingerprint == saved.tokenizer.fingerprint


def test_nothing_is_overwritten(run, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    for target in (tmp_path, tmp_path / "config.json"):
        result = command("export", run.folder, target)
        assert result.status == 2 and "already exists" in result.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_empty_folder_is_filled(run, tmp_path):
    assert command("export", run.folder / "best", ".", cwd=tmp_path).status == 0
    assert json.loads((tmp_path / "config.json").read_text())["hidden_size"] == 32


def test_a_full_disk_leaves_nothing(run, tmp_path):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    result = command(
        "export", run.folder, tmp_path / "hf", patch=lambda: setattr(hf_export.files, "sync", full)
    )
    assert result.status == 1 and "No space" in result.err
    assert not list(tmp_path.iterdir())


def test_the_equilibrium_model_is_refused(equilibrium_run, tmp_path):
    result = command("export", equilibrium_run.folder, tmp_path / "hf")
    assert result.status == 2 and "no such architecture" in result.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["export", "sample", "eval", "report"])
def test_help_does_not_load_torch(name):

    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "samestep", name, "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "RUN" in done.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
