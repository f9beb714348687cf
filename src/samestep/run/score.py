"""`samestep eval`: a saved model's loss or reward, by the arithmetic that its run validated with."""

import copy
import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from samestep.checkpoint.saved import SavedModel
from samestep.config.flags import LayoutConfig
from samestep.engine.module import ShardedModule
from samestep.errors import RunError, UsageError, count_of, retry
from samestep.generate.config import SamplingConfig
from samestep.mesh import hardware, limits
from samestep.mesh.launch import launch
from samestep.mesh.mesh import Mesh, connect
from samestep.mesh.rendezvous import current_job
from samestep.models.spec import Options
from samestep.objectives.choose import choose_objective
from samestep.objectives.policy import Policy
from samestep.objectives.rewards import Rewards, pinned
from samestep.objectives.rollouts import Rollouts
from samestep.ops.choose import choose_ops, usable_ops
from samestep.report.metrics import finite
from samestep.run.assemble import lay_out
from samestep.run.memory import KERNELS
from samestep.run.score_config import ScoreConfig
from samestep.run.score_text import Replies, Text, choose_text, new_tokens, run_settings
from samestep.run.validation import Measure, Measured, means, measure_by, rows_in_a_pass

FORMAT = 1
# Starting a rank on another GPU takes seconds, which only this many passes pay for.
PASSES_A_RANK = {"cpu": 2, "cuda": 200}


@dataclass(frozen=True)
class Task:
    saved: SavedModel
    text: Text | Replies
    seq: int
    rows: int  # in one pass
    bf16: bool
    device: str
    threads: int
    reward: tuple[str, ...]
    sampling: SamplingConfig  # for a reward


def score(
    saved: SavedModel, paths: tuple[str, ...], config: ScoreConfig, notify: Callable[[str], None]
) -> dict[str, Any]:
    seq, device = config.seq or saved.usual_seq, hardware.device_type(config.device)
    if seq > saved.spec.most_positions:
        raise UsageError(
            f"--seq {seq} is more than the {saved.spec.most_positions} positions that this model has learnt",
            retry(seq=saved.spec.most_positions),
        )
    if config.t1:
        if "t1" not in saved.spec.overridable_fields:
            raise UsageError(
                f"a model of kind {saved.spec.kind} does not relax; leave --t1 out", retry(t1=None)
            )
        saved = copy.copy(saved)
        saved.spec = replace(saved.spec, config=replace(saved.config, t1=config.t1))
    text = choose_text(saved, paths, config, seq, notify)
    if isinstance(text, Replies):
        seq = text.parts[0].seq  # by default, enough for the longest
    if config.reward:  # completions end with the context
        saved = copy.copy(saved)
        saved.spec = replace(saved.spec, config=replace(saved.config, seq=seq))
    bf16 = config.bf16
    if bf16 is None:
        bf16 = bool(saved.recipe.get("bf16"))
    elif bf16 and saved.recipe.get("ops") == "portable":
        raise UsageError(
            "a run of --ops portable has its own arithmetic, in fp32; leave --bf16 out", retry(bf16=None)
        )
    elif bf16 and "bf16" in saved.spec.unused:
        raise UsageError(
            f"a model of kind {saved.spec.kind} is computed in fp32 only; leave --bf16 out", retry(bf16=None)
        )
    rows = rows_in_a_pass(saved.recipe.get("micro_batch", 0) * saved.config.seq, seq)
    sampling = SamplingConfig(new_tokens(saved, config), config.temperature, seed=config.seed)
    threads = run_settings(saved).get("threads", 1)
    task = Task(saved, text, seq, rows, bf16, device, threads, pinned(config.reward), sampling)

    targets, available = text.targets, hardware.workers(device, task.threads)
    if device == "cuda" and (config.ranks or 1) > available:
        raise UsageError(
            f"--ranks {config.ranks} needs as many GPUs, and {available} are visible; lower it",
            retry(ranks=None),
        )
    if (config.ranks or 1) * KERNELS > limits.host_memory():
        raise UsageError(
            f"--ranks {config.ranks} would not fit in this host's memory. The result does not depend on it, "
            f"and {available} would use every core",
            retry(ranks=None),
        )
    job = current_job()
    prompts = sum(map(len, text.parts)) if config.reward else 0
    passes = prompts or targets // (rows * seq)
    ranks = config.ranks or max(1, min(available, passes // PASSES_A_RANK[device]))
    ranks = job.size if job else ranks
    work = f"completing {count_of(prompts, 'prompt')}" if prompts else f"measuring {targets:,} tokens"
    notify(f"{work} with {count_of(ranks, 'rank')} on {device}")
    if job or ranks == 1:
        loss, _, figures = _measure(task, None)
    else:
        shared = None
        if sys.platform == "linux" and not torch.cuda.device_count():  # forked ranks share one copy
            with hardware.one_thread():
                shared = _load(task, torch.device("cpu"))
        loss, _, figures = launch(_measure, ranks, task, shared)[0]
    about = {"format": FORMAT, "model": saved.name, "step": saved.step}
    about["split"] = "validation" if text.held_out else "all"
    if config.reward:
        drawn = {
            "max_new_tokens": sampling.tokens,
            "temperature": sampling.temperature,
            "seed": sampling.seed,
        }
        return about | finite(figures) | {"prompts": prompts, **drawn, "bf16": bf16}
    if not math.isfinite(loss):
        raise RunError("the loss is not finite, so the model's run has diverged; try an earlier checkpoint")

    size = text.bytes
    return {
        **about,
        "loss": loss,
        "perplexity": math.exp(loss) if loss < math.log(sys.float_info.max) else None,
        "bits_per_byte": loss * targets / size / math.log(2) if size > 0 else None,
        "tokens": targets,
        "bytes": size,
        "seq": seq,
        "bf16": bf16,
    } | ({"t1": saved.config.t1} if "t1" in saved.spec.overridable_fields else {})


def _load(task: Task, device: torch.device) -> ShardedModule:
    """The whole model, sliced and laid out as a trainer's, but with no gradients or optimizer."""
    saved = task.saved
    slices = saved.recipe.get("slices") or 1
    name = usable_ops(saved.recipe.get("ops", "tuned"), device.type, saved.spec.tuned)
    ops = choose_ops(name, device.type, saved.recipe.get("flash", True))
    module, first = saved.spec.build(Options(ops.invariant() if task.reward else ops))
    weights, dtype = saved.weights(first), torch.bfloat16 if task.bf16 else torch.float32
    sharded = lay_out(saved.spec, module, Mesh(device), slices, dtype)
    sharded.fill(lambda tensor: weights(tensor.name))
    module.load_state_dict(saved.buffers(), strict=False)
    return sharded


def _measure(task: Task, sharded: ShardedModule | None) -> Measured:
    hardware.keep_freed_memory()
    with connect(task.device, threads=task.threads) as mesh:
        sharded, spec = sharded or _load(task, mesh.device), task.saved.spec
        if task.reward:
            rewards = Rewards(task.reward, LayoutConfig.timeout / 2, task.saved.recipe.get("steps", 1))
            rollouts = Rollouts(Policy(spec, sharded, mesh), rewards, task.text.tokenizer)
            measure: Measure = functools.partial(rollouts.measure, sampling=task.sampling)
        else:
            measure = measure_by(choose_objective(spec, sharded.module, {}), mesh, task.rows)
        return means(measure, task.text.sources(task.seq))
