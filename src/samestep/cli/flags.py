"""The flags that `train` and `verify` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import tyro

from samestep.cli.catalog import flags_of
from samestep.cli.parse import HELP, build, given_values, show_help
from samestep.config.file import TYPES, ConfigFile, read_config
from samestep.config.flags import SECTIONS, Settings
from samestep.config.origins import Flags, Origin
from samestep.config.presets import PRESETS
from samestep.data.tokenizer import looks_like_tokenizer
from samestep.errors import UsageError, retry

_INPUTS = tyro.conf.arg(metavar="[TOKENIZER.json] CORPUS ...")
# What --help shows. --help-all shows every flag.
COMMON = {
    *("tokenizer", "text_field", "fields", "val"),
    *("init", "lora", "objective", "reward", "model", "dim", "layers", "seq"),
    *("steps", "epochs", "batch", "micro_batch", "seed"),
    *("optimizer", "max_lr", "ranks", "zero"),
}


@dataclass(frozen=True)
class Sources:
    inputs: tyro.conf.Positional[Annotated[tuple[str, ...], _INPUTS]] = ()
    """Files, folders or globs. With none, Python's own reference text."""
    config: Path | None = None
    """A TOML file of flags, such as a run's config.toml. Flags given here win."""
    preset: Literal[tuple(PRESETS)] | None = None  # type: ignore[valid-type]
    """A named recipe. Flags and --config win."""


T = TypeVar("T", bound=Sources)


def parse_training(own: type[T], argv: Sequence[str], command: str) -> tuple[T, Settings, ConfigFile]:
    """Return the command's own options, the training flags that were given, and those of --preset and --config."""
    sections = {name: (cls.__doc__, flags_of(cls)) for name, cls in SECTIONS.items()}
    training = [each for _, members in sections.values() for each in members]
    if HELP & set(argv):
        rest = "--help-all lists the rest: schedules, precision, logging, checkpoints."
        common = {"common": (rest, [each for each in training if each.name in COMMON])}
        show_help(own, command, flags_of(own), sections if "--help-all" in argv else common)
    values = given_values([*flags_of(own), *training], argv, command)
    options = build(own, values)

    flags = {name: values[name] for name in TYPES if name in values}
    if (name := flags.get("model")) and ":" not in name and not name.endswith(".py"):
        raise UsageError(
            f"--model takes FILE.py:NAME, which is code of your own, not {name}. --init starts from a trained model",
            retry(model=None, init=name),
        )
    inputs = list(options.inputs)
    if inputs and looks_like_tokenizer(inputs[0]):
        if "tokenizer" in flags:
            raise UsageError(
                f"both {inputs[0]} and --tokenizer name a tokenizer; keep one", retry(tokenizer=None)
            )
        flags["tokenizer"] = inputs.pop(0)
    if inputs:
        flags["corpus"] = (*inputs, *flags.get("corpus", ()))
    file = read_config(options.config) if options.config else ConfigFile()
    preset = PRESETS[options.preset] if options.preset else {}
    base = Flags.of(preset, Origin.FILE).overlay(Flags.of(file.settings, Origin.FILE))
    return options, flags, ConfigFile(base.values, file.record)
