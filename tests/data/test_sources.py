"""Which files are read, and in what order."""

import gzip
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
from data.samples import TEXT, numbered_words, trained, write

from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError

NOISE = random.Random(0).randbytes(2000)


def test_order_does_not_depend_on_the_file_system(text_of, monkeypatch):
    # Sorted by code point, folder by folder, as composed characters, ignoring a .gz.
    names = ["B", "a/z", "a.txt.gz", "a.txt-2", "f", "e\u0301"]
    for index, name in enumerate(names):
        content = str(index).encode()
        write(f"texts/{name}", gzip.compress(content) if name.endswith(".gz") else content)
    listdir = os.listdir
    for reverse in (False, True):
        monkeypatch.setattr(os, "listdir", lambda path, r=reverse: sorted(listdir(path), reverse=r))
        assert text_of("texts") == text_of("texts/*") == text_of("texts/**") == "012345"


def test_arguments_keep_their_order_and_a_file_is_read_once(text_of, remarks):
    write("t/a.txt", "a"), write("t/sub/b.txt", "b"), write("t/c [1].md", "c")
    assert text_of("t/c [1].md", "t/**/*.txt") == "cab"
    assert text_of("t/sub", "t") == "bac"
    assert "left out, as given more than once and read already: t/sub/b.txt" in remarks
    assert "no end-of-text token" in remarks[-1]


def test_what_is_not_text_is_named_and_left_out(text_of, remarks):
    write("t/a.txt", TEXT)
    write("t/.git/config", "hidden")
    left_out = {
        "photo.jpg": b"\xff\xd8\xff\xe0" + NOISE,
        "paper.pdf": b"%PDF-1.7\n" + b"plain enough " * 100,
        "noise.dat": NOISE,
        "zeros": bytes(100),
        "ids.npy": np.arange(500, dtype="<u2").tobytes(),
        "weights.bin": NOISE,
        "tokenizer.json": trained("bert"),
    }
    for name, content in left_out.items():
        write(f"t/{name}", content)
    write("t/run/config.toml", "steps = 1"), write("t/run/metrics.jsonl", '{"step": 1}')
    os.mkfifo("t/pipe")
    os.symlink("gone", "t/link")
    os.symlink(".", "t/circle")
    assert text_of("t") == TEXT
    assert all(f"t/{name}" in " ".join(remarks) for name in [*left_out, "run", "pipe", "link"])


@pytest.mark.parametrize("corpus", [".", "*", "**", "**/*"])
def test_runs_and_the_cache_may_lie_inside_the_corpus(corpus, corpus_of, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", "cache")
    write("a.txt", TEXT * 100)
    first = corpus_of(corpus, tokenizer="char")
    write("runs/one/config.toml", "steps = 1"), write("runs/one/metrics.jsonl", '{"step": 1}')
    write("runs/one/best/notes.txt", "not part of the corpus")
    assert corpus_of(corpus, tokenizer="char").fingerprint == first.fingerprint


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ("gone.txt", "does not exist"),
        ("", "does not exist"),
        ("*.rst", "no file matches"),
        ("folder", "no text files in folder"),
        ("noise.txt", "noise.txt is not text in UTF-8"),
        ("empty.txt", "empty: no tokens in empty.txt"),
        ("mark.txt", "empty"),
        ("blank.jsonl", "empty"),
        ("pipe", "is a pipe"),
    ],
)
@pytest.mark.parametrize("tokenizer", ["byte", "char", "bpe:300"])
def test_a_corpus_with_no_text(corpus, message, tokenizer, corpus_of):
    Path("folder").mkdir()
    os.mkfifo("pipe")
    write("noise.txt", NOISE), write("empty.txt", ""), write("mark.txt", "\ufeff")
    write("blank.jsonl", '{"text": ""}\n\n')
    with pytest.raises(UsageError, match=message):
        corpus_of(corpus, tokenizer=tokenizer)


def test_no_corpus_means_the_builtin_text(text_of, remarks):
    from pydoc_data.topics import topics

    text = text_of()
    assert topics["assert"] in text and len(text) > 100_000
    assert "pydoc_data.topics" in remarks[0]


@pytest.fixture(scope="module")
def words():
    library = numbered_words(3000)
    library.add_special_tokens(["<|endoftext|>"])
    return Tokenizer.from_json(library.to_str())


def token_file(name, ids, dtype="<u2", magic=None):
    header = np.zeros(256 if magic else 0, "<i4")
    if magic:
        header[:3] = magic, 1, len(ids)
    return write(name, header.tobytes() + np.array(ids, dtype).tobytes())


@pytest.mark.parametrize(
    ("dtype", "magic"), [("<u2", None), ("<u4", None), ("<u2", 20240520), ("<u4", 20240801)]
)
def test_token_files_are_shards_of_one_stream(dtype, magic, corpus_of, words):
    ids = random.Random(0).choices(range(3000), k=2000)
    token_file("t/0.bin", ids[:1500], dtype, magic), token_file("t/1.bin", ids[1500:], dtype, magic)
    assert corpus_of("t", given=words).tokens.tolist() == ids


def test_token_files_are_kept_apart_from_text(corpus_of, words):
    corpus = corpus_of(write("a.txt", "w1"), token_file("b.bin", [2]), write("c.txt", "w3"), given=words)
    assert corpus.tokens.tolist() == [1, words.eos_id, 2, words.eos_id, 3]


def test_a_nanogpt_folder(corpus_of):
    token_file("t/train.bin", [2, 1, 0]), token_file("t/val.bin", [1, 1])
    write("t/input.txt", "ba\naa"), write("t/prepare.py", "import os")
    write("t/meta.pkl", pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("\nab"))}))
    corpus = corpus_of("t", tokenizer="char")
    assert corpus.tokenizer.decode(corpus.tokens[:]) == "ba\naa"
    assert corpus.tokens.tolist() == corpus_of("t/input.txt", tokenizer="char").tokens.tolist()


def test_meta_pkl_cannot_run_code(corpus_of):
    class Code:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    write("meta.pkl", pickle.dumps(Code()))
    with pytest.raises(UsageError, match=r"meta\.pkl is not"):
        corpus_of(token_file("train.bin", [0]), tokenizer="char")
    assert not Path("ran").exists()


def test_bad_token_files(corpus_of):
    with pytest.raises(UsageError, match=r"a\.bin: token 2 has id 50256, .* only 256 ids"):
        corpus_of(token_file("a.bin", [1, 2, 50256]))
    with pytest.raises(UsageError, match="holds ids, not text"):
        corpus_of("a.bin", tokenizer="bpe:300")
    with pytest.raises(UsageError, match="ends inside a 16-bit id"):
        corpus_of(write("a.bin", b"\x01\x00\x02"))
    with pytest.raises(UsageError, match="holds 2 tokens but its header says 3"):
        corpus_of(write("a.bin", token_file("a.bin", [1, 2, 3], magic=20240520).read_bytes()[:-2]))
