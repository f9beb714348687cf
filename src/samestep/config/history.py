"""A run's history: its flags, phase by phase. A branch or a longer resume adds a phase, and never alters a past one."""

import bisect
import functools
import itertools
import json
from collections.abc import Collection
from dataclasses import dataclass, replace

from samestep.config.file import ConfigFile
from samestep.config.flags import Settings, TrainConfig, with_role
from samestep.config.origins import Flags, Origin
from samestep.config.resolve import unused_in
from samestep.earlier import as_earlier


@dataclass(frozen=True)
class Phase:
    """The steps from `first_step` to the next phase. Once they are taken, its flags are complete."""

    first_step: int
    flags: Flags

    @functools.cached_property
    def config(self) -> TrainConfig:
        return TrainConfig.of(self.flags.values)

    def updated(self, values: Settings) -> "Phase":
        return replace(self, flags=self.flags.updated(values))


History = tuple[Phase, ...]  # the first begins at step 1


def index_at(history: History, step: int) -> int:
    """Find the phase in which a step is taken."""
    return max(0, bisect.bisect_right([phase.first_step for phase in history], step) - 1)


def amend(history: History, after: int, given: Flags, anew: Collection[str] = ()) -> History:
    """Lay `given` over all steps after `after`, dividing the phase in which that lies.

    A flag that only repeats the last phase's value changes no other, so that a requeued job can repeat its command.
    The flags in `anew` hold for all those steps in any case.
    """
    index, last = index_at(history, after + 1), history[-1].flags.values
    past = [phase for phase in history if phase.first_step <= after]
    future = [replace(history[index], first_step=after + 1), *history[index + 1 :]]

    def amended(phase: Phase) -> Phase:
        own = phase.flags.values
        repeated = [name for name, value in given.values.items() if value == last.get(name) != own.get(name)]
        return replace(phase, flags=phase.flags.overlay(given.without(*set(repeated).difference(anew))))

    return (*past, *map(amended, future))


def relocate(history: History, now: Settings) -> History:
    """The last phase's files have moved, or been saved anew, as `now` says. Tell every phase that reads them."""
    last = history[-1].flags.values
    moved = [name for name in with_role("files") if name in now]
    return tuple(
        phase.updated({name: now[name] for name in moved if phase.flags.values.get(name) == last.get(name)})
        for phase in history
    )


def merge_equal(history: History) -> History:
    """Join neighbouring phases that take their steps alike."""
    groups = [list(group) for _, group in itertools.groupby(history, _bit_settings)]
    return tuple(replace(group[-1], first_step=group[0].first_step) for group in groups)


def _bit_settings(phase: Phase) -> Settings:
    """The flags that may differ between phases and that decide bits, in one spelling and as JSON values."""
    config = phase.config
    left_out = {"accum_steps", "tokens", "epochs", *unused_in(config)}
    if config.kernels.portable:
        left_out |= {"threads", "compile"}
    settings = config.settings() | {"batch": config.step.sequences}
    settings["skip_steps"] = sorted(set(config.step.skip_steps))
    names = [*with_role("recipe", "files"), "threads"]
    return json.loads(json.dumps({name: settings[name] for name in names if name not in left_out}))


def to_earlier(history: History) -> tuple[Settings, ...]:
    """Write the phases before the last as their differences from it."""
    stretches = [(later.first_step - 1, _bit_settings(phase)) for phase, later in itertools.pairwise(history)]
    return tuple(as_earlier(stretches, _bit_settings(history[-1])))


def from_file(file: ConfigFile, origin: Origin) -> History:
    """Make complete phases of a config's flags and its record."""
    phases, first_step = [], 1
    for entry in [*file.record.earlier, {}]:
        values = file.settings | entry | ({"accum_steps": 1} if "batch" in entry else {})
        until = values.pop("until", 0)
        values = {name: value for name, value in values.items() if value is not None}
        phases.append(Phase(first_step, Flags.of(values, origin, file.record.derived)))
        first_step = until + 1
    return tuple(phases)
