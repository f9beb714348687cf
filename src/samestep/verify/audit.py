"""`samestep audit`: take a run's steps again, and compare them with what its folder says.

A *stretch* is the steps from one checkpoint, or from the first weights, to the next checkpoint or the log's end.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from samestep.config.flags import Settings
from samestep.config.recipe import differences
from samestep.errors import UsageError, flag
from samestep.mesh.launch import launch
from samestep.ops import portable
from samestep.report.metrics import read_metrics, read_summary
from samestep.run import replay
from samestep.run.resume import StoredRun, read_run_config
from samestep.run.run_folder import CONFIG
from samestep.run.spec import Notify, RunSpec
from samestep.verify.stretch import Claims, Stretch, replay_stretches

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
    stored = replay.stored_run(run, warn)
    checkpoints = replay.checkpoints(run)
    batches = _eval_batches(stored.settings, checkpoints.values())
    claims = Claims(checkpoints, read_metrics(run, warn), read_summary(run) or {}, batches)
    edges = sorted(
        {0, *claims.checkpoints, claims.summary.get("step", 0), *(row["step"] for row in claims.rows[-1:])}
    )
    edges = [edge for edge in edges if edge in (0, edges[-1], *claims.checkpoints)]
    if outside := [step for step in steps if not 1 <= step <= edges[-1]]:
        raise UsageError(f"--step {outside[0]} is not in {run}, which has steps 1 to {edges[-1]}")
    chosen = [Stretch(a, b) for a, b in pairwise(edges) if not steps or any(a < step <= b for step in steps)]
    if not chosen:
        return Audit(str(run), reason="the run has taken no step yet")
    if obstacle := _obstacle(stored.settings, flags):
        return Audit(str(run), reason=obstacle)

    spec = _spec(run, stored, flags, chosen[0], notify)
    recorded = stored.manifest["recipe"] if stored.manifest else claims.summary.get("recipe", {})
    if recorded.get("portable_version", portable.VERSION) != portable.VERSION:
        return Audit(
            str(run),
            reason=f"the run has version {recorded['portable_version']} of --ops portable, and we another",
        )
    # A resume may have raised --steps since, and the first weights are not needed after the first stretch.
    ignored = {"steps", "earlier", *(() if spec.pretrained else ("init",))}
    changes = differences({name: recorded[name] for name in recorded.keys() - ignored}, spec.recipe)

    work = (spec, claims, chosen, stored.manifest, done)
    stretches = replay_stretches(*work) if spec.ranks == 1 else launch(replay_stretches, spec.ranks, *work)[0]
    return _conclude(str(run), stretches, sorted(changes))


def _eval_batches(settings: Settings, checkpoints: Iterable[Path]) -> list[int]:
    """Each --eval-batches that the run is known to have had, since a resume may change it."""
    known = [settings["eval_batches"], 0]
    for path in checkpoints:
        with contextlib.suppress(UsageError):
            known.append(read_run_config(path / CONFIG)["eval_batches"])
    return list(dict.fromkeys(known))


def _obstacle(settings: Settings, flags: Settings) -> str | None:
    """Why no step can be replayed, if that is so."""
    if settings.get("ops") != "portable" and flags.get("compile", settings.get("compile")) != settings.get(
        "compile"
    ):
        raise UsageError(
            "--compile is part of this run's recipe; only under --ops portable may an audit choose it"
        )
    for name in ("corpus", "val"):
        if gone := [path for path in (settings | flags).get(name, ()) if not os.path.exists(path)]:
            if name in flags:
                raise UsageError(f"{flag(name)} {gone[0]} does not exist")
            return f"{gone[0]} is not here; say where it is with {flag(name)}"
    return None


def _spec(run: Path, stored: StoredRun, flags: Settings, first: Stretch, notify: Notify) -> RunSpec:
    """If the first weights cannot be had, `first` is marked so, and the other stretches go ahead."""
    try:
        return replay.replay_spec(run, stored, flags, first.start == 0, notify)
    except UsageError as error:
        if first.start or "init" in flags or "init" not in stored.settings:
            raise
        spec = replay.replay_spec(run, stored, flags, False, notify)
        first.verdict, first.reason = (
            "cannot tell",
            f"it needs the first weights, which --init can name: {error}",
        )
        return spec


def _conclude(run: str, stretches: list[Stretch], changes: list[str]) -> Audit:
    causes = [f"this is not the recipe that the run recorded: {'; '.join(changes)}"] if changes else []
    if (last := stretches[-1]).verdict == "different":
        return Audit(
            run,
            "different",
            "; ".join([f"at step {last.step}, {last.reason}", *causes]),
            last.step,
            stretches,
        )
    if causes:
        return Audit(run, "different", causes[0], None, stretches)
    if unknown := [each for each in stretches if each.verdict != "same"]:
        return Audit(run, "cannot tell", f"{unknown[0].name}: {unknown[0].reason}", None, stretches)
    count = sum(each.stop - each.start for each in stretches)
    return Audit(run, "same", f"{count:,} step{'s' * (count > 1)} replayed, bit for bit", None, stretches)
