"""`samestep inspect`: one step taken again, with its rows' text and losses and its tensors' gradients."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from samestep.checkpoint.manifest import Manifest
from samestep.config.flags import Settings
from samestep.data.mixture import Rows
from samestep.data.tokenizer import Tokenizer
from samestep.engine.callback import Callback
from samestep.engine.engine import Engine
from samestep.engine.reducer import Reduced
from samestep.errors import UsageError, retry
from samestep.mesh.launch import launch
from samestep.mesh.rendezvous import current_job
from samestep.objectives.grpo import Grpo, advantages_of
from samestep.objectives.rollouts import Group
from samestep.report.spike import find_spike
from samestep.run.job import connect_for
from samestep.run.memory import require_room
from samestep.run.plan import Notify, plan
from samestep.run.spec import RunSpec
from samestep.run.start import Replay
from samestep.run.stored import StoredRun
from samestep.run.trainer import Trainer

FORMAT = 1


def inspect(run: Path, step: int | None, flags: Settings, notify: Notify, warn: Notify) -> dict[str, Any]:
    """Replay `step`, or else the run's spike. Nothing in the run's folder is written.

    `flags` give the layout, and files that have moved.
    """
    stored = StoredRun(run, warn)
    log = {row["step"]: row for row in stored.rows if row["step"]}
    if not log:
        raise UsageError(f"{run} has taken no step yet")
    if step is None:
        step, reason = find_spike(stored.rows)
        notify(f"{reason}; --step names another")
    if not 1 <= step <= max(log):
        raise UsageError(
            f"{run} has taken steps 1 to {max(log)}, so --step cannot be {step}", retry(step=None)
        )
    before = (stored.intact(saved) for saved in reversed(stored.checkpoints) if saved < step)
    start = next(filter(None, before), None)
    spec = plan(Replay(stored, flags, start is None, notify))
    for name in ("corpus", "earlier_corpus"):
        if stored.newest and stored.newest["recipe"].get(name) != spec.recipe.get(name):
            raise UsageError(
                f"the corpus has changed since {run} read it; restore it, or name it with --corpus"
            )
    require_room(spec, warn)
    first = start["step"] + 1 if start else 1
    notify(f"replaying steps {first} to {step} from {start.path if start else 'the first weights'}")
    alone = spec.ranks == 1 or current_job()
    found = _replay(spec, start, step) if alone else launch(_replay, spec.ranks, spec, start, step)[0]

    logged = log.get(step, {}).get("loss")
    if logged is not None and logged != found["loss"]:
        warn(f"the run logged a loss of {logged}; this platform is not the run's, so the replay differs")
    return {
        "format": FORMAT,
        **found,
        "logged_loss": logged,
        "left_out": spec.leaves_out(step),
        "skip_steps": [each for each in log if spec.leaves_out(each)],
        "checkpoint": str(start.path) if start else None,
    }


class _GradientNorms(Callback):
    """Measures the norm of each tensor's mean gradient."""

    def __init__(self, engine: Engine) -> None:
        self.mesh, self.parts = engine.mesh, engine.partition.unique_shards(engine.mesh.rank)
        self.norms: dict[str, float] = {}

    def on_gradient(self, step: int, reduced: Reduced) -> None:
        mine = [
            (part.shard.name, part.values(reduced.gradient).double().square().sum().item())
            for part in self.parts
        ]
        squares: dict[str, float] = defaultdict(float)
        for theirs in self.mesh.world.gather_json(mine):
            for name, square in theirs:
                squares[name] += square
        targets = float(reduced.totals[1]) or 1
        self.norms = {name: math.sqrt(square) / targets for name, square in squares.items()}


def _text_and_loss(trainer: Trainer, source: Rows, index: int) -> dict[str, Any]:
    """Collective. A pair has two texts."""
    texts = []
    for ids in source.rows(np.array([index])):
        last_target = np.flatnonzero(ids >= 0)[-1]  # ~id is no target, and only padding follows the last
        texts.append(
            trainer.spec.corpus.tokenizer.decode(np.where(ids < 0, ~ids, ids)[: last_target + 1].tolist())
        )
    loss, count = trainer.measure(source, np.array([index]))["loss"]
    return {
        "loss": loss / count if count else math.nan,
        **dict(zip(("text", "rejected"), texts, strict=False)),
    }


def _completions(group: Group, tokenizer: Tokenizer) -> dict[str, Any]:
    completions = [
        {
            "text": group.texts[number],
            "token_ids": completion.ids,
            "logprobs": completion.log_probs,
            "reward": group.rewards[number],
            "rewards": {name: scores[number] for name, scores in group.answer.scores.items()},
            "advantage": advantage,
        }
        for number, (completion, advantage) in enumerate(
            zip(group.completions, advantages_of(group.rewards), strict=True)
        )
    ]
    prompt = {"text": tokenizer.decode(group.example.ids), "token_ids": group.example.ids}
    return prompt | {"completions": completions, "logged": group.answer.logged}


def _replay(spec: RunSpec, start: Manifest | None, step: int) -> dict[str, Any]:
    with connect_for(spec) as mesh:
        trainer = Trainer(spec, mesh)
        trainer.start(start)
        for _ in trainer.replay(step - 1):
            pass
        trainer.pin_threads(step)
        objective, picks = trainer.objective, trainer.batches.mixture.picks(step, 0, trainer.batches.batch)
        rows = [
            {"row": number, "source": source.origin(index)} for number, (source, index) in enumerate(picks)
        ]
        if not isinstance(objective, Grpo):  # whose completions only the step itself draws
            details = [_text_and_loss(trainer, *pick) for pick in picks]
        trainer.engine.callbacks.append(gradient := _GradientNorms(trainer.engine))
        row = trainer.step(even_if_left_out=True).row
    if isinstance(objective, Grpo):
        details = [_completions(group, spec.corpus.tokenizer) for group in objective.groups]
    rows = [each | more for each, more in zip(rows, details, strict=True)]
    # What is not finite is what the user is looking for, so it goes first.
    largest = sorted(gradient.norms.items(), key=lambda item: -math.inf if math.isnan(item[1]) else -item[1])
    figures = {name: row[name] for name in ("step", "loss", "lr", "grad_norm")}
    return figures | {"rows": rows, "gradients": [{"name": name, "norm": norm} for name, norm in largest]}
