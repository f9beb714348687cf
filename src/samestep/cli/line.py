"""The user's command line, split into its flags, so that it can be checked, changed and spelled again."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from samestep.cli.catalog import Flag
from samestep.config.file import ALIASES
from samestep.config.synonyms import meaning_of, trains
from samestep.errors import flag

TRUTHS = {"true": True, "false": False}  # which other trainers put after a switch
_FLAG = re.compile(r"--?[^\W\d][\w.-]*(=|$)")
_OVERRIDE = re.compile(r"[A-Za-z][\w.]*=")  # as torchtune and Hydra spell a flag


@dataclass(frozen=True)
class Given:
    """One flag with its values, as it was typed."""

    typed: str  # such as --no-bf16 or --learning_rate
    name: str  # bf16, learning_rate
    values: tuple[str, ...] = ()
    on: bool = True  # False after --no-

    def words(self) -> list[str]:
        if len(self.values) == 1 and (self.values[0].startswith("-") or not self.typed.startswith("-")):
            return [f"{self.typed}={self.values[0]}"]
        return [self.typed, *self.values]


@dataclass(frozen=True)
class CommandLine:
    command: str
    known: Mapping[str, Flag]  # the command's flags by name, without its positional arguments
    arguments: tuple[str, ...] = ()
    given: tuple[Given, ...] = ()
    rest: tuple[str, ...] = ()  # words that are not ours, such as the script of `check`

    @staticmethod
    def split(
        command: str, flags: Iterable[Flag], argv: Sequence[str], rest: Sequence[str] = ()
    ) -> "CommandLine":
        """Nothing is refused here. An unknown flag takes as many values as the one that it seems to mean."""
        line = CommandLine(
            command, {each.name: each for each in flags if not each.positional}, rest=tuple(rest)
        )
        arguments, given, words = list[str](), list[Given](), list(argv)
        while words:
            word = words.pop(0)
            if word == "--":
                arguments += words
                break
            if not line._is_flag(word):
                arguments.append(word)
                continue
            typed, equals, value = word.partition("=")
            each = line._named(typed)
            count = line._count(each.name)
            if equals:  # the words behind it are left alone, but for the rest of a pair
                values = (value, *_take(words, max(0, (count or 0) - 1)))
            elif count == 0 and words and words[0].lower() in TRUTHS and not os.path.exists(words[0]):
                values = _take(words, 1)
            else:
                values = _take(words, count)
            given.append(replace(each, values=values))
        return replace(line, arguments=tuple(arguments), given=tuple(given))

    def _is_flag(self, word: str) -> bool:
        name, _, value = word.partition("=")
        may_be_files = os.path.exists(word) or set(value) & set("*?[/")
        if trains(self.known) and _OVERRIDE.match(word) and not may_be_files:
            return meaning_of(name, self.known) is not None
        return bool(_FLAG.match(word))

    def _named(self, typed: str) -> Given:
        name = typed.lstrip("-").replace("-", "_")
        if ALIASES.get(name) in self.known:
            return Given(typed, ALIASES[name])
        return Given(typed, name.removeprefix("no_"), on=not name.startswith("no_"))

    def _count(self, name: str) -> int | None:
        meaning = meaning_of(name, self.known) if name not in self.known else None
        if meaning and "{}" not in meaning.value:
            return 0
        ours = meaning.ours if meaning else name
        return self.known[ours].count if ours and ours in self.known else 1

    def changed(self, changes: Mapping[str, Any]) -> "CommandLine | None":
        """Set these flags, and drop those that are None. None if that cannot be done on this command line."""
        present = {each.name for each in self.given}
        if any(name not in (present if value is None else self.known) for name, value in changes.items()):
            return None
        if pairs := changes.get("fields"):  # a new pair joins the user's, unless it maps the same name
            own = [pair for each in self.given if each.name == "fields" for pair in each.values]
            mapped = {pair.partition("=")[0] for pair in pairs} - {"metadata"}
            kept = [pair for pair in own if pair.partition("=")[0] not in mapped]
            changes = {**changes, "fields": list(dict.fromkeys([*kept, *pairs]))}
        new = [_spelled(name, value) for name, value in changes.items() if value is not None]
        place = next(
            (index for index, each in enumerate(self.given) if each.name in changes), len(self.given)
        )
        later = [each for each in self.given[place:] if each.name not in changes]
        line = replace(self, given=(*self.given[:place], *new, *later))
        return line if line.words() != self.words() else None

    def words(self) -> list[str]:
        """All after `samestep`. The arguments come first, where no flag's list can swallow them."""
        flags = [word for each in self.given for word in each.words()]
        if any(argument.startswith("-") for argument in self.arguments):
            return [self.command, *flags, "--", *self.arguments]
        return [self.command, *self.arguments, *flags, *self.rest]


def _take(words: list[str], most: int | None) -> tuple[str, ...]:
    """Remove values from the front of `words`, up to the next flag."""
    values = tuple(itertools.takewhile(lambda word: word != "--" and not _FLAG.match(word), words[:most]))
    del words[: len(values)]
    return values


def _spelled(name: str, value: Any) -> Given:
    if isinstance(value, bool):
        return Given(flag(name if value else f"no_{name}"), name, on=value)
    return Given(flag(name), name, tuple(map(str, value if isinstance(value, list | tuple) else [value])))
