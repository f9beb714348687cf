"""Folders as they come from the Hugging Face hub, nanoGPT or a spreadsheet: read right, or refused by name."""

import csv
import gzip
import io
import json
import pickle

import numpy as np
import pyarrow
import pyarrow.feather
import pytest
import zstandard
from data.samples import EOS, trained, whole, write

from samestep.data.tokenizer import Tokenizer, load
from samestep.errors import UsageError

NOTES = [
    "It opens at 1, and shuts.",
    " Rain fell; it stopped.",
    'A sign says "back at 3".',
    "Quiet.\nIt wakes.",
]
CARD = "---\npretty_name: Notes\n---\nThis describes the data.\n"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 461\n"


def lines(texts=NOTES, field="text"):
    return "".join(json.dumps({"id": index, field: text}) + "\n" for index, text in enumerate(texts))


def table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def sheet(field="text", **dialect):
    return table(
        [("id", field, "place"), *((index, note, "mill") for index, note in enumerate(NOTES))], **dialect
    )


def arrow(field="text", texts=NOTES):
    rows, file = pyarrow.table({"id": range(len(texts)), field: texts}), io.BytesIO()
    with pyarrow.ipc.new_stream(file, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=3)
    return file.getvalue()


def feather():
    pyarrow.feather.write_feather(pyarrow.table({"text": NOTES}), file := io.BytesIO())
    return file.getvalue()


def zstd(*texts):
    return b"".join(zstandard.compress(text.encode()) for text in texts)


def folder(files):
    for name, content in files.items():
        write(f"t/{name}", content)
    return "t"


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_json(trained("byte-level"))


def joined(tokenizer, texts):
    return [id for text in texts for id in (tokenizer.eos_id, *whole(trained("byte-level"), text))][1:]


def ids(streams):
    return [stream.tokens.tolist() for stream in streams.values()]


SAVED = {"dataset_info.json": '{"features": {"text": {}}}', "state.json": '{"_split": null}'}
CLEAN = {
    "commas": {"a.csv": sheet()},
    "semicolons and a mark": {"a.csv": "\ufeff" + sheet(delimiter=";")},
    "tabs in UTF-16": {"a.tsv": sheet(delimiter="\t").encode("utf-16")},
    "Excel's hint, capitals and empty rows": {
        "A.CSV": "sep=;\r\n" + sheet(" Text ", delimiter=";") + ";;\n\n"
    },
    "one column": {"a.csv.gz": gzip.compress(table([["text"], *zip(NOTES)], delimiter=";").encode())},
    "saved to disk": {"data-0.arrow": arrow(), "cache-1f.arrow": arrow(texts=["mapped"]), **SAVED},
    "feather": {"a.feather": feather()},
    "zstandard": {
        "README.md": CARD,
        "0.jsonl.zst": zstd(lines(NOTES[:1]), lines(NOTES[1:3])),
        "1.jsonl.zst": zstd(lines(NOTES[3:])),
    },
    "paperwork": {"README.md": "About.", "LICENSE": "Free.", "t.py": "import datasets", "a.jsonl": lines()},
    "a card beside text": {"README.md": CARD} | {f"{index}.txt": note for index, note in enumerate(NOTES)},
    "metadata": {"a.jsonl": lines(), "stats.json": '{"rows": 4}'},
    "an export": {"a.jsonl": lines(), "hf/model.safetensors": bytes(9), "hf/chat_template.jinja": "{{ x }}"},
    "ends with its own": {"a.jsonl": lines([note + EOS for note in NOTES[:-1]] + NOTES[-1:])},
    "starts with its own": {"a.jsonl": lines(NOTES[:1] + [EOS + note for note in NOTES[1:]])},
    "has both": {"a.jsonl": lines([NOTES[0] + EOS, EOS + NOTES[1] + EOS, *NOTES[2:]])},
    "a test split": {"data.jsonl": lines(), "test.jsonl": POINTER},
}


@pytest.mark.parametrize("form", CLEAN)
def test_every_form_gives_the_notes(form, corpus_of, tokenizer):
    assert corpus_of(folder(CLEAN[form]), given=tokenizer).tokens.tolist() == joined(tokenizer, NOTES)


OTHER_FIELD = {
    "lines named .json": {"0.json": lines(NOTES[:2], "body"), "1.json": lines(NOTES[2:], "body")},
    "a list": {"a.json": json.dumps([{"id": 0, "body": note} for note in NOTES], indent=1)},
    "a file each": {f"{index}.json": json.dumps({"id": 0, "body": note}) for index, note in enumerate(NOTES)},
    "a table": {"a.csv": sheet("body")},
    "arrow": {"data-0.arrow": arrow("body"), **SAVED},
}


@pytest.mark.parametrize("form", OTHER_FIELD)
def test_text_in_another_field_must_be_named(form, corpus_of, tokenizer):
    with pytest.raises(UsageError, match=r"it has 'id', 'body'.*--text-field"):
        corpus_of(folder(OTHER_FIELD[form]), given=tokenizer)
    assert corpus_of("t", given=tokenizer, text_field="body").tokens.tolist() == joined(tokenizer, NOTES)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"README.md": CARD, "part-0.txt": POINTER}, "part-0.txt is a Git LFS pointer"),
        ({"a.parquet": POINTER}, "Git LFS"),
        ({"README.md": "About.", "data.zip": b"PK\x03\x04"}, "only binary files: t/data.zip"),
        ({"a.jsonl.zst": zstd(lines())[:-5]}, "damaged or cut short"),
        ({"a.arrow": arrow()[:-40]}, "cannot be read as Arrow"),
        ({"a.csv": 'id,text\n1,"two\nlines"\n2,a comma, bare\n'}, "a.csv, line 4: .*3 cells under 2"),
        ({"a.csv": "text,id\na bare\nline end,1\n"}, "a.csv, line 2: .*1 cells under 2"),
        ({"a.csv": 'id,text\n1,"never closed\n2,b\n'}, "a.csv, line 2: not a row"),
        ({"a.csv": "text,Text,text\na,b,c\n"}, "2 columns named 'text'"),
        (dict.fromkeys(["train times.txt", "test.txt", "a.txt", "b.txt", "c.txt"], "x"), "named like splits"),
    ],
)
def test_what_is_unclear_is_refused(files, message, corpus_of):
    with pytest.raises(UsageError, match=message):
        corpus_of(folder(files))


def test_notes_and_code_are_all_text(text_of, remarks):
    names = ["README.md", "dev-setup.md", "package.json", "test.py", "train.py", "training.md"]
    assert text_of(folder({name: f'{{"{name}": 1}}' for name in names})) == "".join(
        f'{{"{name}": 1}}' for name in names
    )
    assert "read as plain text, with no field 'text': t/package.json" in remarks
    assert text_of(write("a.csv", "a,b\n1,2\n"), text_field="") == "a,b\n1,2\n"


@pytest.mark.parametrize(
    "names",
    [
        (
            "data/train-00000-of-00001.jsonl",
            "data/validation-00000-of-00001.jsonl",
            "data/test-00000-of-00001.jsonl",
        ),
        ("train/0.jsonl", "dev/0.jsonl", "test/0.jsonl"),
        ("c4_train.json", "c4_val.json", "unsupervised.json"),
    ],
)
def test_named_splits(names, corpus_of, tokenizer, remarks):
    folder({"README.md": CARD, **dict(zip(names, (lines(), lines(["Held out."]), POINTER), strict=True))})
    notes, held_out = [joined(tokenizer, NOTES)], [joined(tokenizer, ["Held out."])]
    corpus = corpus_of("t", given=tokenizer)
    assert (ids(corpus.training), ids(corpus.validation)) == (notes, held_out)
    assert all(f"t/{name}" in " ".join(remarks) for name in ("README.md", names[2]))
    assert ids(corpus_of("t", given=tokenizer, val_tokens=0).validation) == []
    other = corpus_of(write("a.txt", "a"), given=tokenizer, val=("t",))
    assert ids(other.validation) == held_out


def test_a_file_for_val_is_not_trained_on(corpus_of):
    corpus = corpus_of(folder({"a.txt": "aa", "b.txt": "é"}), val=("t/b.txt",), tokenizer="char")
    assert (ids(corpus.training), ids(corpus.validation)) == ([[0, 0]], [[1]])
    with pytest.raises(UsageError, match="named by --val"):
        corpus_of("t/a.txt", val=("t",))


@pytest.mark.parametrize("spec", ["byte", "bpe:260"])
def test_rows_know_their_files_and_none_is_held_out_in_silence(spec, corpus_of):
    folder({"a.txt": "a " * 200, "b.txt": "", "c.jsonl": lines(["c " * 100, "", "c " * 100]), "d.txt": "d d"})
    corpus = corpus_of("t", tokenizer=spec)
    (training,), (validation,) = corpus.split(4, None)
    for index in range(len(training)):
        text = corpus.tokenizer.decode(training.rows([index])[0])
        assert all(
            f"t/{letter}." in training.origin(index) for letter in "ac" if letter in text.replace(EOS, "")
        )
    assert (training.origin(0), training.origin(len(training) - 1)) == ("t/a.txt", "t/c.jsonl")
    assert validation.describe().endswith("the end of t/c.jsonl and all of t/d.txt")


def test_the_width_of_ids_is_never_guessed_in_silence(corpus_of, remarks):
    narrow, gapped = [1, 2, 3] * 200, [65, 0] * 300
    write("32.bin", np.array(narrow, "<u4").tobytes()), write("16.bin", np.array(gapped, "<u2").tobytes())
    with pytest.raises(UsageError, match="--token-bytes 2 or 4"):
        corpus_of("32.bin")
    assert corpus_of("32.bin", token_bytes=4).tokens.tolist() == narrow
    assert corpus_of("16.bin").tokens.tolist() == [65] * 300
    assert any("32 bits" in remark and "--token-bytes 2" in remark for remark in remarks)
    assert corpus_of("16.bin", token_bytes=2).tokens.tolist() == gapped
    packed = write("16.bin.gz", gzip.compress(np.array(gapped, "<u2").tobytes()))
    assert corpus_of(packed, token_bytes=2).tokens.tolist() == gapped


def test_a_nanogpt_folder_brings_its_vocabulary_and_its_validation_set(corpus_of):
    meta = pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("\nab"))})
    corpus = corpus_of(folder({"train.bin": bytes([2, 0, 1, 0]), "val.bin": bytes([1, 0]), "meta.pkl": meta}))
    assert (corpus.tokenizer.alphabet, ids(corpus.training), ids(corpus.validation)) == (
        "\nab",
        [[2, 1]],
        [[1]],
    )


@pytest.mark.parametrize("form", ["decoder", "older files", "roles"])
def test_tokens_named_beside_a_tokenizer_get_the_ids_of_transformers(form):
    from transformers import AutoTokenizer

    size = Tokenizer.from_json(trained("byte-level")).vocab_size
    config, files = {"tokenizer_class": "PreTrainedTokenizerFast"}, {"tokenizer.json": trained("byte-level")}
    if form == "decoder":
        tokens = {
            size + 1: {"content": "</note>", "lstrip": True},
            size: {"content": "<note>", "special": True},
        }
        config["added_tokens_decoder"] = tokens
    elif form == "older files":
        files["added_tokens.json"] = json.dumps({"</note>": size + 1, "<note>": size})
    else:
        config |= {"additional_special_tokens": ["<note>"], "pad_token": "</note>"}
    folder(files | {"tokenizer_config.json": json.dumps(config)})
    ours, theirs, text = load("t"), AutoTokenizer.from_pretrained("t"), "<note>The café </note>"
    assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
    assert ours.vocab_size == len(theirs) == size + 2
