"""The flags of a dataclass, as data: for parsing, for help, and for the reference in the manual."""

import ast
import dataclasses
import functools
import inspect
import itertools
import types
import typing
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import tyro

from samestep.eqprop.config import DEFAULTS as EQPROP_DEFAULTS
from samestep.errors import flag, flag_words


@dataclass(frozen=True)
class Flag:
    name: str  # as it is typed, but with underscores
    field: dataclasses.Field[Any]
    section: type  # the dataclass that has the field
    hint: Any  # its type, without None
    positional: bool
    metavar: str | None

    @property
    def label(self) -> str:
        return (self.metavar or self.name.upper()) if self.positional else flag(self.name)

    @property
    def required(self) -> bool:
        return self.field.default is dataclasses.MISSING

    @property
    def count(self) -> int | None:
        """How many values it takes, or None for any number."""
        if typing.get_origin(self.hint) is tuple:
            return None if ... in typing.get_args(self.hint) else len(typing.get_args(self.hint))
        return 0 if self.hint is bool else 1

    @property
    def item(self) -> Any:
        """The type of one value."""
        return typing.get_args(self.hint)[0] if typing.get_origin(self.hint) is tuple else self.hint

    @property
    def choices(self) -> list[str]:
        return list(map(str, typing.get_args(self.item))) if typing.get_origin(self.item) is Literal else []

    @property
    def meaning(self) -> str:
        return _docstrings(self.section)[self.field.name].partition("Default: ")[0].strip()

    @property
    def default(self) -> str:
        """What applies when it is not given, in words; empty for nothing.

        A default that depends on the run is told by the field's docstring, after "Default: ".
        """
        value = self.field.default
        text = _docstrings(self.section)[self.field.name].partition("Default: ")[2].removesuffix(".")
        if not text and not self.required and value not in (None, (), "") and value is not False:
            text = self._spelled(value)
        if hasattr(self.section, "ROLE") and EQPROP_DEFAULTS.get(self.name, value) != value:
            text += f"; {self._spelled(EQPROP_DEFAULTS[self.name])} under --rule eqprop"
        return text

    @property
    def help(self) -> str:
        return f"{self.meaning} Default: {self.default}.".strip() if self.default else self.meaning

    def _spelled(self, value: Any) -> str:
        return "on" if value is True else " ".join(flag_words(self.name, value)[1:])


def flags_of(section: type) -> list[Flag]:
    """List a dataclass's flags. Those of a nested one have no prefix."""
    flags, hints = [], typing.get_type_hints(section, include_extras=True)
    for field in dataclasses.fields(section):
        hint, marks = hints[field.name], []
        if typing.get_origin(hint) is Annotated:
            hint, *marks = typing.get_args(hint)
        if typing.get_origin(hint) in (types.UnionType, typing.Union):
            hint = typing.get_args(hint)[0]  # the other is None
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            flags += flags_of(hint)
            continue
        named: Any = next((mark for mark in marks if hasattr(mark, "metavar")), tyro.conf.arg())
        positional = tyro.conf.Positional in marks
        flags.append(Flag(named.name or field.name, field, section, hint, positional, named.metavar))
    return flags


@functools.cache
def _docstrings(section: type) -> dict[str, str]:
    """The text under each field, on one line. Python keeps those only in the source."""
    texts = dict.fromkeys((field.name for field in dataclasses.fields(section)), "")
    for cls in filter(dataclasses.is_dataclass, reversed(section.__mro__)):
        (definition,) = ast.parse(inspect.getsource(cls)).body
        assert isinstance(definition, ast.ClassDef)
        for above, below in itertools.pairwise(definition.body):
            if isinstance(above, ast.AnnAssign) and isinstance(below, ast.Expr):
                texts[ast.unparse(above.target)] = " ".join(ast.literal_eval(below.value).split())
    return texts
