"""The rows of CSV, Parquet and Arrow files, as records."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samestep.data.chat.fields import RepeatedName, refuse_repeats
from samestep.data.decode import open_text
from samestep.data.records import MAX_LINE_CHARS, Records, bounded_lines, no_field
from samestep.errors import UsageError

_DELIMITERS = ",;\t|"
_ROWS_AT_A_TIME = 256
_TITLE_LINES = 3


def delimited(path: Path, encoding: str, field: str | None) -> Records:
    """A CSV or TSV file with a header. A column is `field` whatever its case and the spaces around its name."""
    csv.field_size_limit(MAX_LINE_CHARS)
    with open_text(path, encoding) as text:
        file = bounded_lines(text, path)
        header, line = next(file, "").lstrip("\ufeff"), 1
        while re.fullmatch(r"(sep=.|\s*)\n", header):  # Excel's hint, or a blank line
            header, line = next(file, ""), line + 1
        lines = [header, *itertools.islice(file, _TITLE_LINES)]
        title = _title_lines(lines, field)
        line, lines = line + title, lines[title:]
        above = line - 1
        try:
            rows = csv.reader(itertools.chain(lines, file), strict=True, **_dialect(lines[0], field))
            names = _column_names(next(rows), field, str(path))
            line = above + rows.line_num + 1
            for row in rows:
                where = f"{path}, line {line}"
                if any(map(str.strip, row)):
                    if len(row) < len(names) or any(map(str.strip, row[len(names) :])):
                        raise csv.Error(f"{len(row)} cells under {len(names)} column names")
                    yield where, dict(zip(names, row, strict=False))
                line = above + rows.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"{path}, line {line}: not a row of the table ({error}). A cell that holds a delimiter, a line "
                "end or a quotation mark must be in quotation marks, with its own ones doubled."
            ) from None


def _title_lines(lines: list[str], field: str | None) -> int:
    """How many lines stand above the header: a title in one cell, and blank rows, before a row of several names."""
    for number, line in enumerate(lines):
        cells = [cell.strip() for cell in re.findall(rf'"[^"]*"|[^{_DELIMITERS}"]+', line) if cell.strip()]
        names = [cell.strip('"').casefold() for cell in cells]
        if len(cells) > 1 or (field or "text").casefold() in names:
            return number if all(re.fullmatch(r"[^\W\d][\w .-]{0,40}", name) for name in names) else 0
    return 0


def _dialect(header: str, field: str | None) -> dict[str, Any]:
    """The delimiter that makes `field` a column, and then the most columns."""

    def merit(delimiter: str) -> tuple[bool, int]:
        names = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
        return (field or "").casefold() in [name.strip().casefold() for name in names], len(names)

    best = max(_DELIMITERS, key=merit)
    if merit(best)[1] < 2:
        return {"delimiter": "\x1f"}  # a lone column has no delimiter, so commas in it are text
    # A cell's leading spaces are text, unless the header shows that the file is padded.
    return {"delimiter": best, "skipinitialspace": f"{best} " in header}


def _column_names(header: list[str], field: str | None, where: str) -> list[str]:
    names = [name.strip() for name in header]
    while names and not names[-1]:
        names.pop()
    if field is None or not names:
        _refuse_repeats(names, f"{where}, header")
        return names
    if field not in names:
        names = [field if name.casefold() == field.casefold() else name for name in names]
    if field not in names:
        raise no_field(f"{where}, header", field, names)
    if names.count(field) > 1:
        raise UsageError(f"{where} has {names.count(field)} columns named {field!r}. Rename all but one.")
    return names


def _refuse_repeats(names: list[str], where: str) -> None:
    try:
        refuse_repeats(names)
    except RepeatedName as error:
        raise RepeatedName(f"{where}: {error}") from None


def columnar(path: Path, kind: str, field: str | None) -> Records:
    """A Parquet or Arrow file. With a `field` that it has, the records hold only that column."""
    try:
        import pyarrow
    except ImportError:
        raise UsageError(f"reading {path} needs pyarrow. Install it: pip install pyarrow") from None

    try:
        with path.open("rb") as file:
            batches = _parquet_batches(file, field) if kind == "parquet" else _arrow_batches(file, field)
            rows = (
                row for batch in batches for row in (batch.to_pylist() if field else _whole_rows(batch, path))
            )
            for number, record in enumerate(rows, 1):
                yield f"{path}, row {number}", record
    except (pyarrow.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
        raise UsageError(
            f"{path} cannot be read as {kind.title()} ({error}). Download or write it again."
        ) from None


def _whole_rows(batch: Any, path: Path) -> Iterator[dict[str, Any]]:
    _refuse_repeats(batch.schema.names, str(path))
    kinds = dict(zip(batch.schema.names, batch.schema.types, strict=True))
    return ({name: _as_json(value, kinds[name]) for name, value in row.items()} for row in batch.to_pylist())


def _as_json(value: Any, kind: Any) -> Any:
    """A cell of this Arrow type, as JSON Lines would hold it.

    A struct has the keys of all rows, with nulls for those that a row lacks, and `datasets` stores objects that
    differ in their keys as JSON text.
    """
    if getattr(kind, "extension_name", None) == "arrow.json" and value is not None:
        return json.loads(value)
    if isinstance(value, dict):
        return {key: _as_json(each, kind.field(key).type) for key, each in value.items() if each is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return {key: _as_json(each, kind.item_type) for key, each in value}
    if isinstance(value, list):
        return [_as_json(each, kind.value_type) for each in value]
    return value


def _columns(names: list[str], field: str | None) -> list[str]:
    return [name for name in names if field and name in (field, field.split(".")[0])] or names


def _parquet_batches(file: Any, field: str | None) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    return table.iter_batches(
        _ROWS_AT_A_TIME, columns=_columns(table.schema_arrow.names, field), use_threads=False
    )


def _arrow_batches(file: Any, field: str | None) -> Iterator[Any]:
    """`datasets` writes Arrow's stream format, and Feather is its file format."""
    from pyarrow import ipc

    if file.peek(6).startswith(b"ARROW1"):
        table = ipc.open_file(file)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        batches = ipc.open_stream(file)
    for batch in batches:
        wanted = batch.select(_columns(batch.schema.names, field))
        yield from (wanted.slice(start, _ROWS_AT_A_TIME) for start in range(0, len(wanted), _ROWS_AT_A_TIME))
