"""Laying one source of flags over another: defaults, a stored run, a preset, a file, the command line."""

import math

from samestep.config.flags import Settings
from samestep.config.length import LENGTHS
from samestep.config.record import record_change
from samestep.errors import UsageError, flag


def overlay(lower: Settings, upper: Settings) -> Settings:
    """`upper` wins, and what `lower` derived from a value that `upper` changes is dropped."""
    changed = {name for name, value in upper.items() if lower.get(name) != value}
    if len(lengths := [name for name in LENGTHS if upper.get(name) is not None]) > 1:
        raise UsageError(f"{' and '.join(map(flag, lengths))} each give the run's length; keep one")
    stale = set(LENGTHS if lengths else ())
    if changed & {"dim", "heads"}:
        stale |= {"head_dim"}
    if "head_dim" in changed:
        stale |= {"dim"} if "heads" in upper else {"heads"}
    if "heads" in changed and lower.get("kv_heads") == lower.get("heads"):
        stale |= {"kv_heads"}
    if "batch" in changed:
        stale |= {"accum_steps"}
    if "max_lr" in changed and math.isclose(lower.get("min_lr", -1) * 10, lower.get("max_lr", 0)):
        stale |= {"min_lr"}
    if "init" in changed:
        stale |= {"init_sha256"}
    if "earlier" in lower:  # a new value holds from the first step
        lower = lower | {"earlier": record_change(lower["earlier"], lower, upper, 0)}
    return {name: value for name, value in lower.items() if name not in stale} | upper
