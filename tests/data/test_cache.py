import gzip
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from data.samples import TEXT, numbered_words, trained, write

from samestep.data import cache, decode, train_tokenizer
from samestep.data.tokenizer import ByteTokenizer, Tokenizer
from samestep.errors import RunError, UsageError
from samestep.files import cache_folder


def cache_files(pattern):
    return sorted(cache_folder().rglob(pattern))


@pytest.mark.parametrize(
    ("size", "ids", "dtype"),
    [(65_536, [0, 65_535], np.uint16), (119_547, [65_535, 65_536, 119_546], np.uint32)],
)
def test_ids_are_never_wrapped(size, ids, dtype, corpus_of):
    tokenizer = Tokenizer.from_json(numbered_words(size).to_str())
    corpus = corpus_of(write("a.txt", " ".join(f"w{i}" for i in ids)), given=tokenizer)
    assert (corpus.tokens.tolist(), corpus.tokens[:].dtype) == (ids, dtype)


@pytest.mark.parametrize("spec", ["byte", "char", "bpe:300"])
def test_a_second_run_and_a_resume_read_no_text(spec, corpus_of, monkeypatch):
    first = corpus_of(write("a.txt", TEXT), tokenizer=spec)
    monkeypatch.delattr(decode, "stream_text")
    monkeypatch.delattr(train_tokenizer, "bpe")
    Path("a.txt").rename("moved.txt")
    saved = Tokenizer.from_json(first.tokenizer.to_json())
    for again in (
        corpus_of("moved.txt", tokenizer=spec),
        corpus_of("moved.txt", tokenizer="gone", given=saved),
    ):
        assert again.fingerprint == first.fingerprint


def test_one_changed_byte_with_the_same_size_and_time(corpus_of):
    path = write("a.txt", "abcabc")
    before, status = corpus_of(path), path.stat()
    write(path, "abcabb")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = corpus_of(path)
    assert after.tokens.tolist() == list(b"abcabb")
    assert after.fingerprint != before.fingerprint


def test_a_changed_tokenizer_under_the_same_name(corpus_of):
    write("a.txt", "w1 w2")
    spec = numbered_words(3).to_str()
    before = corpus_of("a.txt", tokenizer=str(write("t.json", spec)))
    swapped = corpus_of(
        "a.txt", tokenizer=str(write("t.json", spec.replace('"w1":1,"w2":2', '"w1":2,"w2":1')))
    )
    larger = corpus_of("a.txt", tokenizer=str(write("t.json", numbered_words(4).to_str())))
    assert [c.tokens.tolist() for c in (before, swapped, larger)] == [[1, 2], [2, 1], [1, 2]]
    assert len({c.fingerprint for c in (before, swapped, larger)}) == 3


def test_the_same_bytes_read_another_way(text_of):
    write("a.txt", b"\xe0")
    assert (text_of("a.txt", encoding="cp1252"), text_of("a.txt", encoding="cp1251")) == ("à", "а")
    assert (text_of(write("b.txt", '"b"')), text_of(write("b.jsonl", '"b"'))) == ('"b"', "b")


def test_the_fingerprint_ignores_how_the_text_was_saved(corpus_of):
    tokenizer = Tokenizer.from_json(trained("metaspace"))
    other = write("elsewhere/b.txt.gz", gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-16")))
    first, second = (corpus_of(path, given=tokenizer) for path in (write("a.txt", TEXT), other))
    assert first.fingerprint == second.fingerprint


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-1],
    "start lost": lambda data: data[2:],
    "zeroed": lambda data: bytes(len(data)),
    "an id": lambda data: flipped(data, 10),
    "the trailer": lambda data: flipped(data, len(data) - 60),
    "its length": lambda data: flipped(data, len(data) - 34),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(damage, corpus_of, remarks):
    corpus_of(write("a.txt", TEXT), tokenizer="char")
    good = {path: path.read_bytes() for path in cache_files("*.tokens")}
    for path, data in good.items():
        path.write_bytes(DAMAGE[damage](data))
    corpus = corpus_of("a.txt", tokenizer="char")
    assert corpus.tokenizer.decode(corpus.tokens[:]) == TEXT
    assert {path: path.read_bytes() for path in cache_files("*.tokens")} == good
    assert sum("damaged" in remark for remark in remarks) == 2


def test_a_failed_build_leaves_nothing(corpus_of):
    with pytest.raises(UsageError, match="line 2"):
        corpus_of(write("a.jsonl", '"fine"\nbroken'))
    assert cache_files("*.tokens*") == []


def test_a_killed_builds_draft_is_cleared(corpus_of):
    corpus_of(write("a.txt", TEXT))
    (path,) = cache_files("*.tokens")
    path.rename(path.with_name(f".{path.name}.0000.partial"))
    corpus_of("a.txt")
    assert cache_files("*.tokens*") == [path]


def test_a_file_that_changes_while_it_is_read_is_not_cached(corpus_of):
    class Meddler(ByteTokenizer):
        def encode_array(self, text):
            write("a.txt", "new")
            return super().encode_array(text)

    with pytest.raises(UsageError, match="changed while"):
        corpus_of(write("a.txt", "old text"), given=Meddler())
    assert cache_files("*.tokens*") == []


def test_racing_processes_build_once():
    write("a.txt", TEXT * 2000)
    script = (
        "import sys\n"
        "from samestep.data.config import DataConfig\n"
        "from samestep.data.corpus import prepare\n"
        "print('ready', flush=True); sys.stdin.read()\n"
        "corpus = prepare(DataConfig(('a.txt',), 'bpe:300'), print)\n"
        "from samestep.data.cache import entries\n"
        "print(corpus.fingerprint, sorted(path.stat().st_ino for path in entries().glob('*.tokens')))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(3)]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 3
    for racer in racers:
        racer.stdin.close()
    outputs = []
    for racer in racers:
        with racer:
            outputs.append(racer.stdout.read())
    assert [racer.returncode for racer in racers] == [0, 0, 0]
    assert len({output.splitlines()[-1] for output in outputs}) == 1
    assert "".join(outputs).count("training a BPE") == 1


def test_a_corpus_pickles_by_path(corpus_of):
    corpus = corpus_of(write("a.txt", TEXT * 100), tokenizer="char")
    pickled = pickle.dumps(corpus)
    copy = pickle.loads(pickled)
    assert len(pickled) < 4000
    assert (copy.fingerprint, copy.tokenizer.decode(copy.tokens[:])) == (corpus.fingerprint, TEXT * 100)


@pytest.mark.parametrize("name", ["a.txt", "a.bin"])
@pytest.mark.parametrize("change", ["overwritten", "cut short"])
def test_ids_that_change_while_in_use_are_never_given_out(name, change, corpus_of):
    tokens = corpus_of(write(name, TEXT if name == "a.txt" else b"\x01\x00" * 300)).tokens
    before, (path,) = tokens.tolist(), cache_files("*.tokens") or [Path(name)]
    time.sleep(0.02)  # past a tick of the file system's clock
    path.touch()
    assert tokens.tolist() == before
    time.sleep(0.02)
    status = path.stat()
    with path.open("r+b") as file:
        file.write(b"\x02") if change == "overwritten" else file.truncate(100)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(RunError, match="changed while in use"):
        tokens[200:210]


def test_a_token_file_is_read_once_and_never_copied(corpus_of, monkeypatch):
    read, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: read.append(args[1]) or pread(*args))
    write("t/0.bin", b"\x01\x00" * 3000), write("t/1.bin", b"\x02\x00" * 2000)
    assert len(corpus_of("t").tokens) == 5000
    assert sum(read) == 10_000 and not cache_folder().exists()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_corpus_works_quietly_after_a_fork(corpus_of, capfd):
    corpus = corpus_of(write("a.txt", TEXT), tokenizer="bpe:300")
    if (child := os.fork()) == 0:
        status = 1
        try:
            again = corpus_of(write("b.txt", "\ufeff" + TEXT), given=corpus.tokenizer)
            status = int(not corpus.tokens.tolist() == corpus.tokenizer.encode(TEXT) == again.tokens.tolist())
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert capfd.readouterr() == ("", "")


def test_the_cache_folder(corpus_of, monkeypatch, tmp_path):
    write("a.txt", TEXT)
    monkeypatch.setenv("SAMESTEP_CACHE", "a.txt/cache")
    with pytest.raises(UsageError, match="Set SAMESTEP_CACHE"):
        corpus_of("a.txt")
    monkeypatch.delenv("SAMESTEP_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    corpus_of("a.txt")
    assert len(list(tmp_path.glob(f"samestep/tokens-v{cache.FORMAT}/*.tokens"))) == 1
