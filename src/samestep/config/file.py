"""Flags as TOML. Keys are the flags' names, with or without their sections."""

import json
import tomllib
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import tomli_w

from samestep.config.flags import SECTIONS, Settings, TrainConfig
from samestep.config.synonyms import meaning_of
from samestep.data.decode import read_text
from samestep.errors import NewerFormat, UsageError, flag
from samestep.upgrade import run as upgrade

FORMAT = 2
UNSET: dict[str, Any] = {}  # in a phase, for a flag that had no value then, since TOML has no null
ALIASES = {"lr": "max_lr"}
NOT_IN_FILES = ("out", "resume", "stop_after", "preset", "config", "dry_run", "from")
TYPES = {name: hint for cls in SECTIONS.values() for name, hint in typing.get_type_hints(cls).items()}
WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text in quotes"}


@dataclass(frozen=True)
class Record:
    """What a run's config.toml holds beside the flags of its last phase."""

    earlier: tuple[Settings, ...] = ()  # the other phases, as `samestep/earlier.py` describes
    derived: tuple[str, ...] = ()  # the flags that were worked out from others, and follow them
    corpus_sha256: tuple[str, ...] = ()  # the fingerprint of each corpus that the run reads, in turn
    init_sha256: str | None = None  # of the weights that --init named
    branched_at: int = 0  # the step of the checkpoint that --from named
    corrected_at: int = 0  # up to this step an earlier release read other ids, so no replay can follow it


@dataclass(frozen=True)
class ConfigFile:
    settings: Settings = field(default_factory=dict)
    record: Record = field(default_factory=Record)


def _converted(value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, or a TypeError that says what is wanted."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _converted(value, options[0])  # the other is None, which TOML cannot say
    if origin is Literal:
        if not any(value == option and type(value) is type(option) for option in options):
            raise TypeError(f"one of {', '.join(map(json.dumps, options))}")
        return value
    if origin is tuple:
        any_length = options[-1] is ...
        items = [value] if any_length and isinstance(value, str) else value
        if not isinstance(items, list) or not (any_length or len(items) == len(options)):
            raise TypeError("a list" if any_length else f"a list of {len(options)}")
        return tuple(_converted(item, options[0]) for item in items)
    if hint is float and type(value) is int:
        return float(value)
    if hint is int and type(value) is float and value.is_integer():
        return int(value)
    if type(value) is not hint:
        raise TypeError(WORDS[hint])
    return value


def _entries(document: Mapping[str, Any], path: Path) -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        if isinstance(value, dict) and key in SECTIONS:
            yield from value.items()
        elif not isinstance(value, dict) or key in TYPES:
            yield key, value
        else:
            raise UsageError(f"{path}: unknown section [{key}]; the sections are {', '.join(SECTIONS)}")


def read_config(path: Path) -> ConfigFile:
    try:
        document = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    found = document.get("format", FORMAT)
    if found not in range(1, FORMAT + 1):
        raise NewerFormat(
            f"{path} has format {found!r}, and this samestep reads up to {FORMAT}; upgrade samestep"
        )
    try:
        document = upgrade.config(document)
        record = _record(document.pop("record", {}), path)
    except (TypeError, KeyError, AttributeError) as error:
        raise UsageError(f"{path}: [record] is not as a run wrote it; restore it, or remove it") from error
    document.pop("format", None)
    return ConfigFile(_settings(document, path), record)


def _record(table: Any, path: Path) -> Record:
    hints = typing.get_type_hints(Record)
    facts = {name: _converted(value, hints[name]) for name, value in table.items() if name != "earlier"}
    earlier, end = [], 0
    for entry in table.get("earlier", ()):
        if _converted(entry["until"], int) <= end:
            raise TypeError("phases in the order of their steps")
        end = int(entry.pop("until"))
        unset = [name for name in entry if entry[name] == UNSET]
        values = _settings({name: entry[name] for name in entry if name not in unset}, path)
        earlier.append({"until": end, **values, **dict.fromkeys(unset)})
    return Record(tuple(earlier), **facts)


def _settings(document: Mapping[str, Any], path: Path) -> Settings:
    settings: Settings = {}
    for key, value in _entries(document, path):
        name = key.replace("-", "_")
        value = str(value) if name == "tokens" else value  # 1e9 as well as "1B"
        name = ALIASES.get(name, name)
        if name not in TYPES:
            meaning = meaning_of(name, [*TYPES, *NOT_IN_FILES])
            if meaning and meaning.ours in NOT_IN_FILES:
                raise UsageError(f"{path}: give {key!r} on the command line, as {flag(meaning.ours)}")
            hint = meaning.hint(repr) if meaning else "`samestep train --help-all` lists them"
            raise UsageError(f"{path}: unknown key {key!r}; {hint}")
        if name in settings:
            raise UsageError(f"{path}: {name} is set twice; keep one")
        try:
            settings[name] = _converted(value, TYPES[name])
        except (TypeError, OverflowError) as error:
            raise UsageError(f"{path}: {key} must be {error}, not {value!r}") from error
    return settings


def config_text(config: TrainConfig, record: Record, unused: frozenset[str]) -> str:
    """Write a run's config.toml: every flag that has a value and a meaning for it, and its record."""
    sections = {
        section: {k: v for k, v in config.settings(section).items() if v is not None and k not in unused}
        for section in SECTIONS
    }
    sections["record"] = {name: value for name, value in asdict(record).items() if value}
    for phase in sections["record"].get("earlier", ()):
        phase |= {name: UNSET for name, value in phase.items() if value is None}
    text = tomli_w.dumps({"format": FORMAT, **{section: keys for section, keys in sections.items() if keys}})
    return text.encode("utf-8", "replace").decode()  # a file's name need not be text
