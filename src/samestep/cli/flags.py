"""The flags that `train` and `verify` share."""

import dataclasses
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro

from samestep.cli.parse import parse
from samestep.config.file import ALIASES, TYPES, ConfigFile, read_config
from samestep.config.flags import SECTIONS, Settings
from samestep.config.origins import Flags, Origin
from samestep.config.presets import PRESETS
from samestep.data.tokenizer import looks_like_tokenizer
from samestep.errors import UsageError

_INPUTS = tyro.conf.arg(metavar="[TOKENIZER.json] CORPUS ...", help_behavior_hint="")
# What --help shows. --help-all shows every flag.
COMMON = {
    *("tokenizer", "text_field", "fields", "val"),
    *("init", "lora", "model", "dim", "layers", "seq"),
    *("steps", "epochs", "batch", "micro_batch", "seed"),
    *("optimizer", "max_lr", "ranks", "zero"),
}


@dataclass(frozen=True)
class Sources:
    inputs: tyro.conf.Positional[Annotated[tuple[str, ...], _INPUTS]] = ()
    """Files, folders or globs. With none, Python's own reference text."""
    config: Path | None = None
    """A TOML file of flags, such as a run's config.toml. Flags given here win."""
    preset: str | None = None
    """A named recipe: small, shakespeare, medium, gpt2 or eqprop. Flags and --config win."""


T = TypeVar("T", bound=Sources)


def _name(argument: str) -> str:
    return argument[2:].partition("=")[0].replace("-", "_")


def parse_training(own: type[T], argv: Sequence[str], command: str) -> tuple[T, Settings, ConfigFile]:
    """Return the command's own options, the training flags that were given, and those of --preset and --config."""
    argv = [
        f"--{ALIASES[_name(each)].replace('_', '-')}{each[2 + len(_name(each)) :]}"
        if each.startswith("--") and _name(each) in ALIASES
        else each
        for each in argv
    ]
    if {"-h", "--help"} & set(argv):
        parse(_common_flags(own), ["--help"], command)
    argv = ["--help" if each == "--help-all" else each for each in argv]
    fields = [_section(name, cls) for name, cls in SECTIONS.items()]
    everything = dataclasses.make_dataclass("Options", fields, bases=(own,), frozen=True)
    everything.__doc__ = own.__doc__
    options: Any = parse(everything, argv, command)

    named = {_name(each) for each in argv if each.startswith("--")}
    values = {name: value for section in SECTIONS for name, value in vars(getattr(options, section)).items()}
    flags = {name: values[name] for name in TYPES if named & {name, f"no_{name}"}}
    inputs = list(options.inputs)
    if inputs and looks_like_tokenizer(inputs[0]):
        if "tokenizer" in flags:
            raise UsageError(f"both {inputs[0]} and --tokenizer name a tokenizer; keep one")
        flags["tokenizer"] = inputs.pop(0)
    if inputs:
        flags["corpus"] = (*inputs, *flags.get("corpus", ()))
    if options.preset and options.preset not in PRESETS:
        raise UsageError(f"there is no preset {options.preset!r}; choose from {', '.join(PRESETS)}")
    file = read_config(options.config) if options.config else ConfigFile()
    base = Flags.of(PRESETS.get(options.preset, {}), Origin.FILE).overlay(
        Flags.of(file.settings, Origin.FILE)
    )
    return options, flags, ConfigFile(base.values, file.record)


def _common_flags(own: type[Sources]) -> type:
    """A dataclass whose help is the command's own options, then the COMMON flags in one list."""
    copies = tuple(_copy(cls, hidden=TYPES.keys() - COMMON) for cls in reversed(SECTIONS.values()))
    common: Any = dataclasses.make_dataclass("Common", [], bases=copies, frozen=True)
    heading = tyro.conf.arg(help="--help-all lists the rest: schedules, precision, logging, checkpoints.")
    group = ("common", Annotated[common, heading], dataclasses.field(default_factory=common))
    options = dataclasses.make_dataclass("Options", [group], bases=(own,), frozen=True)
    options.__doc__ = own.__doc__
    return options


def _section(name: str, cls: Any) -> tuple[str, Any, Any]:
    copy = _copy(cls)
    return name, Annotated[copy, tyro.conf.arg(help=cls.__doc__)], dataclasses.field(default_factory=copy)


def _copy(cls: Any, hidden: Container[str] = ()) -> Any:
    """A section of flags without its checks, which make sense only once all layers are merged."""
    # A flag that defaults to None gives its default in its own words.
    quiet = tyro.conf.arg(help_behavior_hint="")
    changed = [
        (f.name, Annotated[f.type, tyro.conf.Suppress if f.name in hidden else quiet], f.default)
        for f in dataclasses.fields(cls)
        if f.default is None or f.name in hidden
    ]
    namespace = {"__post_init__": lambda self: None, "__doc__": cls.__doc__}
    return dataclasses.make_dataclass(cls.__name__, changed, bases=(cls,), namespace=namespace, frozen=True)
