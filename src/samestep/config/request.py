"""What the user asked `samestep train` for, and one spelling of the paths in it."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from samestep.config.file import Record
from samestep.config.flags import Settings
from samestep.config.origins import Flags, Origin
from samestep.config.secrets import looks_secret
from samestep.data import hub
from samestep.data.chat.template import BUILT_IN
from samestep.errors import UsageError
from samestep.models import user_code


@dataclass(frozen=True)
class Request:
    flags: Settings = field(default_factory=dict)
    base: Settings = field(default_factory=dict)  # a preset and a config file, which the flags override
    out: Path | None = None  # None for a run that is kept nowhere
    resume: bool = False
    stop_after: int | None = None
    parent: Path | None = None  # the checkpoint that --from names
    record: Record = field(default_factory=Record)  # of the config file, if a run wrote it

    def __post_init__(self) -> None:
        for pair in (self.base | self.flags).get("model_args") or ():
            if looks_secret(pair):
                name = pair.partition("=")[0] if "=" in pair else "has a value that"
                raise UsageError(
                    f"--model-args {name} looks like a secret, and would be written into "
                    "the config, the model file and the report. Put it in the environment, and read it from "
                    "os.environ in your module"
                )

    @property
    def given(self) -> Flags:
        """The flags over the base."""
        base = Flags().overlay(Flags.of(absolute(self.base), Origin.FILE, self.record.derived))
        if any("slices" in entry for entry in self.record.earlier):
            base = base.without("tp")  # which need not divide the slices of every phase
        return base.overlay(Flags.of(absolute(self.flags), Origin.COMMAND))


def absolute(settings: Settings) -> Settings:
    """Spell paths so that config.toml means the same from any folder."""

    def full(path: str) -> str:
        return path if hub.is_dataset(path) else os.path.abspath(os.path.expanduser(path))

    paths: Settings = {
        name: tuple(map(full, settings[name])) for name in ("corpus", "val") if name in settings
    }
    if settings.get("ckpt"):
        paths["ckpt"] = full(settings["ckpt"])
    for name in ("tokenizer", "init", "chat_template"):  # these may also be names, built in or on the hub
        value = settings.get(name)
        if value and value not in ("byte", "char", *BUILT_IN) and os.path.exists(full(value)):
            paths[name] = full(value)
    return settings | user_code.normalised(settings) | paths
