"""Flags and help from a dataclass."""

import contextlib
import dataclasses
import io
import sys
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro

from samestep.cli import console

T = TypeVar("T")


def parse(options: type[T], argv: Sequence[str], command: str) -> T:
    """Fields of nested dataclasses become flags without a prefix. Bad usage exits with status 2."""
    markers = (tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone)
    words, complaint = _join_repeats(argv, set(_list_flags(options))), io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):  # it quotes the user's words as they are
            parsed: Any = tyro.cli(options, args=words, prog=f"samestep {command}", config=markers)
    finally:
        sys.stderr.write(console.printable(complaint.getvalue()))
    # A shell leaves the ~ of --out=~/run alone.
    paths = {name: value.expanduser() for name, value in vars(parsed).items() if _starts_at_home(value)}
    return dataclasses.replace(parsed, **paths)


def _starts_at_home(value: object) -> bool:
    return isinstance(value, Path) and value.parts[:1] == ("~",)


def _list_flags(options: Any) -> Iterator[str]:
    """Name the flags that take any number of values."""
    for name, hint in typing.get_type_hints(options).items():
        if dataclasses.is_dataclass(hint):
            yield from _list_flags(hint)
        elif any(... in typing.get_args(each) for each in (hint, *typing.get_args(hint))):
            yield name


def _join_repeats(argv: Sequence[str], list_flags: set[str]) -> list[str]:
    """Rewrite `--val a --val b` as `--val a b`, since the parser would keep only the last."""
    groups: list[list[str]] = [[]]  # each flag with the words after it
    for word in argv:
        if word.startswith("--"):
            groups.append([])
        groups[-1].append(word)
    joined, first = [groups[0]], dict[str, list[str]]()
    for group in groups[1:]:
        flag, equals, value = group[0].partition("=")
        name = flag[2:].replace("-", "_")
        if name not in list_flags:
            joined.append(group)
            continue
        if name not in first:
            first[name] = [flag]
            joined.append(first[name])
        if equals:  # which takes one value, and leaves the words after it alone
            first[name].append(value)
            joined[0] += group[1:]
        else:
            first[name] += group[1:]
    return [word for group in joined for word in group]
