"""Write what is generated from the commands' flags: their reference, and the keywords of `train` and `sample`.

    python scripts/write_flags.py

Run it after adding a flag, or changing one's type, default or docstring. A test fails until then.
"""

import importlib
import inspect
import json
import keyword
import re
import textwrap
import typing
from pathlib import Path

from samestep.cli.catalog import flags_of
from samestep.cli.main import COMMANDS
from samestep.config.file import ALIASES
from samestep.config.flags import ROLES, SECTIONS
from samestep.generate.config import SamplingConfig

ROOT = Path(__file__).parent.parent
TRAINING = [flag for section in SECTIONS.values() for flag in flags_of(section)]
INTRODUCTION = """\
<!-- Written by scripts/write_flags.py. To change it, change the flags' docstrings and run that. -->

# Flags

Every flag of every command: {commands}.

`--max-lr`, `--max_lr` and `--max-lr=…` are the same flag, and `--no-NAME` turns a switch off. A flag shown with `…`
takes any number of values and may be repeated, so name the corpus before it. In a `--config` file and in
`samestep.train`, a flag is `max_lr`. A switch with no default below is off.

Each training flag has a role, which says what changing it does:

| Role | Changes the bits | To change it in a run under way |
|---|---|---|
| fixed | yes | start a new run from its weights, with `--init` |
| recipe | yes | branch, with `--from`; `--resume` may only lengthen the run |
| files | only if the tokens change | `--resume`, if the tokens stay the same; otherwise branch |
| platform | may, and is recorded | `--resume` |
| layout | no | `--resume` |
| output | no | `--resume` |
"""
KEYWORDS = '''\
"""The keywords of `samestep.train` and `samestep.sample`, for editors. Written by scripts/write_flags.py."""

# fmt: off
# ruff: noqa: E501, RUF100

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

Location = str | PathLike[str]
Data = Location | Iterable[Any]  # files, or else texts, records or conversations in memory
'''
# Where Python may give more than a command line can.
PYTHON_TYPES = {
    **dict.fromkeys(("corpus", "val"), "Data"),
    **dict.fromkeys(("tokenizer", "init", "chat_template", "ckpt"), "Location"),
    "model": "Location | Callable[..., Any]",
    "model_args": "Mapping[str, Any] | Sequence[str]",
    "fields": "Mapping[str, str] | Sequence[str]",
    "tokens": "int | float | str",
}


def options_of(command):
    return importlib.import_module(f"samestep.cli.{command}").Options


def markdown(text):
    """Put flags in code, and keep other text from being taken for markup."""
    chosen = "|".join(rf"{flag.label} (?:{'|'.join(flag.choices)})\b" for flag in TRAINING if flag.choices)
    pieces = re.split(rf"(`[^`]*`|{chosen}|(?<![\w-])--[a-z][a-z0-9-]*)", text)
    pieces[::2] = [re.sub(r"([*<\[])", r"\\\1", piece) for piece in pieces[::2]]
    pieces[1::2] = [f"`{piece.strip('`')}`" for piece in pieces[1::2]]
    return "".join(pieces).replace("|", "\\|")


def usage(flag):
    if flag.positional or flag.count == 0:
        return flag.label
    kind = {int: "N", float: "X", Path: "PATH"}.get(flag.item, "TEXT")
    value = flag.metavar or "\\|".join(flag.choices) or kind
    return " ".join([flag.label, *([value] * flag.count if flag.count else [value, "…"])])


def table(flags, roles=False):
    rows = [["Flag", "Role", "Default", "Meaning"]]
    for flag in flags:
        rows.append(
            [f"`{usage(flag)}`", ROLES.get(flag.name), markdown(flag.default), markdown(flag.meaning)]
        )
    rows = [row if roles else [row[0], *row[2:]] for row in rows]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def reference():
    parts = [INTRODUCTION.format(commands=", ".join(f"[`{name}`](#{name})" for name in COMMANDS)).rstrip()]
    for command in COMMANDS:
        options = options_of(command)
        parts += [f"## {command}", markdown(inspect.getdoc(options)), table(flags_of(options))]
        if command == "train":
            for name, section in SECTIONS.items():
                parts += [
                    f"### {name}",
                    markdown(inspect.getdoc(section)),
                    table(flags_of(section), roles=True),
                ]
    return "\n\n".join(parts) + "\n"


def python_type(flag):
    if flag.choices:
        item = f"Literal{json.dumps(typing.get_args(flag.item))}"
    else:
        item = "Location" if flag.item is Path else flag.item.__name__
    if flag.count in (0, 1):
        return item
    return f"{item} | Sequence[{item}]" if flag.count is None else f"Sequence[{item}]"


def typed_dict(name, keywords):
    """`keywords` are (name, type, help)."""
    lines = [f"class {name}(TypedDict, total=False):"]
    for word, kind, text in keywords:
        lines.append(f"    {word}{'_' if keyword.iskeyword(word) else ''}: {kind}")
        lines += textwrap.wrap(
            f'"""{text}"""', 110, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
        )
    return "\n".join(lines)


def keywords():
    flags = [*flags_of(options_of("train")), *TRAINING]
    train = {
        flag.name: (f"{PYTHON_TYPES.get(flag.name) or python_type(flag)} | None", flag.help)
        for flag in flags
        if not flag.positional
    }
    train |= {alias: train[name] for alias, name in ALIASES.items()}
    classes = [
        typed_dict("TrainFlags", [(name, *rest) for name, rest in train.items()]),
        typed_dict(
            "SamplingFlags", [(each.name, python_type(each), each.help) for each in flags_of(SamplingConfig)]
        ),
    ]
    return "\n\n\n".join([KEYWORDS.rstrip(), *classes]) + "\n"


def generated():
    return {ROOT / "docs/reference/flags.md": reference(), ROOT / "src/samestep/run/keywords.py": keywords()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
        print(f"wrote {path.relative_to(ROOT)}")
