"""Flags that know where each value came from, and how one source of them is laid over another."""

import enum
from collections.abc import Collection
from dataclasses import dataclass, field

from samestep.config.flags import Settings
from samestep.config.length import LENGTHS
from samestep.errors import UsageError, flag, retry

# A value that was derived from another flag is derived again when that flag changes.
FOLLOWS = {"min_lr": "max_lr", "kv_heads": "heads", "bf16": "ops", "flash": "ops"}


class Origin(enum.IntEnum):
    DERIVED = 0  # worked out from other flags, now or by a stored run
    DEFAULT = 1  # of the kind of model, of --init, or for conversations
    STORED = 2  # a stored run's
    FILE = 3  # in --preset or --config
    COMMAND = 4


@dataclass(frozen=True)
class Flags:
    """Some flags, unchecked. A flag that is not here has its dataclass's default."""

    values: Settings = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)

    @staticmethod
    def of(values: Settings, origin: Origin, derived: Collection[str] = ()) -> "Flags":
        return Flags(dict(values), {name: Origin.DERIVED if name in derived else origin for name in values})

    def origin(self, name: str) -> Origin:
        return self.origins.get(name, Origin.DERIVED)

    def is_chosen(self, name: str) -> bool:
        """Whether the user has settled this flag, now or in the run that goes on."""
        return self.origin(name) > Origin.DEFAULT

    def without(self, *names: str) -> "Flags":
        kept = [name for name in self.values if name not in names]
        return Flags({name: self.values[name] for name in kept}, {name: self.origins[name] for name in kept})

    def updated(self, values: Settings) -> "Flags":
        """Set these values, and displace no other. Each keeps its origin, and a new one counts as derived."""
        return Flags(self.values | values, dict.fromkeys(values, Origin.DERIVED) | self.origins)

    def overlay(self, upper: "Flags") -> "Flags":
        """Lay `upper` over these flags. Its None unsets one."""
        lower = self.without(*self._displaced_by(upper.values))
        merged = Flags(lower.values | upper.values, lower.origins | upper.origins)
        return merged.without(*(name for name, value in upper.values.items() if value is None))

    def _displaced_by(self, upper: Settings) -> set[str]:
        changed = {name for name, value in upper.items() if self.values.get(name) != value}
        displaced = {
            name
            for name, source in FOLLOWS.items()
            if source in changed and self.origin(name) == Origin.DERIVED
        }
        # The rest are ways to say one thing: the length, the width and the batch.
        lengths = [name for name in LENGTHS if upper.get(name) is not None]
        if len(lengths) > 1:
            raise UsageError(
                f"{' and '.join(map(flag, lengths))} each give the run's length; keep one",
                *(retry(**{name: None for name in lengths if name != kept}) for kept in lengths),
            )
        if lengths:
            displaced.update(LENGTHS)
        if changed & {"dim", "heads"}:
            displaced.add("head_dim")
        if "head_dim" in changed:
            displaced.add("dim" if "heads" in upper else "heads")
        if "batch" in changed:
            displaced.add("accum_steps")
        return displaced
