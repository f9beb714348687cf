"""What `Stepper` and the drop-ins stored in earlier releases. docs/reference/formats.md describes today's formats."""

from collections.abc import Mapping
from typing import Any

from samestep.errors import NewerFormat

LIBRARY_VERSION = 3  # of a manifest's "library"
RECORD_VERSION = 2  # of a drop-in's record in its framework's checkpoint


def library(stored: Mapping[str, Any], where: object) -> dict[str, Any]:
    """The "library" of a `Stepper`'s manifest, in today's version."""
    upgraded = {"version": 1, **stored}  # which had no number
    _require_known(upgraded["version"], LIBRARY_VERSION, where)
    if upgraded["version"] < 2:
        upgraded["frozen"] = {}  # they lie with the other weights
    if upgraded["version"] < 3:
        upgraded["samples"] = None
    return upgraded


def record(stored: Mapping[str, Any], where: object) -> dict[str, Any]:
    """A drop-in's record, in today's version."""
    _require_known(stored["version"], RECORD_VERSION, where)
    if stored["version"] < 2:
        return {**stored, "samples": None, "frozen": {}, "groups_by_micro_batch": True}
    return dict(stored)


def _require_known(version: int, newest: int, where: object) -> None:
    if version > newest:
        raise NewerFormat(f"{where} was written by a newer samestep. Upgrade samestep")
