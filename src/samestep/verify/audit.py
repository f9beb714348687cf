"""`samestep audit`: take a run's steps again, and compare them with what its folder says.

A *stretch* is the steps from one checkpoint, or from the first weights, to the next checkpoint or the log's end.
"""

import glob
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from samestep.config.flags import Settings
from samestep.config.recipe import Changes, describe, other_run
from samestep.data import hub
from samestep.errors import UsageError, count_of, flag, retry
from samestep.mesh.launch import launch
from samestep.ops import portable
from samestep.run.memory import require_room
from samestep.run.plan import Notify, plan
from samestep.run.spec import RunSpec
from samestep.run.start import Replay
from samestep.run.stored import StoredRun
from samestep.upgrade.run import CORRECTED, may_read_otherwise
from samestep.verify.claims import Claims, read_claims
from samestep.verify.stretch import Stretch, replay_stretches

FORMAT = 1


@dataclass
class Audit:
    run: str
    verdict: str = "cannot tell"
    reason: str = ""
    first_difference: int | None = None  # a step
    stretches: list[Stretch] = field(default_factory=list)  # those that were tried, in order

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}


def audit(
    run: Path,
    flags: Settings,
    steps: Sequence[int],
    notify: Notify,
    warn: Notify,
    done: Callable[[Stretch], None],
) -> Audit:
    """Replay the stretches that hold `steps`, or all, up to the first that differs. `done` hears of each."""
    stored = StoredRun(run, warn)
    claims = read_claims(stored)
    last = max([claims.summary.get("step", 0), *claims.rows, *claims.checkpoints])
    if outside := [step for step in steps if not 1 <= step <= last]:
        raise UsageError(
            f"--step {outside[0]} is not in {run}, which has steps 1 to {last}", retry(step=None)
        )
    edges = sorted({0, *claims.checkpoints, last})
    chosen = [Stretch(a, b) for a, b in pairwise(edges) if not steps or any(a < step <= b for step in steps)]
    if not chosen:
        return Audit(str(run), reason="the run has taken no step yet")
    if obstacle := _obstacle(stored.config.settings, flags, claims):
        return Audit(str(run), reason=obstacle)

    spec = _spec(stored, flags, chosen[0], notify)
    changes = other_run(claims.facts.get("recipe", {}), spec.recipe)
    if "corpus" in changes and may_read_otherwise(claims.facts["format"]):
        return Audit(
            str(run), reason=f"the corpus gives other ids. If its files have not changed: {CORRECTED}"
        )
    if chosen[0].start < (step := spec.record.corrected_at):
        return Audit(
            str(run), reason=f"up to step {step} an earlier samestep read other ids; name a later --step"
        )

    require_room(spec, warn)
    work = (spec, claims, chosen, done)
    stretches = replay_stretches(*work) if spec.ranks == 1 else launch(replay_stretches, spec.ranks, *work)[0]
    return _conclude(str(run), stretches, changes, claims.doubt, last)


def _obstacle(settings: Settings, flags: Settings, claims: Claims) -> str | None:
    """Why no step can be replayed, if that is so."""
    compiled = settings.get("compile")
    if settings.get("ops") != "portable" and flags.get("compile", compiled) != compiled:
        raise UsageError(
            "--compile is part of this run's recipe, as it is of any without --ops portable",
            retry(compile=None),
        )
    version = claims.facts.get("recipe", {}).get("portable_version", portable.VERSION)
    if version != portable.VERSION:
        return f"the run has version {version} of --ops portable, and this samestep has {portable.VERSION}"
    for name in ("corpus", "val"):
        if gone := [path for path in (settings | flags).get(name, ()) if not _is_here(path)]:
            if name in flags:
                raise UsageError(f"{flag(name)} {gone[0]} does not exist")
            return f"{gone[0]} is not here; say where it is with {flag(name)}"
    return None


def _is_here(argument: str) -> bool:
    path = os.path.expanduser(argument)
    return hub.is_dataset(argument) or os.path.exists(path) or bool(glob.glob(path, recursive=True))


def _spec(stored: StoredRun, flags: Settings, first: Stretch, notify: Notify) -> RunSpec:
    """If the first weights cannot be had, `first` is marked so, and the other stretches go ahead."""
    try:
        return plan(Replay(stored, flags, first.start == 0, notify))
    except UsageError as error:
        if first.start or "init" in flags or "init" not in stored.config.settings:
            raise
        spec = plan(Replay(stored, flags, False, notify))
        first.verdict = "cannot tell"
        first.reason = f"it needs the first weights, which --init can name: {error}"
        return spec


def _conclude(run: str, stretches: list[Stretch], changes: Changes, doubt: str | None, steps: int) -> Audit:
    causes = [f"this is not the recipe that the run recorded: {describe(changes)}"] if changes else []
    if (last := stretches[-1]).verdict == "different":
        reason = "; ".join([f"at step {last.step}, {last.reason}", *causes])
        return Audit(run, "different", reason, last.step, stretches)
    if causes:
        return Audit(run, "different", causes[0], None, stretches)
    if unknown := [each for each in stretches if each.verdict != "same"]:
        return Audit(run, "cannot tell", f"{unknown[0].name}: {unknown[0].reason}", None, stretches)
    if doubt:
        return Audit(run, "cannot tell", doubt, None, stretches)
    count = sum(each.stop - each.start for each in stretches)
    replayed = count_of(count, "step") if count == steps else f"{count} of the run's {steps} steps"
    return Audit(run, "same", f"{replayed} replayed, bit for bit", None, stretches)
