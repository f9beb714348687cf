"""The rows of CSV, Parquet and Arrow files, as records."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samestep.data.decode import open_text
from samestep.data.records import MAX_LINE_CHARS, Records, no_field
from samestep.errors import UsageError

_DELIMITERS = ",;\t|"
_ROWS_AT_A_TIME = 256


def delimited(path: Path, encoding: str, field: str | None) -> Records:
    """A CSV or TSV file with a header. A column is `field` whatever its case and the spaces around its name."""
    csv.field_size_limit(MAX_LINE_CHARS)
    with open_text(path, encoding) as file:
        header, line = file.readline().lstrip("\ufeff"), 1
        while re.fullmatch(r"(sep=.|\s*)\n", header):  # Excel's hint, or a blank line
            header, line = file.readline(), line + 1
        above = line - 1
        try:
            rows = csv.reader(itertools.chain([header], file), strict=True, **_dialect(header, field))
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
        return names
    if field not in names:
        names = [field if name.casefold() == field.casefold() else name for name in names]
    if field not in names:
        raise no_field(f"{where}, header", field, names)
    if names.count(field) > 1:
        raise UsageError(f"{where} has {names.count(field)} columns named {field!r}. Rename all but one.")
    return names


def columnar(path: Path, kind: str, field: str | None) -> Records:
    """A Parquet or Arrow file. With a `field` that it has, the records hold only that column."""
    try:
        import pyarrow
    except ImportError:
        raise UsageError(f"reading {path} needs pyarrow. Install it: pip install pyarrow") from None

    try:
        with path.open("rb") as file:
            batches = _parquet_batches(file, field) if kind == "parquet" else _arrow_batches(file, field)
            for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{path}, row {number}", record
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UsageError(
            f"{path} cannot be read as {kind.title()} ({error}). Download or write it again."
        ) from None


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
