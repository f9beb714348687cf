"""What a config.toml holds beside the flags, so that it replays a run that was changed on the way.

A run that trained 6 steps and was then resumed with `--steps 10` has `steps = 10`, and

    [[record.earlier]]
    until = 6
    steps = 6

Each such *phase* gives the flags that had other values from the end of the phase before it up to step `until`.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Phase = dict[str, Any]


@dataclass(frozen=True)
class Record:
    earlier: tuple[Phase, ...] = ()  # in the order of their steps
    init_sha256: str | None = None  # of the weights that --init named
    branched_at: int = 0  # the step of the checkpoint that --from named
    corrected_at: int = 0  # up to this step an earlier release read other ids, so no replay can follow it


def phase_at(phases: Iterable[Phase], step: int) -> Phase:
    """The flags that had other values at this step than at the run's end."""
    phase = next((phase for phase in phases if step <= phase["until"]), {})
    return {name: value for name, value in phase.items() if name != "until"}


def record_change(
    phases: Sequence[Phase], before: Mapping[str, Any], after: Mapping[str, Any], step: int
) -> tuple[Phase, ...]:
    """The phases of a run that had the flags `before` and `phases` up to `step`, and goes on with `after`.

    Only the names in `after` are compared. With a `step` of 0, the new values hold for the whole run.
    """
    changed = {name: before[name] for name in after if name in before and not same(before[name], after[name])}
    recorded: list[Phase] = []
    for until in sorted({step, *(phase["until"] for phase in phases)} - {0}):
        values = phase_at(phases, until)
        if until <= step:
            values = changed | values
        else:
            values = {name: value for name, value in values.items() if name not in changed}
        if recorded and same(phase_at(recorded[-1:], 0), values):
            recorded.pop()
        recorded.append({"until": until, **values})
    while recorded and len(recorded[-1]) == 1:
        recorded.pop()
    return tuple(recorded)


def same(first: Any, second: Any) -> bool:
    """Equal as they are stored: a tuple comes back from JSON as a list."""
    return json.loads(json.dumps(first)) == json.loads(json.dumps(second))
