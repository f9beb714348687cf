"""The names of a record's fields: what each one means, and `--fields`, which gives a column another name."""

import functools
import json
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from samestep.errors import Remedy, UsageError, retry

SHAPES = (
    *(("messages",), ("conversations",)),
    *(("instruction", "output"), ("instruction", "response"), ("prompt", "completion")),
)
PREFERENCES = ("chosen", "rejected")
REASONING = ("reasoning_content", "thinking", "reasoning")
METADATA = "metadata"  # in --fields, the name for a column that is to play no part
NAMES = (
    *("messages", "prompt", "completion", "instruction", "input", "output", "history", "system"),
    *(*PREFERENCES, "reasoning", "tools", "weight", "chat_template_kwargs", METADATA),
)
# What published data sets call their columns, likeliest first.
_PROMPTS = ("prompt", "question", "query", "problem", "instruction", "input", "inputs", "user", "human")
_COMPLETIONS = ("completion", "response", "solution", "answer", "output", "targets", "target", "assistant")
_MESSAGES = ("conversation", "dialog", "dialogue", "chat", "turns")
# Tools spell these in many ways, so a field that has no known name is judged by the words in its name.
WHAT_TO_LEARN, PREFERENCE = "what to learn", "a preference"
_ANY = r"(.*[ _-])?"
_NO_METADATA = {
    WHAT_TO_LEARN: rf"{_ANY}(weights?|masks?|trainable|labels)",
    PREFERENCE: rf"{_ANY}(chosen|rejected|preferred)([ _-](response|answer|output))?",
    "reasoning": rf"{_ANY}(reasoning|thinking|thoughts?|think|cot)([ _-](details|text|trace|effort))?",
    "a tool call": r"(tool|function)[ _-]?(calls?|use)",
    "an image or a recording": r"(image|img|audio|video)s?[ _-]?(paths?|urls?|files?|bytes|base64|data)",
}


class RepeatedName(UsageError):
    """Two fields or columns of a record have one name, so one of them would be lost."""


def folded(name: str) -> str:
    return name.strip().casefold()


@functools.lru_cache(maxsize=1024)
def suspected_meaning(name: str) -> str | None:
    """What a field that nothing has used probably holds, if by its name it is no plain metadata."""
    return next((meaning for meaning, words in _NO_METADATA.items() if re.fullmatch(words, name)), None)


def is_conversation(record: Any) -> bool:
    names = set(map(folded, record)) if isinstance(record, dict) else set()
    return any(names.issuperset(shape) for shape in (*SHAPES, PREFERENCES))


def by_name(record: Mapping[str, Any]) -> dict[str, Any]:
    """The fields under their lower-case names, without the nulls with which tables fill gaps."""
    fields = {folded(name): value for name, value in record.items() if value is not None}
    if len(fields) < len(record):
        refuse_repeats([name for name, value in record.items() if value is not None])
    return fields


def refuse_repeats(names: Iterable[str]) -> None:
    seen: set[str] = set()
    for name in filter(None, map(folded, names)):
        if name in seen:
            raise RepeatedName(f"two fields or columns are named {name!r}. Rename or remove one")
        seen.add(name)


def parse_mapping(pairs: Sequence[str]) -> list[tuple[str, str]]:
    """--fields NAME=COLUMN ... as (name, column)."""
    mapping = [(folded(name), folded(column)) for name, _, column in (pair.partition("=") for pair in pairs)]
    for pair, (name, column) in zip(pairs, mapping, strict=True):
        if name not in NAMES or not column:
            raise UsageError(
                f"--fields takes NAME=COLUMN, such as prompt=question, not {pair!r}. NAME is one of {', '.join(NAMES)}"
            )
        if name != METADATA and sum(other == name for other, _ in mapping) > 1:
            raise UsageError(
                f"--fields gives {name} twice; keep one. instruction=A input=B output=C makes a prompt of two columns"
            )
    return mapping


def column_of(fields: Mapping[str, Any], column: str) -> Any:
    """A column's value, or None. Dots lead into nested objects."""
    value: Any = fields
    for key in [column] if column in fields else column.split("."):
        value = by_name(value).get(key) if isinstance(value, dict) else None
    return value


def renamed(fields: Mapping[str, Any], mapping: Sequence[tuple[str, str]]) -> tuple[dict[str, Any], set[str]]:
    """The fields under the names that --fields gives them, and the columns that it sets aside."""
    named = {name: column_of(fields, column) for name, column in mapping if name != METADATA}
    used = {
        column if column in fields else column.partition(".")[0] for name, column in mapping if name in named
    }
    aside = {column for name, column in mapping if name == METADATA} | named.keys()
    if named.keys() & {
        "prompt",
        "completion",
        "instruction",
        "output",
    }:  # they would win over the shape asked for
        aside |= {"messages", "conversations"}
    kept = {name: value for name, value in fields.items() if name not in used | aside}
    return kept | by_name(named), (aside - used) & fields.keys()


def _first(names: Sequence[str], columns: Collection[str]) -> str | None:
    spelled = {folded(column): column.strip() for column in columns}
    return next((spelled[name] for name in names if name in spelled), None)


def prompt_column(columns: Collection[str]) -> str | None:
    """The one that probably holds the prompt, if any."""
    return _first((*_PROMPTS, "messages", "conversations", *_MESSAGES), columns)


def suggestion(columns: Collection[str]) -> str:
    """The --fields line that is likeliest to read records with these columns."""
    prompt, completion = _first(_PROMPTS, columns), _first(_COMPLETIONS, columns)
    if messages := _first(_MESSAGES, columns):
        pairs = [f"messages={messages}"]
    elif prompt and completion and (context := _first(("context", "passage"), columns)):
        pairs = [f"instruction={prompt}", f"input={context}", f"output={completion}"]
    else:
        if len(columns) == 2 and not prompt and not completion and not _first(["id"], columns):
            prompt, completion = (column.strip() for column in columns)
        pairs = [f"prompt={prompt or 'COLUMN'}", f"completion={completion or 'COLUMN'}"]
    return shlex.join(["--fields", *(pair[:60] for pair in pairs)])


def mapping_remedies(columns: Collection[str]) -> list[Remedy]:
    """That line as a command to try, unless it would have a blank to fill in."""
    _, *pairs = shlex.split(suggestion(columns))
    return (
        []
        if any(pair.endswith("=COLUMN") for pair in pairs)
        else [retry("To read it as conversations", fields=pairs)]
    )


def shown(value: Any) -> str:
    """The start of a value, for a message."""
    return json.dumps(value, default=str, ensure_ascii=False)[:40]
