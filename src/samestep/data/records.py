"""JSON and JSON Lines files, and the text in a record."""

import functools
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from samestep.data.chat.fields import RepeatedName, mapping_remedies, suggestion
from samestep.data.decode import open_text, read_text, unify_line_ends
from samestep.errors import Remedy, UsageError, retry

Records = Iterator[tuple[str, Any]]  # each with its place, such as "a.jsonl, line 3"

MAX_LINE_CHARS = 1 << 27


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object from its pairs. By itself, `json` would keep only the last value of a repeated key."""
    found = dict(pairs)
    if len(found) < len(pairs):
        keys = [key for key, _ in pairs]
        repeated = next(key for key, count in Counter(keys).items() if count > 1)
        raise RepeatedName(f"two fields of one object are named {repeated[:40]!r}. Rename or remove one")
    return found


@functools.cache
def _decoder(whole: bool) -> json.JSONDecoder:
    """Raw tabs in strings are let through, and integers that are longer than Python will convert."""
    return json.JSONDecoder(
        strict=False,
        parse_int=lambda digits: int(digits) if len(digits) < 600 else float(digits),
        object_pairs_hook=without_repeats if whole else None,
    )


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yield a file's lines, and refuse one past the limit without reading the rest of it."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARS:
            raise UsageError(
                f"{path}, line {number}: the record has over {MAX_LINE_CHARS:,} characters. Split it."
            )
        yield line


def json_lines(path: Path, encoding: str, whole: bool) -> Records:
    """With `whole`, every field of a record matters, so none may be repeated."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(bounded_lines(file, path), 1):
            where = f"{path}, line {number}"
            # Joining files that have byte-order marks leaves one at the start of a line.
            if line := line.lstrip("\ufeff").rstrip(" \t\n\x1a"):
                yield where, _parse(line, path, number, whole)


def json_file(path: Path, encoding: str, whole: bool) -> Records:
    """One list of records, or one record, over any number of lines."""
    value = _parse(read_text(path, encoding), path, 1, whole)
    for number, record in enumerate(value if isinstance(value, list) else [value], 1):
        yield f"{path}, record {number}", record


def _parse(text: str, path: Path, first_line: int, whole: bool) -> Any:
    try:
        return _decoder(whole).decode(text)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON "
            f"({error.msg.removesuffix(' at')} at column {error.colno}). Repair or remove the record. "
            "A .jsonl file needs one whole record on each line."
        ) from None
    except RepeatedName as error:
        where = path if "\n" in text else f"{path}, line {first_line}"
        raise RepeatedName(f"{where}: {error}") from None
    except RecursionError:
        raise UsageError(f"{path}, line {first_line}: the record is nested too deeply.") from None


def text_of(record: Any, field: str, where: str) -> str:
    """The record itself if it is a string, else its `field`, in which dots lead into nested objects."""
    value = record
    if isinstance(record, dict):
        for key in [field] if field in record else field.split("."):
            if not isinstance(value, dict) or key not in value:
                raise no_field(where, field, list(record))
            value = value[key]
    try:
        if isinstance(value, bytes):  # some Parquet writers do not mark their strings
            value = value.decode("utf-8")
        if isinstance(value, str):
            if not value.isascii():
                value.encode("utf-8")  # JSON can spell half of a surrogate pair, which is no character
            return unify_line_ends(value.lstrip("\ufeff"))
        problem = f"{json.dumps(value, default=str)[:40]}, not text"
    except UnicodeError:
        problem = "not valid Unicode"
    raise UsageError(
        f"{where}: {'the record' if value is record else repr(field)} is {problem}. "
        "Repair or remove the record, or choose another --text-field."
    )


def no_field(where: str, field: str, names: list[str]) -> UsageError:
    shown = ", ".join(repr(name[:40]) for name in names[:12]) or "none"
    return UsageError(
        f"{where}: no field {field!r} (it has {shown}). Name the text's field with --text-field, "
        f"or give --text-field '' to read JSON and CSV as plain text. For conversations: {suggestion(names)}",
        *_likely_readings(names),
    )


def _likely_readings(names: list[str]) -> Iterator[Remedy]:
    texts = [
        name for name in names if len(names) == 1 or name.lower() in ("text", "content", "body", "document")
    ]
    if texts:
        yield retry("To read it as text", text_field=texts[0])
    yield from mapping_remedies(names)
