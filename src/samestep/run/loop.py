"""The one training loop, for every rule and layout."""

import contextlib
import math
import signal
import time
from typing import Any

from samestep.checkpoint.model_file import weights_sha256
from samestep.engine.running_hash import chain
from samestep.errors import RunError, instead, retry
from samestep.files import beside
from samestep.mesh.watch import RankLost
from samestep.objectives.rewards import RewardError
from samestep.report.metrics import finite, read_summary
from samestep.run import assemble, rescue
from samestep.run.checkpointer import Checkpointer
from samestep.run.listener import Listener
from samestep.run.run_folder import CONFIG
from samestep.run.spec import RunSpec
from samestep.run.speed import Speedometer
from samestep.run.trainer import Trainer
from samestep.run.validation import losses_by_source

SAVE_SECONDS = 300
MOST_SKIPPED_IN_A_ROW = 5


def train(trainer: Trainer, listener: Listener, signals: list[int]) -> dict[str, Any]:
    """Train to the end, to --stop-after, or until a stop signal appears in `signals`. Returns the summary."""
    with contextlib.closing(Checkpointer(trainer, listener.warn)) as checkpointer:
        try:
            return _train(trainer, checkpointer, listener, signals)
        except RankLost as error:
            if step := rescue.save(checkpointer):
                raise RankLost(f"{error}. The others have saved step {step}", error.hung) from error
            raise
        except RewardError as error:
            raise _save_for_a_mended_reward(checkpointer, error) from None


def _save_for_a_mended_reward(checkpointer: Checkpointer, error: RewardError) -> RewardError:
    """A reward fails between two updates, and on all ranks at once, so no step is lost."""
    step = checkpointer.trainer.steps_done
    checkpointer.progress.reward_failed, checkpointer.needs_resave = True, bool(step)
    checkpointer.save(background=False)
    saved = f"Step {step} is saved" if step else "No step has been taken"
    remedy = retry(out=checkpointer.out, resume=True)
    return RewardError(f"{error}\n{saved}. Mend the reward, and go on with --resume", remedy)


def _train(
    trainer: Trainer, checkpointer: Checkpointer, listener: Listener, signals: list[int]
) -> dict[str, Any]:
    spec, world = trainer.spec, trainer.mesh.world
    output, steps = spec.config.output, spec.config.step.steps
    began = last_saved = time.monotonic()
    checkpointer.start()
    progress, speed = checkpointer.progress, Speedometer(trainer)
    first_step, stopped_by, validated = trainer.steps_done, 0, dict[str, float]()
    listener.started(spec, first_step)

    if not first_step and spec.config.model.init and trainer.validation and output.eval_every:
        baseline = {"step": 0, **trainer.evaluate(output.eval_batches)}
        progress.first_val_loss = finite(baseline["val_loss"])
        checkpointer.log(baseline)
        listener.stepped(baseline)

    last = min(spec.stop_after or steps, steps)
    while trainer.steps_done < last and not stopped_by:
        # What a single rank knows travels with the gradients, so that all decide alike.
        overdue = output.save_every is None and time.monotonic() - last_saved > SAVE_SECONDS
        taken, clock = not spec.leaves_out(trainer.steps_done + 1), time.perf_counter()
        result = trainer.step([max(signals, default=0), overdue, checkpointer.saver.ready])
        row: dict[str, Any] = result.row | (
            speed.add(time.perf_counter() - clock, result.row, result.targets) if taken else {}
        )
        row["hash"] = progress.running_hash = chain(progress.running_hash, result.checksum)
        stop_signals, overdues, ready = zip(*result.votes, strict=True)
        step, stopped_by, progress.reward_failed = trainer.steps_done, int(max(stop_signals)), False

        if result.skipped:
            progress.skipped_in_a_row += 1
            listener.warn(f"step {step} has a non-finite loss or gradient, so every rank skips it")
        elif taken:
            progress.skipped_in_a_row, progress.train_loss = 0, row["loss"]
            progress.first_loss = row["loss"] if progress.first_loss is None else progress.first_loss
        if advice := trainer.objective.advice():
            listener.warn(advice)
        if step == steps or (output.eval_every and step % output.eval_every == 0):
            try:
                row |= (measured := _validate(trainer, checkpointer, last=step == steps))
            except RewardError:
                checkpointer.log(row)
                raise
            validated = measured if step == steps else {}
        checkpointer.log(row)
        listener.stepped(row)

        never_finite = step == last and progress.skipped_in_a_row and progress.first_loss is None
        if never_finite or progress.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            checkpointer.saver.finish()
            raise _diverged(spec, step, progress.skipped_in_a_row, checkpointer.saved_step)
        if all(ready):
            checkpointer.advance()
        due = (
            any(overdues)
            or checkpointer.needs_resave
            or (output.save_every and step % output.save_every == 0)
        )
        kept_for_good = output.keep_every and step % output.keep_every == 0
        goes_on = step < last and not stopped_by  # the last save is made below, and needs no copy
        if goes_on and (kept_for_good or (due and not result.skipped)):
            checkpointer.save(background=True)
            last_saved = time.monotonic()
    if first_step == steps and progress.reward_failed:  # in the last validation
        validated, progress.reward_failed = _validate(trainer, checkpointer, last=True), False
        checkpointer.needs_resave = True  # with the reward that has worked
    checkpointer.save(background=False)

    # A signal leaves no time to validate.
    if not validated and not stopped_by and trainer.validation:
        validated = trainer.evaluate()
    val_losses = losses_by_source(validated)
    core, embedding = assemble.parameter_counts(spec.model)
    summary = {
        "step": trainer.steps_done,
        "steps": steps,
        "weights_sha256": weights_sha256(trainer.full_weights()),
        "first_loss": progress.first_loss,
        "train_loss": progress.train_loss,
        **({} if progress.first_val_loss is None else {"first_val_loss": progress.first_val_loss}),
        "val_loss": None,
        **{name: mean for name, mean in validated.items() if not name.startswith("val_loss/")},
        **({"val_losses": val_losses} if val_losses else {}),
        "best_val_loss": progress.best_val_loss,
        "best_step": progress.best_step,
        "parameters": core + embedding,
        "vocab_size": spec.model.vocab_size,
        "corpus_tokens": len(spec.corpus.tokens),
        **speed.summary(),
        "seconds": round(time.monotonic() - began, 3),
        "stopped_by": signal.Signals(stopped_by).name if stopped_by else None,
        "ranks": world.size,
        "recipe": spec.recipe,
        "platform": checkpointer.platform,
    }
    if (
        trainer.steps_done == first_step
        and (earlier := read_summary(checkpointer.out))
        and earlier["step"] == first_step
    ):
        timings = ("tokens_per_second", "exchange_ms", "seconds", "ranks", "platform")
        summary |= {name: earlier[name] for name in timings if name in earlier}
    checkpointer.save_summary(summary)
    return summary | ({} if checkpointer.out == spec.out else {"moved_to": str(checkpointer.out)})


def _diverged(spec: RunSpec, step: int, skipped: int, saved_step: int) -> RunError:
    kept = f"The checkpoint of step {saved_step} is intact. " if saved_step else ""
    assert spec.out and spec.config.update.max_lr is not None
    flags = ["--config", spec.out / CONFIG, "--max-lr", f"{spec.config.update.max_lr / 10:.2g}"]
    code = ["--model", spec.config.model.model] if spec.config.model.model else []
    how_long = f" for {skipped} steps in a row, up to" if skipped > 1 else " at"
    return RunError(
        f"the gradient was non-finite{how_long} step {step}. {kept}"
        "Try a lower --max-lr, a longer --warmup or --no-bf16",
        instead(
            "To start again at a tenth of the rate",
            "train",
            *flags,
            *code,
            "--out",
            beside(spec.out, "slower"),
        ),
    )


def _validate(trainer: Trainer, checkpointer: Checkpointer, last: bool) -> dict[str, float]:
    """Measure the validation loss, and keep the model if it is the best so far."""
    if not len(trainer.validation):
        if last:
            checkpointer.save_best(None)
        return {}
    checkpointer.follow_folder()  # the best model may have been lost with it
    batches, best = trainer.config.output.eval_batches, checkpointer.progress.best_val_loss
    figures = trainer.evaluate(0 if last else batches)
    if math.isfinite(loss := figures["val_loss"]):
        # The last figure covers more text than the earlier ones, so compare like with like too.
        again = last and best is not None and batches > 0
        if best is None or loss < best or (again and trainer.evaluate(batches)["val_loss"] < best):
            checkpointer.save_best(loss)
    return figures
