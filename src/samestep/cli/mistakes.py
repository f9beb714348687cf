"""Mistakes on a command line, all named at once, with the command that was meant if each has a likely mend."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from samestep.cli.catalog import Flag
from samestep.cli.line import TRUTHS, CommandLine, Given
from samestep.config.synonyms import meaning_of, trains
from samestep.errors import UsageError, flag, retry

NOUNS = {int: "a whole number", float: "a number"}


@dataclass(frozen=True)
class Mistake:
    problem: str
    changes: dict[str, Any] | None = None  # that mend it, as for `retry`


def refuse_mistakes(line: CommandLine, positional: Sequence[Flag]) -> None:
    found = [mistake for each in line.given if (mistake := _in_flag(each, line))]
    if not found:  # or else a stray argument may be a wrong flag's value
        _count_arguments(line, positional)
        return
    message = "\n       ".join(dict.fromkeys(mistake.problem for mistake in found))
    if any(mistake.changes is None for mistake in found):
        raise UsageError(message)
    changes = {name: value for mistake in found for name, value in (mistake.changes or {}).items()}
    raise UsageError(message, retry(**changes))


def _count_arguments(line: CommandLine, positional: Sequence[Flag]) -> None:
    usage = " ".join(["samestep", line.command, *(each.label for each in positional), "[FLAGS]"])
    if missing := [each for each in positional[len(line.arguments) :] if each.required]:
        raise UsageError(f"{missing[0].label} is missing. {missing[0].meaning}\nusage: {usage}")
    if all(each.count for each in positional) and (extra := line.arguments[len(positional) :]):
        raise UsageError(f"{extra[0]!r} is one argument too many, or lacks its flag\nusage: {usage}")


def _in_flag(given: Given, line: CommandLine) -> Mistake | None:
    if given.name in line.known and given.typed.startswith("--"):
        return _in_values(given, line.known[given.name])
    unknown, meaning = f"{line.command} has no {given.typed}", meaning_of(given.name, line.known)
    if not meaning:
        more = "--help-all" if trains(line.known) else "--help"
        return Mistake(f"{unknown}; `samestep {line.command} {more}` lists its flags")
    if not meaning.ours:
        return Mistake(f"{unknown}; {meaning.remark}", {given.name: None} if meaning.needless else None)

    ours, dropped = line.known[meaning.ours], {given.name: None}
    problem = f"{unknown}; {meaning.hint(flag)}"
    values = tuple(meaning.value.format(value) for value in given.values)
    if "{}" not in meaning.value:  # their switch is a value of ours
        if not _is_on(given):
            return Mistake(f"{unknown}; leave it out", dropped)
        values = (meaning.value,)
    if ours.count == 0 and set(map(str.lower, values)) <= TRUTHS.keys():
        return Mistake(problem, dropped | {ours.name: _is_on(given)})
    if further := _in_values(replace(given, typed=ours.label, values=values), ours):
        return Mistake(f"{problem} {further.problem}", further.changes and dropped | further.changes)
    return Mistake(problem, dropped | {ours.name: values})


def _is_on(given: Given) -> bool:
    return given.on == all(TRUTHS.get(value.lower(), True) for value in given.values)


def _in_values(given: Given, ours: Flag) -> Mistake | None:
    if ours.count == 0:
        if not given.values:
            return None
        mend = {ours.name: _is_on(given)} if given.values[0].lower() in TRUTHS else None
        return Mistake(f"{given.typed} takes no value; give {ours.label} or {flag(f'no_{ours.name}')}", mend)
    wanted = f"one of {', '.join(ours.choices)}" if ours.choices else NOUNS.get(ours.item, "a value")
    if not given.on:
        return Mistake(f"{ours.label} is no switch, and takes {wanted}. {ours.help}")
    if ours.count not in (None, len(given.values)):
        return Mistake(
            f"{given.typed} needs {wanted if ours.count == 1 else f'{ours.count} values'}. {ours.help}"
        )
    for value in given.values:
        if not _fits(value, ours):
            nearest = _nearest(value, ours) if ours.count == 1 else None
            return Mistake(
                f"{given.typed} takes {wanted}, not {value!r}", {ours.name: nearest} if nearest else None
            )
    return None


def _fits(value: str, ours: Flag) -> bool:
    if ours.item not in NOUNS:
        return not ours.choices or value in ours.choices
    try:
        ours.item(value)
    except ValueError:
        return False
    return True


def _nearest(value: str, ours: Flag) -> str | None:
    """adamw for adamw_torch, and 1000 for 1e3."""
    if ours.choices:
        begun = [choice for choice in ours.choices if value.lower().startswith(f"{choice}_")]
        return next(iter(begun or difflib.get_close_matches(value.lower(), ours.choices, cutoff=0.7)), None)
    try:
        return str(int(number)) if (number := float(value)).is_integer() else None
    except ValueError:
        return None
