"""What `samestep train` shows: the plan, the progress and the result."""

import math
import os
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from samestep.cli import console
from samestep.data.chat.corpus import ChatCorpus, Conversations
from samestep.errors import count_of, flag_words
from samestep.mesh import hardware, limits
from samestep.mesh.rendezvous import current_job
from samestep.mesh.tree import split_evenly
from samestep.objectives.rewards import target_of
from samestep.run import assemble
from samestep.run.listener import Listener
from samestep.run.memory import estimate, shortage, way_to_fit
from samestep.run.spec import RunSpec

MANY_EPOCHS = 50


def _line(label: str, text: str) -> None:
    console.say(f"{label:11}{text}")


def _bytes(number: float) -> str:
    return f"{number / 1e9:.2f} GB" if number >= 1e9 else f"{number / 1e6:.1f} MB"


def _epochs(number: float) -> str:
    """Three digits, and never an exponent."""
    if 0 < number < 0.001:
        return "under 0.001 epochs"
    text = f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
    return "1 epoch" if text == "1" else f"{text} epochs"


def _show_data(spec: RunSpec) -> None:
    steps, (*_, phase) = spec.config.step.steps, spec.data.phases
    _line("data", f"{len(spec.corpus.tokens):,} tokens; vocabulary {spec.model.vocab_size:,}")
    for source, weight, epochs in zip(
        phase.sources, phase.weights, spec.dataset().epochs(steps), strict=True
    ):
        share = f"{weight / sum(phase.weights):.1%}, " if len(phase.sources) > 1 else ""
        _line("train on", f"{source.describe()}; {share}{_epochs(epochs)}")
        if epochs >= MANY_EPOCHS:
            remedy = (
                "lower its --weights"
                if len(phase.sources) > 1
                else "give a shorter length, such as --epochs 4"
            )
            _line("", f"so many that the model may learn it by heart; add data, or {remedy}")
    for text in [source.describe() for source in spec.data.validation] or ["nothing"]:
        _line("validate", text)
    if isinstance(spec.corpus, ChatCorpus):
        for remark in spec.corpus.summary.remarks():
            _line("", remark)
    if isinstance(first := phase.sources[0], Conversations):
        _line("sample", first.sample(spec.corpus.tokenizer).replace("\n", "\n" + " " * 11))
    if skipped := spec.recipe["skip_steps"]:
        _line("skip steps", ", ".join(map(str, skipped)))
    if spec.parent and (step := spec.parent["step"]) < steps:
        before, after, last = (f"{spec.learning_rate(each):.3g}" for each in (step, step + 1, steps))
        _line(
            "from", f"{spec.parent.path}; the learning rate goes from {before} to {after}, and ends at {last}"
        )


def show_spec(spec: RunSpec, memory: bool) -> None:
    config, model = spec.config, spec.model
    _show_data(spec)
    _line("model", model.summary() if model.backpropagates else f"{model.summary()}, by {config.step.rule}")
    core, embedding = assemble.parameter_counts(spec.model)
    _line("parameters", f"{core:,} core + {embedding:,} embedding = {core + embedding:,} total")
    if model.lora:
        trained = sum(map(math.prod, model.stored_shapes().values()))
        _line(
            "lora",
            f"rank {model.lora.rank} on {count_of(len(model.lora.layers), 'layer')}: {trained:,} of those are trained",
        )
        if model.quantized:
            _line("", f"the frozen matrices of {count_of(len(model.quantized), 'layer')} are in 4 bits (NF4)")
        if ids := sorted({index for rows in model.lora.tokens.values() for index in rows}):
            tokens = " ".join(spec.corpus.tokenizer.decode([index]) for index in ids)
            _line("", f"among them the rows of {tokens}, which the base has not learnt")
    _show_objective(spec)
    precision = "bf16" if config.kernels.bf16 else "fp32"
    update = f"{config.update.optimizer} at {config.update.max_lr:g}"
    _line("recipe", f"{count_of(config.step.steps, 'step')}, {update}, {precision}, seed {config.step.seed}")
    _show_layout(spec)
    if memory:
        _show_memory(spec)


def _show_objective(spec: RunSpec) -> None:
    tuning, seq = spec.config.tuning, spec.config.model.seq
    if tuning.objective == "dpo":
        _line("objective", f"dpo with beta {tuning.dpo_beta:g}, against the first weights")
    elif tuning.objective == "grpo" and isinstance(spec.corpus, ChatCorpus):
        length = f"up to {count_of(tuning.max_new_tokens, 'token')}"
        if spec.corpus.lengths.max() + 1 + tuning.max_new_tokens > seq:
            length += f" or the end of the context of {seq:,}"
        kl = f", kl {tuning.kl:g}" if tuning.kl else ""
        drawn = (
            f"{tuning.generations} completions a prompt, of {length}, at temperature {tuning.temperature:g}"
        )
        _line("objective", f"grpo: {drawn}{kl}")
        _line("reward", " + ".join(map(target_of, spec.reward_code)))


def _show_layout(spec: RunSpec) -> None:
    layout, sequences = spec.config.layout, spec.config.step.sequences
    split = f"{count_of(spec.micro_batches, 'micro-batch')} of {spec.micro_batch}"
    if last := sequences % spec.micro_batch:
        split += f" (the last of {last})"
    _line("step", f"{count_of(sequences, spec.config.tuning.counted)} as {split}")

    dp, text = spec.ranks // layout.tp, f"{count_of(spec.ranks, 'rank')} on {spec.device}"
    if layout.tp > 1:
        text += f", tp {layout.tp} × dp {dp}"
    if dp > 1 and layout.zero:
        text += f", ZeRO-{layout.zero}"
    if dp > 1:
        shares = [stop - start for start, stop in split_evenly(spec.micro_batches, dp)]
        each = " + ".join(map(str, shares)) if dp <= 8 else f"{min(shares)} to {max(shares)}"
        text += f"; micro-batches {each}"
    _line("layout", text)
    if spec.slices_from_tp:
        _line(
            "",
            f"--slices was not given, so it is {layout.tp}, from --tp; give it to get these bits at another --tp",
        )
    if advice := _idle_advice(spec, dp):
        _line("", advice)


def _show_memory(spec: RunSpec) -> None:
    needs = estimate(spec)
    rank = f"about {_bytes(needs.rank)} a rank at its peak"
    if spec.device == "cuda":
        planned = ", planned for another machine" if hardware.imagined_gpu else ""
        _line(
            "memory",
            f"{rank}, on a GPU of {_bytes(hardware.gpu_memory())}{planned}; {_bytes(needs.host)} on the host",
        )
    else:
        _line(
            "memory",
            f"{rank}, and {_bytes(needs.host)} for all on this host, of {_bytes(limits.host_memory())}",
        )
    listed = ", ".join(f"{name} {_bytes(size)}" for name, size in needs.tensors.items() if size)
    _line("", f"{_bytes(sum(needs.tensors.values()))} of tensors a rank: {listed}")
    if problem := shortage(spec, needs):
        console.warn(f"{problem}. {way_to_fit(spec)[0]}")


def _idle_advice(spec: RunSpec, dp: int) -> str | None:
    tp, sequences = spec.config.layout.tp, spec.config.step.sequences
    available = spec.ranks if current_job() else hardware.workers(spec.device, spec.config.kernels.threads)
    wanted, noun = max(available // tp, dp), "GPU" if spec.device == "cuda" else "core"
    if spec.micro_batches < wanted:
        idle = (wanted - spec.micro_batches) * tp
        remedy = f"--micro-batch {sequences // wanted}" if sequences >= wanted else "a larger --batch"
        what = "rank" if dp > spec.micro_batches else noun
        return f"no micro-batch is left for {count_of(idle, what)}; {remedy} would give them work, as a new recipe"
    if dp < wanted:
        return (
            f"{count_of(available - spec.ranks, noun)} idle; --ranks {wanted * tp} gives the same bits sooner"
        )
    return None


def _figures(row: Mapping[str, Any], names: Sequence[str]) -> str:
    return "  ".join(f"{name} {row[name]:.{1 if 'length' in name else 4}f}" for name in names if name in row)


def _validation(row: Mapping[str, Any]) -> str:
    return _figures(row, ["val_reward"] if "val_reward" in row else ["val_loss", "val_accuracy"])


class Progress(Listener):
    """A bar on a terminal, and plain lines elsewhere."""

    def __init__(self) -> None:
        self._bar: Any = None

    def started(self, spec: RunSpec, step: int) -> None:
        steps, every = spec.config.step.steps, spec.config.output.log_every
        self._last = min(spec.stop_after or steps, steps)
        self._steps, self._first, self._began = steps, step, time.monotonic()
        self._every = max(1, steps // 20) if every is None else every
        self._seconds_a_token, self._rows = 0.0, 0
        how = "branched" if spec.parent else "resumed"
        _line("run", f"{spec.out}, {how} after step {step}" if step else str(spec.out))
        compiling = spec.config.kernels.compile and step < self._last
        if compiling:
            _line(
                "compiling",
                f"in the first step; later runs find the kernels in {os.environ['TORCHINDUCTOR_CACHE_DIR']}",
            )
        if sys.stdout.isatty() and step < self._last:
            from rich import progress

            self._every = every or 0
            self._bar = progress.Progress(
                progress.MofNCompleteColumn(),
                progress.BarColumn(),
                progress.TextColumn("{task.description}", markup=False),
                progress.TimeElapsedColumn(),
                progress.TimeRemainingColumn(),
                transient=True,
                refresh_per_second=4,
            )
            self._task = self._bar.add_task(
                "compiling" if compiling else "", total=self._last, completed=step
            )
            self._bar.start()

    def stepped(self, row: Mapping[str, Any]) -> None:
        step = row["step"]
        if not step:
            return console.say(f"step {step:>{len(str(self._steps))}}/{self._steps}  {_validation(row)}")
        if "tokens_per_second" not in row:
            return console.say(
                f"step {step:>{len(str(self._steps))}}/{self._steps}  left out by --skip-steps"
            )
        self._rows += 1
        weight = max(0.05, 1 / max(1, self._rows - 2))  # forget the first steps, which warm up
        self._seconds_a_token += weight * (1 / row["tokens_per_second"] - self._seconds_a_token)
        shown = ("reward", "completion_length") if "reward" in row else ("loss", "margin", "accuracy")
        status = f"{_figures(row, shown)}  {1 / self._seconds_a_token:,.0f} tokens/s"
        if self._bar:
            self._bar.update(self._task, completed=step, description=status)
        if "val_loss" in row or (self._every and (step % self._every == 0 or step == self._first + 1)):
            left = round((time.monotonic() - self._began) / (step - self._first) * (self._last - step))
            extras = [f"{name} {row[name]:.3g}" for name in ("lr", "mfu", "residual") if name in row]
            extras += [f"{left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"]
            extras += [_validation(row)] if "val_loss" in row else []
            console.say(f"step {step:>{len(str(self._steps))}}/{self._steps}  {status}  {'  '.join(extras)}")

    def warn(self, text: str) -> None:
        console.warn(text)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


def show_summary(spec: RunSpec, summary: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
    # A reward is stored as a negative loss, so that the lowest is always the best.
    label, sign = ("val reward", -1) if spec.config.tuning.reward else ("val loss", 1)
    if summary["train_loss"] is not None and not spec.config.tuning.reward:
        _line("train loss", f"first {summary['first_loss']:.4f}, last {summary['train_loss']:.4f}")
    losses = []
    if "first_val_loss" in summary:
        losses.append(f"{0 + sign * summary['first_val_loss']:.4f} at step 0")
    if summary["best_val_loss"] is not None:
        losses.append(f"best {0 + sign * summary['best_val_loss']:.4f} at step {summary['best_step']}")
    if summary["val_loss"] is not None:
        losses.append(f"final {0 + sign * summary['val_loss']:.4f} on the whole split")
    if losses:
        _line(label, ", ".join(losses))
    for name, loss in summary.get("val_losses", {}).items():
        _line("", f"{0 + sign * loss:.4f} on {name}")
    if "val_accuracy" in summary:
        _line("", f"{summary['val_accuracy']:.1%} of its pairs are in the right order")
    if summary["tokens_per_second"]:
        exchange = f", exchange {summary['exchange_ms']:.2f} ms a step" if summary["ranks"] > 1 else ""
        _line(
            "speed",
            f"{summary['tokens_per_second']:,.0f} tokens/s{exchange}, {summary['seconds']:.1f} s in all",
        )
    if summary["best_step"]:
        _line("best model", str(spec.best_path))
    _line("weights", f"sha256 {summary['weights_sha256']}")
    if summary["step"] < summary["steps"]:
        cause = f" by {summary['stopped_by']}" if summary["stopped_by"] else ""
        console.say(
            f"Stopped{cause} and saved after step {summary['step']} of {summary['steps']}. Continue with:"
        )
        code = ["--model", spec.config.model.model] if spec.config.model.model else []
        code += ["--reward", *map(target_of, spec.reward_code)] if spec.reward_code else []
        # A resume chooses these afresh, and the user may have set them to make the run fit.
        layout = [word for name in ("ranks", "tp") if name in flags for word in flag_words(name, flags[name])]
        words = ["samestep", "train", "--out", str(spec.out), "--resume", *code, *layout]
        console.say(f"  {shlex.join(words)}")
