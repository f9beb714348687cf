"""`samestep inspect`."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from samestep.cli import console
from samestep.cli.parse import parse
from samestep.cli.verdict import say_json
from samestep.errors import flag_words
from samestep.files import beside

TENSORS_SHOWN = 5


@dataclass(frozen=True)
class Options:
    """Take one step of a run again, and show its rows and its largest gradients. The run is not changed."""

    run: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """A run folder."""
    step: int | None = None
    """The step, as numbered in metrics.jsonl. Default: the first that overflowed, or else the loss's sharpest rise."""
    json: bool = False
    """Print the result as JSON, with the rows in their order and every tensor."""
    ranks: int | None = None
    """Processes to replay on. Default: as for training."""
    corpus: tuple[str, ...] = ()
    """Where the run's corpus is, if it has moved."""
    init: str | None = None
    """Where the run's --init model is, if it has moved."""
    model: str | None = None
    """FILE.py:NAME, for a run that was trained with --model."""
    reward: tuple[str, ...] = ()
    """FILE.py:NAME, for a run that was trained with --reward."""


def main(argv: Sequence[str]) -> int:
    options = parse(Options, argv, "inspect")
    from samestep.mesh.rendezvous import current_job
    from samestep.run.inspect import inspect

    job = current_job()
    flags = {
        name: getattr(options, name)
        for name in ("ranks", "corpus", "init", "model", "reward")
        if getattr(options, name) not in (None, ())
    }
    if job and job.rank:
        inspect(options.run, options.step, flags, lambda text: None, lambda text: None)
    else:
        found = inspect(options.run, options.step, flags, console.note, console.warn)
        if options.json:
            say_json(found)
        else:
            _show(found)
            _show_branch(options, found)
    return 0


def _show_branch(options: Options, found: dict[str, Any]) -> None:
    """Spell the command that takes the run again without this step."""
    if found["left_out"]:
        return
    start = (
        ["--from", found["checkpoint"]]
        if found["checkpoint"]
        else ["--config", str(options.run / "config.toml")]
    )
    flags = {
        name: value for name in ("corpus", "init", "model", "reward") if (value := getattr(options, name))
    }
    flags |= {
        "skip_steps": sorted([*found["skip_steps"], found["step"]]),
        "out": beside(options.run, "skipped"),
    }
    words = [word for name, value in flags.items() for word in flag_words(name, value)]
    console.say(
        f"\nTo train without this step, as a new run:\n  {shlex.join(['samestep', 'train', *start, *words])}"
    )


def _show_rows(rows: list[dict[str, Any]]) -> None:
    """Texts are quoted, so that no line of one passes for one of ours."""
    console.say("\nrows, by loss")
    for row in sorted(rows, key=lambda row: -math.inf if math.isnan(row["loss"]) else -row["loss"]):
        console.say(f"{row['loss']:9.4f}  row {row['row']} of the batch, from {row['source']}")
        console.say(f"{'':11}{row['text']!r}")
        if "rejected" in row:
            console.say(f"{'and not':>9}  {row['rejected']!r}")


def _show_groups(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        console.say(f"\nprompt {row['row']} of the batch, from {row['source']}\n{row['text']!r}")
        console.say("   reward  advantage  completion")
        for each in row["completions"]:
            reward = "none" if each["reward"] is None else f"{each['reward']:.4g}"
            parts = f"  {each['rewards']}" if len(each["rewards"]) > 1 else ""
            console.say(f"{reward:>9}  {each['advantage']:+9.3f}  {each['text']!r}{parts}")
        for name, value in row["logged"].items():
            console.say(f"   logged  {name!r}: {value!r}")


def _show(found: dict[str, Any]) -> None:
    console.say(
        f"step {found['step']}  loss {found['loss']:.4f}  grad_norm {found['grad_norm']:.4g}  lr {found['lr']:.3g}"
        + ("  (had it not been left out by --skip-steps)" if found["left_out"] else "")
    )
    (_show_groups if "completions" in found["rows"][0] else _show_rows)(found["rows"])
    console.say("\nlargest gradients, before clipping")
    for tensor in found["gradients"][:TENSORS_SHOWN]:
        console.say(f"{tensor['norm']:9.4g}  {tensor['name']}")
