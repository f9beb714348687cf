import gzip
import json
import sys

import pytest
from data.samples import TEXT, trained, whole, write

from samestep.data import records
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError

DOCUMENTS = [TEXT, "", "a line\u2028separator and\x85another", "two\r\nlines"]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(DOCUMENTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def write_parquet(name, rows):
    pyarrow = pytest.importorskip("pyarrow")
    pytest.importorskip("pyarrow.parquet").write_table(
        pyarrow.Table.from_pylist(rows), name, row_group_size=2
    )
    return name


def write_folder():
    for index, text in enumerate(DOCUMENTS):
        write(f"texts/{index}.txt", text)
    return "texts"


FORMS = {
    "folder": write_folder,
    "list named as lines": lambda: write("a.jsonl", json.dumps(RECORDS, indent=2)),
    "lines": lambda: write("a.jsonl", LINES),
    "windows": lambda: write("A.JSONL", ("\n" + LINES + " \n").replace("\n", "\r\n").encode("utf-16")),
    "joined": lambda: write("a.ndjson", "".join(f"\ufeff{json.dumps(r)}\n" for r in RECORDS).rstrip()),
    "gzip": lambda: write("a.json.gz", gzip.compress(LINES.encode())),
    "list": lambda: write("a.json", json.dumps(RECORDS, indent=2)),
    "strings": lambda: write("a.json", json.dumps(DOCUMENTS)),
    "parquet": lambda: write_parquet("a.parquet", RECORDS),
    "parquet bytes": lambda: write_parquet("a.pq", [{"text": text.encode()} for text in DOCUMENTS]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_documents_with_one_separator_between(form, corpus_of, small_blocks):
    spec = trained("byte-level")
    tokenizer = Tokenizer.from_json(spec)
    a, b, c = (whole(spec, text.replace("\r", "")) for text in DOCUMENTS if text)
    eos = tokenizer.eos_id
    assert corpus_of(FORMS[form](), given=tokenizer).tokens.tolist() == [*a, eos, *b, eos, *c]


def test_text_field(text_of):
    row = {"body": "outer", "page": {"body": "inner"}}
    for path in (write("a.jsonl", json.dumps(row)), write_parquet("a.parquet", [row])):
        assert text_of(path, text_field="body") == "outer"
        assert text_of(path, text_field="page.body") == "inner"
        with pytest.raises(UsageError, match=r"no field 'text' \(it has 'body', 'page'\).*--text-field"):
            text_of(path)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('{"text": "a"} {"text": "b"}', "not valid JSON"),
        ('{"text": null}', "is null"),
        ('{"text": 5}', "is 5, not text"),
        ('{"text": ["a"]}', "not text"),
        ("[1]", "the record is .*not text"),
        ('{"other": "a"}', "no field"),
        (r'{"text": "\ud83d"}', "not valid Unicode"),
        ("[" * 1_000_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_record_is_reported_with_file_and_line(record, message, text_of):
    with pytest.raises(UsageError, match=rf"a\.jsonl, line 3: .*{message}"):
        text_of(write("a.jsonl", f'{{"text": "fine"}}\n\n{record}\n{{"text": "fine"}}\n'))


def test_records_within_the_limits_are_read(text_of):
    record = f'{{"text": "{"[" * 500}", "deep": {"[" * 199}{"]" * 199}, "number": {"9" * 10_000}}}'
    assert text_of(write("a.jsonl", record)) == "[" * 500


def test_a_long_record_is_refused_before_its_end_is_read(text_of, monkeypatch, small_blocks):
    monkeypatch.setattr(records, "MAX_LINE_CHARS", 100)
    with pytest.raises(UsageError, match="line 2: the record has over 100 characters"):
        text_of(write("a.jsonl", b'"fine"\n"' + b"a" * 10_000 + b"\xff"))


def test_a_bad_record_in_a_list(text_of):
    with pytest.raises(UsageError, match=r"a\.json, line 3: not valid JSON"):
        text_of(write("a.json", '[\n{"text": "a"},\n{text: "b"}\n]'))
    with pytest.raises(UsageError, match=r"a\.json, record 2: no field"):
        text_of(write("a.json", '[{"text": "a"}, {}]'))


def test_bad_parquet(text_of):
    with pytest.raises(UsageError, match=r"a\.parquet, row 3: 'text' is null"):
        text_of(write_parquet("a.parquet", [{"text": "a"}, {"text": "b"}, {"text": None}]))
    with pytest.raises(UsageError, match=r"b\.parquet cannot be read as Parquet"):
        text_of(write("b.parquet", b"PAR1 and no more"))


def test_parquet_without_pyarrow(text_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match="pip install pyarrow"):
        text_of(write("a.parquet", b"PAR1"))
