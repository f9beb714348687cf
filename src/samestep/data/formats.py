"""What kind of file a corpus file is, and how its documents are read."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from samestep.data import decode, folders, records, tables, token_files
from samestep.data.config import DataConfig
from samestep.errors import UsageError

Kind = Literal["text", "json lines", "json", "table", "parquet", "arrow", "tokens"]


@dataclass(frozen=True)
class Source:
    path: Path
    kind: Kind
    encoding: str = "utf-8"
    field: str = ""

    def records(self, field: str | None = None) -> records.Records:
        """Each record with its place in the file. With a `field`, the records may lack all others."""
        if self.kind in ("parquet", "arrow"):
            return tables.columnar(self.path, self.kind, field)
        if self.kind == "table":
            return tables.delimited(self.path, self.encoding, field)
        read = records.json_file if self.kind == "json" else records.json_lines
        return read(self.path, self.encoding, whole=field is None)

    def documents(self) -> Iterator[Iterable[str]]:
        """Each document as a run of blocks, so that one may be larger than memory."""
        if self.kind == "text":
            yield decode.stream_text(self.path, self.encoding)
            return
        for where, record in self.records(self.field):
            text = records.text_of(record, self.field, where)
            yield [text[start : start + decode.BLOCK] for start in range(0, len(text), decode.BLOCK)]


def is_report(head: bytes) -> bool:
    """Whether a file that starts so is a page, a picture or a table from `samestep report`."""
    marks = (b'<meta name="generator" content="samestep report">', b"Software\0samestep report")
    return head.startswith(b"run,label,step,tokens,seconds,") or any(mark in head[:512] for mark in marks)


def classify(path: Path, head: bytes, config: DataConfig, named: bool, only_bin: bool) -> Source | None:
    """What a file holds, or None for a binary one. `named` is whether an argument names it outright."""
    suffix, field = folders.suffix(path), config.text_field
    if suffix == ".parquet" or head.startswith(b"PAR1\x15"):
        return Source(path, "parquet", field=field)
    if suffix in (".arrow", ".feather"):
        return Source(path, "arrow", field=field)
    if suffix == ".bin":
        # Among other files a .bin could be anything; a zip is a PyTorch checkpoint.
        meant = only_bin or path.name in ("train.bin", "val.bin") or token_files.has_header(head)
        return Source(path, "tokens") if meant and not head.startswith(b"PK\x03\x04") else None
    encoding = decode.encoding_of(head, config.encoding)
    if decode.is_binary(head, encoding):
        if suffix in (".txt", ".md", *folders.RECORD_SUFFIXES):
            raise UsageError(
                f"{path} is not text in {encoding.upper()}. Save it as UTF-8, or give its --encoding, "
                "such as utf-16-le; if it is not text at all, move it out of the corpus."
            )
        return None
    text = Source(path, "text", encoding)
    if suffix not in folders.RECORD_SUFFIXES or not field:
        return text
    if suffix not in (".jsonl", ".ndjson", ".json"):
        return Source(path, "table", encoding, field)

    start = head.decode(encoding, "replace").lstrip("\ufeff \t\r\n")
    # A list, or a record that goes on past its first line, must be parsed whole.
    whole = (
        r"\[|\{[^\r\n]*[,{[][ \t]*[\r\n]|\{[ \t]*[\r\n]" if suffix == ".json" else r"\[\s*\{|\{[ \t]*[\r\n]"
    )
    source = Source(path, "json" if re.match(whole, start) else "json lines", encoding, field)
    if suffix != ".json" or named or f'"{field.split(".")[-1]}"' in start:
        return source
    return source if _holds_records(source) else text  # a package.json holds none


def _holds_records(source: Source) -> bool:
    """Whether it starts with two objects, or with one that has the text field."""
    try:
        first = [
            record
            for _, record in itertools.islice(source.records(source.field), 2)
            if isinstance(record, dict)
        ]
    except UsageError:
        return False
    return len(first) == 2 or any(source.field.split(".")[0] in record for record in first)
