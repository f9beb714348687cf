"""`samestep eval`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import tyro

from samestep.cli import console
from samestep.cli.parse import parse
from samestep.cli.stored_model import StoredModel
from samestep.run.score_config import ScoreConfig


@dataclass(frozen=True)
class Options(StoredModel):
    """Measure a model's loss, perplexity and bits per byte, or with --reward the mean reward of its completions."""

    corpus: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="CORPUS ...")] = ()
    """Files, folders or globs. With none, the run's own validation split."""
    json: bool = False
    """Print the result as JSON."""
    measure: ScoreConfig = field(default_factory=ScoreConfig)


def main(argv: Sequence[str]) -> int:
    options = parse(Options, argv, "eval")
    from samestep.mesh.rendezvous import current_job
    from samestep.run.score import score

    job = current_job()
    first = job is None or job.rank == 0
    note = console.note if first else lambda text: None
    result = score(options.open(note), options.corpus, options.measure, note)
    if first and options.json:
        console.say(json.dumps(result, indent=2))
    elif first and options.measure.reward:
        _show_reward(result)
    elif first:
        for name in ("loss", "perplexity", "bits_per_byte"):
            console.say(
                f"{name.replace('_', ' '):15}{'none' if result[name] is None else f'{result[name]:.4f}'}"
            )
        where = " of the validation split" if result["split"] == "validation" else ""
        console.say(
            f"{'tokens':15}{result['tokens']:,}{where} ({result['bytes']:,} bytes), in windows of {result['seq']:,}"
        )
    return 0


def _show_reward(result: dict[str, Any]) -> None:
    for name in (name for name in result if name.startswith("reward")):
        console.say(f"{name:14} {'none' if result[name] is None else f'{result[name]:.4f}'}")
    where = " of the validation split" if result["split"] == "validation" else ""
    console.say(f"{'prompts':15}{result['prompts']:,}{where}, at temperature {result['temperature']:g}")
    console.say(
        f"{'completions':15}{result['completion_length']:.1f} tokens, of at most {result['max_new_tokens']:,}"
    )
