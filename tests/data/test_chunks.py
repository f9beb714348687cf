"""Ids made in pieces are those of the whole document, whatever the tokenizer."""

import functools
import random

import pytest
from data.samples import FAMILIES, TEXT, awkward_text, numbered_words, trained, whole, write

from samestep.data import boundaries, chunks
from samestep.data.tokenizer import Tokenizer, load
from samestep.errors import UsageError

HUB_NAMES = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(boundaries, "PIECE_CHARS", 400)
    monkeypatch.setattr(chunks, "BATCH_BYTES", 3000)


def in_pieces(tokenizer, texts, block=1000):
    documents = [[text[i : i + block] for i in range(0, len(text), block)] for text in texts]
    result, current = [], []
    for ids, last in chunks.encode(tokenizer, documents):
        current += ids.tolist()
        if last:
            result.append(current)
            current = []
    return result


@pytest.mark.parametrize("family", FAMILIES)
def test_awkward_documents(family):
    texts = [awkward_text(seed) for seed in range(4)] + ["x", " ", TEXT]
    tokenizer = Tokenizer.from_json(trained(family))
    assert in_pieces(tokenizer, texts) == [whole(trained(family), text) for text in texts]


@pytest.mark.parametrize("family", FAMILIES)
def test_documents_with_no_good_place_to_cut(family):
    digits = "".join(random.Random(0).choices("0123456789", k=5000))
    texts = ["a" * 5001, digits, "7" * 5000, "b" + " " * 5000 + "\nc", "雨が降って" * 1000, "ab" * 2500 + "a"]
    tokenizer = Tokenizer.from_json(trained(family))
    assert in_pieces(tokenizer, texts) == [whole(trained(family), text) for text in texts]


@pytest.mark.parametrize("family", ["byte-level", "digit-triples", "metaspace", "prepend", "unigram", "bert"])
def test_one_long_line_is_never_held_whole(family):
    line = TEXT.replace("\n", " ") * 200
    runs = [ids for ids, _ in chunks.encode(Tokenizer.from_json(trained(family)), [[line]])]
    assert [i for ids in runs for i in ids.tolist()] == whole(trained(family), line)
    assert max(map(len, runs)) < sum(map(len, runs)) / 20


def test_the_seam_checks_repair_bad_cuts(monkeypatch):
    spec, text = trained("byte-level"), awkward_text(0, 4000)
    tokenizer = Tokenizer.from_json(spec)
    monkeypatch.setattr(boundaries._Cutter, "find", lambda self, window: len(window) // 2)
    assert in_pieces(tokenizer, [text]) == [whole(spec, text)]
    monkeypatch.setattr(chunks, "_seam_holds", lambda *_: True)
    assert in_pieces(tokenizer, [text]) != [whole(spec, text)]


def test_a_tokenizer_with_no_unknown_token_never_sees_half_a_word():
    ids = random.Random(0).choices(range(1000), k=3000)
    tokenizer = Tokenizer.from_json(numbered_words(1000).to_str())
    assert in_pieces(tokenizer, [" ".join(f"w{i}" for i in ids)]) == [ids]
    with pytest.raises(UsageError, match="cannot encode"):
        in_pieces(tokenizer, ["w1 stranger"])


def test_a_stretch_that_cannot_be_cut_has_a_limit(monkeypatch):
    monkeypatch.setattr(boundaries, "MAX_UNCUT_CHARS", 2000)
    with pytest.raises(UsageError, match="no place to cut over 2,000"):
        in_pieces(Tokenizer.from_json(trained("unigram")), ["a" * 5000])


@functools.cache
def hub_file(name):
    """None if the hub cannot be reached."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(name, "tokenizer.json")
    except Exception:
        return None


@pytest.mark.parametrize(("name", "eos_id"), list(zip(HUB_NAMES, [50256, 0, 1, 102], strict=True)))
def test_published_tokenizers(name, eos_id, corpus_of):
    import tokenizers

    if hub_file(HUB_NAMES[0]) is None or hub_file(name) is None:
        pytest.skip(f"cannot fetch {name} from the Hugging Face hub")
    reference = tokenizers.Tokenizer.from_file(hub_file(name))
    texts = [awkward_text(1, 4000), TEXT.replace("\n", " ") * 100]
    first, second = (reference.encode(text, add_special_tokens=False).ids for text in texts)
    corpus = corpus_of(write("a.txt", texts[0]), write("b.txt", texts[1]), tokenizer=name)
    assert corpus.tokens.tolist() == [*first, eos_id, *second]
    assert corpus.tokenizer.vocab_size == reference.get_vocab_size()
    assert load(hub_file(name)).fingerprint == corpus.tokenizer.fingerprint
