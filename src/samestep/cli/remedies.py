"""An error's remedies, spelled for the door that the user came in by: a command to paste, or keywords for Python."""

import ast
import os
import shlex
from typing import Any

from samestep.cli import console
from samestep.cli.line import CommandLine
from samestep.config.secrets import looks_secret
from samestep.errors import Remedy, SamestepError
from samestep.run.api import INSIDE

_line: CommandLine | None = None  # of this process


def remember(line: CommandLine) -> CommandLine:
    global _line
    _line = line
    return line


def spelled(error: SamestepError) -> list[str]:
    """Two lines for each remedy that this command can take: its purpose, and then the command."""
    lines: list[str] = []
    for remedy in error.remedies:
        if command := _command(remedy):
            lines += [f"{remedy.purpose or ('Or' if lines else 'Try')}:", f"  {command}"]
    return lines


def _command(remedy: Remedy) -> str | None:
    changed = _line.changed(remedy.changes) if _line and not remedy.words else None
    if changed and os.environ.get(INSIDE):
        return _as_keywords(remedy, changed)
    words = changed.words() if changed else remedy.words
    text = shlex.join(["samestep", *words])
    # A secret must not reach a log, and a command whose text had to be escaped would not do the same.
    is_safe = not any(map(looks_secret, words)) and console.printable(text) == text
    return text if words and is_safe else None


def _as_keywords(remedy: Remedy, changed: CommandLine) -> str:
    now = {each.name: each.values or each.on for each in changed.given}
    given = [
        f"{_keyword(name)}={_value(now[name])!r}"
        for name, value in remedy.changes.items()
        if value is not None
    ]
    dropped = [_keyword(name) for name, value in remedy.changes.items() if value is None]
    parts = [f"with {', '.join(given)}"] if given else []
    parts += [f"without {', '.join(dropped)}"] if dropped else []
    return f"the same call {' and '.join(parts)}"


def _keyword(name: str) -> str:
    return "from_" if name == "from" else name


def _value(value: Any) -> Any:
    """A value from a command line, as Python would have it."""
    if isinstance(value, list | tuple):
        return _value(value[0]) if len(value) == 1 else list(map(_value, value))
    try:
        return ast.literal_eval(str(value))
    except (ValueError, SyntaxError):
        return str(value)
