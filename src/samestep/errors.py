"""Errors whose message is all that a user needs: the command shows them without a traceback."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

# For each verdict of `verify`, `diff` and `check`. The errors below have the other statuses.
EXIT_STATUS = {"passed": 0, "same": 0, "failed": 1, "different": 1, "cannot tell": 3}


@dataclass(frozen=True)
class Remedy:
    """A command that does what the user meant. The door that they came in by spells it, below the message."""

    purpose: str  # such as "To continue it"; empty where the message says it all
    changes: Mapping[str, Any] = field(default_factory=dict)  # to the user's own flags; None leaves one out
    words: tuple[str, ...] = ()  # or else another command, after `samestep`


def retry(purpose: str = "", /, **changes: Any) -> Remedy:
    """The user's own command with these flags changed: `retry(resume=True)`, or `retry(ranks=None)` to drop one.

    It is not shown if the command has no such flag, or if a flag to drop came from elsewhere, such as --config.
    """
    return Remedy(purpose, changes)


def instead(purpose: str, *words: object) -> Remedy:
    """Another command: `instead("To replay it", "audit", run)`."""
    return Remedy(purpose, words=tuple(map(str, words)))


class SamestepError(Exception):
    exit_status = 1

    def __init__(self, message: str = "", *remedies: Remedy) -> None:
        super().__init__(message)
        self.remedies = remedies


class UsageError(SamestepError, ValueError):
    """Bad usage or input. The message names the cause and the remedy."""

    exit_status = 2


class NewerFormat(UsageError):
    """A later samestep wrote this file, so it must not be taken for a damaged one."""


class RunError(SamestepError, RuntimeError):
    """Work that had started could not go on."""


class HostsChanged(RunError):
    """Another host has stopped the job, which has saved. torchrun carries on only if its ranks fail."""

    exit_status = 75  # EX_TEMPFAIL


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def count_of(number: int, noun: str) -> str:
    """Write "1 step" or "2,000 steps"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}es" if noun.endswith("ch") else f"{number:,} {noun}s"


def flag_words(name: str, value: Any) -> list[str]:
    """Spell a flag and its value as on a command line."""
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [flag(name), *map(str, value if isinstance(value, list | tuple) else [value])]


def require(config: object, names: Iterable[str], holds: Callable[[Any], bool], wanted: str) -> None:
    """Refuse any of these fields of `config` that is set and is not as wanted."""
    for name in names:
        value = getattr(config, name)
        if isinstance(value, float) and not abs(value) <= 1e30:  # fp32 must hold it, with room to compute
            raise UsageError(f"{flag(name)} must be a finite number, at most 1e30 in size, not {value}")
        if value is not None and not holds(value):
            raise UsageError(f"{flag(name)} must be {wanted}, not {value}")
