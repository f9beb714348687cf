"""Flags as TOML. Keys are the flags' names, with or without their sections."""

import difflib
import json
import tomllib
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import tomli_w

from samestep.config.flags import SECTIONS, Settings, TrainConfig
from samestep.config.record import Phase
from samestep.data.decode import read_text
from samestep.errors import NewerFormat, UsageError, flag
from samestep.models.kinds import OWN_SECTIONS

FORMAT = 2
UNSET: dict[str, Any] = {}  # in a phase, for a flag that had no value then, since TOML has no null
ALIASES = {"lr": "max_lr"}
TYPES = {name: hint for cls in SECTIONS.values() for name, hint in typing.get_type_hints(cls).items()}
WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text in quotes"}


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


def read_config(path: Path) -> Settings:
    try:
        document = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    written_by_a_run = "format" in document
    if (found := document.pop("format", FORMAT)) not in range(1, FORMAT + 1):
        raise NewerFormat(
            f"{path} has format {found!r}, and this samestep reads up to {FORMAT}; upgrade samestep"
        )
    if written_by_a_run and isinstance(document.get("data"), dict):
        document["data"].pop("reading", None)
    record = _record(document.pop("record", {}), path)
    settings = _settings(document, path)
    if written_by_a_run and {"micro_batch", "vocab_size", "val_tokens"} <= settings.keys():
        if found == 1 and "init" in settings:  # --init of an adapter merged it then
            settings.setdefault("lora", 0)
        for section in OWN_SECTIONS.keys() & document.keys():
            settings = OWN_SECTIONS[section].IF_ABSENT | settings
    return settings | record


def _record(table: Any, path: Path) -> Settings:
    try:
        record = {"init_sha256": _converted(table["init_sha256"], str)} if "init_sha256" in table else {}
        record |= {
            name: _converted(table[name], int) for name in ("branched_at", "corrected_at") if name in table
        }
        ends = [_converted(phase["until"], int) for phase in table.get("earlier", ())]
        if table.keys() - {"earlier", *record} or ends != sorted(set(ends)):
            raise KeyError
    except (TypeError, KeyError, AttributeError) as error:
        raise UsageError(f"{path}: [record] is not as a run wrote it; restore it, or remove it") from error
    phases: list[Phase] = [
        {
            "until": until,
            **_settings({key: phase[key] for key in phase if phase[key] != UNSET and key != "until"}, path),
        }
        | {key: None for key in phase if phase[key] == UNSET}
        for until, phase in zip(ends, table.get("earlier", ()), strict=True)
    ]
    return record | ({"earlier": tuple(phases)} if phases else {})


def _settings(document: Mapping[str, Any], path: Path) -> Settings:
    settings: Settings = {}
    for key, value in _entries(document, path):
        name = key.replace("-", "_")
        value = str(value) if name == "tokens" else value  # 1e9 as well as "1B"
        name = ALIASES.get(name, name)
        if name not in TYPES:
            if name in ("out", "resume", "stop_after", "preset", "config", "dry_run", "from"):
                raise UsageError(f"{path}: give {key!r} on the command line, as {flag(name)}")
            close = difflib.get_close_matches(name.lower(), TYPES, 1)
            hint = f"did you mean {close[0]!r}?" if close else "`samestep train --help-all` lists them"
            raise UsageError(f"{path}: unknown key {key!r}; {hint}")
        if name in settings:
            raise UsageError(f"{path}: {name} is set twice; keep one")
        try:
            settings[name] = _converted(value, TYPES[name])
        except (TypeError, OverflowError) as error:
            raise UsageError(f"{path}: {key} must be {error}, not {value!r}") from error
    return settings


def config_text(config: TrainConfig, unused: frozenset[str]) -> str:
    """Every flag that has a value and a meaning for this run."""
    sections = {
        section: {k: v for k, v in config.settings(section).items() if v is not None and k not in unused}
        for section in SECTIONS
    }
    sections["record"] = {name: value for name, value in asdict(config.record).items() if value}
    for phase in sections["record"].get("earlier", ()):
        phase |= {name: UNSET for name, value in phase.items() if value is None}
    text = tomli_w.dumps({"format": FORMAT, **{section: keys for section, keys in sections.items() if keys}})
    return text.encode("utf-8", "replace").decode()  # a file's name need not be text
