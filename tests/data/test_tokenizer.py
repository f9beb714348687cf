import json
import pickle
from pathlib import Path

import pytest
import tokenizers
from data.samples import (
    EOS,
    FAMILIES,
    TEXT,
    awkward_text,
    decorated_bert,
    numbered_words,
    trained,
    whole,
    write,
)
from hypothesis import given
from hypothesis import strategies as st

from samestep.data import train_tokenizer
from samestep.data.tokenizer import ByteTokenizer, CharTokenizer, Tokenizer, load, looks_like_tokenizer
from samestep.errors import UsageError


@given(st.text())
def test_byte_is_utf8_here_and_in_the_library(text):
    tokenizer = load("byte")
    library = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    ids = tokenizer.encode(text)
    assert ids == list(text.encode()) == library.encode(text).ids
    assert tokenizer.decode(ids) == library.decode(ids) == text
    assert tokenizer.vocab_size == library.get_vocab_size() == 256


def test_byte_spells_every_byte_as_the_library_does():
    vocab = json.loads(load("byte").to_json())["model"]["vocab"]
    assert set(vocab) == set(tokenizers.pre_tokenizers.ByteLevel.alphabet())


@given(st.text(min_size=1))
def test_char_is_the_sorted_alphabet_here_and_in_the_library(text):
    tokenizer = train_tokenizer.characters([[text]])
    library = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    alphabet, ids = sorted(set(text)), tokenizer.encode(text)
    assert ids == [alphabet.index(c) for c in text] == library.encode(text).ids
    assert tokenizer.decode(ids) == library.decode(ids) == text
    assert tokenizer.vocab_size == len(alphabet)


@pytest.mark.parametrize("missing", ["b", "\x00", "é", "🙂"])
def test_char_names_a_character_that_it_lacks(missing):
    with pytest.raises(UsageError, match=f"U\\+{ord(missing):04X}"):
        CharTokenizer("ac").encode(f"a{missing}c")


def test_char_names_the_file_with_a_character_that_it_lacks(corpus_of):
    with pytest.raises(UsageError, match=r"b\.txt: .* no 'z'"):
        corpus_of(write("a.txt", "aa"), write("b.txt", "az"), given=CharTokenizer("a"))


@pytest.mark.parametrize("kind", ["byte", "char", *FAMILIES])
def test_json_round_trip(kind):
    made = {"byte": ByteTokenizer(), "char": train_tokenizer.characters([[TEXT]])}
    tokenizer = made.get(kind) or Tokenizer.from_json(trained(kind))
    respaced = json.dumps(json.loads(tokenizer.to_json()), indent=2, ensure_ascii=False)
    for copy in (Tokenizer.from_json(respaced), pickle.loads(pickle.dumps(tokenizer))):
        assert type(copy) is type(tokenizer)
        assert (copy.fingerprint, copy.eos_id) == (tokenizer.fingerprint, tokenizer.eos_id)
        assert copy.encode(TEXT) == tokenizer.encode(TEXT)
    assert tokenizers.Tokenizer.from_str(tokenizer.to_json()).encode(TEXT).ids == tokenizer.encode(TEXT)


def test_char_is_still_char_after_another_tool_has_decorated_it():
    library = tokenizers.Tokenizer.from_str(CharTokenizer("ab").to_json())
    library.post_processor = tokenizers.processors.TemplateProcessing(single="$A")
    with pytest.raises(UsageError, match="no 'c'"):
        Tokenizer.from_json(library.to_str()).encode("abc")


def test_text_that_is_not_unicode_is_refused():
    for tokenizer in (ByteTokenizer(), CharTokenizer("ab"), Tokenizer.from_json(trained("byte-level"))):
        with pytest.raises(UsageError, match="character 2"):
            tokenizer.encode("a\udce9")


def test_settings_never_cut_pad_or_decorate(corpus_of):
    path = write("bert.json", decorated_bert())
    assert len(tokenizers.Tokenizer.from_file(str(path)).encode(TEXT * 5).ids) == 64
    corpus = corpus_of(write("a.txt", TEXT * 5), write("b.txt", "the"), tokenizer=str(path))
    long, short = whole(trained("bert"), TEXT * 5), whole(trained("bert"), "the")
    assert corpus.tokens.tolist() == [*long, 3, *short]
    assert corpus.tokenizer.encode("the") == short
    assert tokenizers.Tokenizer.from_str(corpus.tokenizer.to_json()).encode(TEXT * 5).ids == long


def test_merge_dropout_is_off():
    spec = json.loads(trained("byte-level"))
    spec["model"]["dropout"] = 0.5
    assert Tokenizer.from_json(json.dumps(spec)).encode(TEXT) == whole(trained("byte-level"), TEXT)


def test_vocab_size_covers_added_tokens_and_gaps():
    library = numbered_words(10)
    library.add_tokens(["<extra>"])
    tokenizer = Tokenizer.from_json(library.to_str())
    assert (tokenizer.encode("<extra>"), tokenizer.vocab_size) == ([10], 11)
    spec = json.loads(numbered_words(10).to_str())
    spec["model"]["vocab"]["far"] = 500
    assert Tokenizer.from_json(json.dumps(spec)).vocab_size == 501


@pytest.mark.parametrize("entry", ["<fin>", {"content": "<fin>"}])
def test_a_configured_end_token_survives_the_round_trip(entry):
    library = numbered_words(10)
    library.add_special_tokens(["<fin>"])
    write("model/tokenizer.json", library.to_str())
    assert load("model").eos_id is None
    write("model/tokenizer_config.json", json.dumps({"eos_token": entry}))
    tokenizer = load("model")
    copy = Tokenizer.from_json(tokenizer.to_json())
    assert (tokenizer.eos_id, copy.eos_id, copy.fingerprint) == (10, 10, tokenizer.fingerprint)
    assert tokenizers.Tokenizer.from_str(copy.to_json()).encode("w1 w2").ids == [1, 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_tokenizer_file_is_known_however_it_was_saved(encoding):
    pretty = tokenizers.Tokenizer.from_str(trained("bert")).to_str(pretty=True)
    write("mine.json", pretty.replace("\n", "\r\n").encode(encoding))
    assert looks_like_tokenizer("mine.json")
    assert load("mine.json").fingerprint == Tokenizer.from_json(trained("bert")).fingerprint


def test_looks_like_tokenizer():
    assert looks_like_tokenizer(str(write("saved.json", load("byte").to_json())))
    assert looks_like_tokenizer("missing/tokenizer.json")
    write("a.txt", TEXT)
    write("a.json", '{"model": "x", "text": "hello"}\n')
    write("b.json", json.dumps({"version": 1, "text": trained("bert")}))
    assert not any(map(looks_like_tokenizer, ["a.txt", "a.json", "b.json", "missing.txt", ".", "*.txt"]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"a": 1}', 'no "model"'),
        ('{"model": {"type": "Other"}}', "not a usable"),
        (tokenizers.Tokenizer(tokenizers.models.BPE()).to_str(), "no vocabulary"),
        (bytes(range(256)), "not valid UTF-8"),
    ],
    ids=["empty", "deep", "other JSON", "unknown model", "untrained", "binary"],
)
def test_bad_tokenizer_files(content, message):
    with pytest.raises(UsageError, match=rf"t\.json .*{message}"):
        load(str(write("t.json", content)))


@pytest.mark.parametrize(
    ("spec", "message"),
    [("gone.json", "does not exist"), ("./gone", "does not exist"), ("", "does not exist"), (".", "has no")],
)
def test_missing_tokenizers(spec, message):
    with pytest.raises(UsageError, match=message):
        load(spec)


def test_a_hub_that_cannot_be_reached(monkeypatch):
    import huggingface_hub

    def offline(*args, **kwargs):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    with pytest.raises(UsageError, match=r"'owner/model' .* failed: offline"):
        load("owner/model")


@pytest.mark.parametrize("spec", ["bpe", "bpe:", "bpe:4k", "bpe:256", "bpe:-5", "bpe:99999999"])
def test_bad_bpe_sizes(spec, corpus_of):
    with pytest.raises(UsageError, match="bpe:4096"):
        corpus_of(write("a.txt", TEXT), tokenizer=spec)


@pytest.mark.parametrize("sample_bytes", [1 << 26, 20_000], ids=["all", "sampled"])
def test_bpe_is_reproducible(sample_bytes, corpus_of, monkeypatch):
    monkeypatch.setattr(train_tokenizer, "BPE_SAMPLE_BYTES", sample_bytes)
    text = awkward_text(0, 8000)
    first = corpus_of(write("a.txt", text), tokenizer="bpe:400")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setattr("samestep.data.decode.BLOCK", 1001)
    second = corpus_of(write("b.txt", text.replace("\n", "\r\n").encode("utf-16")), tokenizer="bpe:400")
    assert first.fingerprint == second.fingerprint
    assert first.tokenizer.vocab_size == 400
    assert first.tokenizer.decode([first.tokenizer.eos_id]) == EOS
    assert first.tokenizer.decode(first.tokens[:]) == Path("a.txt").read_text("utf-8")


def test_bpe_says_when_the_corpus_is_too_small_for_it(corpus_of, remarks):
    tokenizer = corpus_of(write("a.txt", "aaaa"), tokenizer="bpe:1000").tokenizer
    assert tokenizer.vocab_size == 259
    assert "only 259" in remarks[-1]


def test_bpe_samples_the_whole_corpus_not_its_start(corpus_of, monkeypatch):
    monkeypatch.setattr(train_tokenizer, "BPE_SAMPLE_BYTES", 20_000)
    tokenizer = corpus_of(write("a.txt", " early" * 20_000 + " late" * 20_000), tokenizer="bpe:266").tokenizer
    assert len(tokenizer.encode(" early late")) == 2
