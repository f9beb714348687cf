"""From a command line to a dataclass of options, and its help."""

import dataclasses
import inspect
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import tyro

from samestep.cli import remedies
from samestep.cli.catalog import Flag, flags_of
from samestep.cli.line import CommandLine, Given
from samestep.cli.mistakes import refuse_mistakes

T = TypeVar("T")
HELP = {"-h", "--help", "--help-all"}


def parse(options: type[T], argv: Sequence[str], command: str, rest: Sequence[str] = ()) -> T:
    """Fields of nested dataclasses become flags without a prefix. `rest` are the words that `argv` was cut from."""
    flags = flags_of(options)
    if HELP & set(argv):
        show_help(options, command, flags)
    return build(options, given_values(flags, argv, command, rest))


def given_values(
    flags: Sequence[Flag], argv: Sequence[str], command: str, rest: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the arguments, and the flags that were given, by their fields' names."""
    line = remedies.remember(CommandLine.split(command, flags, argv, rest))
    positional = [each for each in flags if each.positional]
    refuse_mistakes(line, positional)

    values, arguments = {}, list(line.arguments)
    for each in positional:
        taken, arguments = (arguments[:1], arguments[1:]) if each.count else (arguments, [])
        values[each.field.name] = _converted(each, taken)
    for given in _merged(line):
        ours = line.known[given.name]
        values[ours.field.name] = given.on if ours.count == 0 else _converted(ours, given.values)
    return values


def _merged(line: CommandLine) -> list[Given]:
    """The last of a repeated flag counts, but `--val a --val b` is `--val a b`."""
    merged: dict[str, Given] = {}
    for given in line.given:
        if given.name in merged and line.known[given.name].count is None:
            given = dataclasses.replace(given, values=merged[given.name].values + given.values)
        merged[given.name] = given
    return list(merged.values())


def _converted(ours: Flag, words: Sequence[str]) -> Any:
    def one(word: str) -> Any:
        if ours.choices:
            return typing.get_args(ours.item)[ours.choices.index(word)]
        # A shell leaves the ~ of --out=~/run alone.
        at_home = ours.item is Path and Path(word).parts[:1] == ("~",)
        return Path(word).expanduser() if at_home else ours.item(word)

    return one(words[0]) if ours.count == 1 else tuple(map(one, words))


def build(options: type[T], values: Mapping[str, Any]) -> T:
    hints = typing.get_type_hints(options)
    nested = {name: build(hint, values) for name, hint in hints.items() if dataclasses.is_dataclass(hint)}  # type: ignore[arg-type]
    return options(**{name: values[name] for name in hints if name in values}, **nested)


def show_help(
    options: type, command: str, flags: Sequence[Flag], groups: Mapping[str, tuple[str, Sequence[Flag]]] = {}
) -> NoReturn:
    """Print the help and exit. Each of `groups` has a title, a description and more flags."""
    fields = [_field(each) for each in flags]
    for title, (description, members) in groups.items():
        group: Any = dataclasses.make_dataclass(title, map(_field, members), kw_only=True)
        fields.append(
            (
                title,
                Annotated[group, tyro.conf.arg(help=description)],
                dataclasses.field(default_factory=group),
            )
        )
    shown = dataclasses.make_dataclass("Options", fields, kw_only=True)
    markers = (tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone)
    tyro.cli(
        shown,
        args=["--help"],
        prog=f"samestep {command}",
        description=inspect.getdoc(options),
        config=markers,
    )
    raise SystemExit(0)


def _field(ours: Flag) -> tuple[str, Any, Any]:
    """A field whose help has the default that really applies, and not the one in its declaration."""
    marks = [tyro.conf.arg(name=ours.name, metavar=ours.metavar, help=ours.help, help_behavior_hint="")]
    if ours.positional:
        marks.append(tyro.conf.Positional)
    if ours.field.default is False:
        marks.append(tyro.conf.FlagCreatePairsOff)
    hint = ours.hint | None if ours.field.default is None else ours.hint
    return ours.field.name, Annotated[hint, *marks], dataclasses.field(default=ours.field.default)
