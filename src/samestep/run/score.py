"""`samestep eval`: a saved model's loss on a text, by the arithmetic that its run validated with."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from samestep.data.batches import Windows
from samestep.engine.evaluation import rows_in_a_pass, validation_loss
from samestep.engine.objective import Objective
from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.model import EquilibriumTransformer
from samestep.eqprop.rule import make_rule
from samestep.errors import RunError, UsageError
from samestep.mesh import hardware
from samestep.mesh.launch import launch
from samestep.mesh.mesh import Mesh, connect
from samestep.mesh.rendezvous import current_job
from samestep.models.backprop import Backprop
from samestep.models.config import TransformerConfig
from samestep.models.saved import SavedModel
from samestep.models.transformer import Transformer
from samestep.ops.choose import choose_ops, usable_ops
from samestep.run.assemble import lay_out
from samestep.run.score_config import ScoreConfig
from samestep.run.score_text import Text, choose_text, run_settings, target_bytes

FORMAT = 1
# Starting a rank on another GPU takes seconds, which only this many passes pay for.
PASSES_A_RANK = {"cpu": 2, "cuda": 200}


@dataclass(frozen=True)
class Task:
    saved: SavedModel
    text: Text
    seq: int
    rows: int  # in one pass
    bf16: bool
    device: str
    threads: int


def score(
    saved: SavedModel, paths: tuple[str, ...], config: ScoreConfig, notify: Callable[[str], None]
) -> dict[str, Any]:
    seq, device = config.seq or saved.usual_seq, hardware.device_type(config.device)
    if seq > saved.config.seq and not isinstance(saved.config, TransformerConfig):
        raise UsageError(
            f"--seq {seq} is more than the {saved.config.seq} positions that this model has learnt"
        )
    text = choose_text(saved, paths, config, seq, notify)
    bf16 = config.bf16
    if bf16 is None:
        bf16 = bool(saved.recipe.get("bf16")) and hardware.has_bf16(device)
    elif bf16 and not isinstance(saved.config, TransformerConfig):
        raise UsageError("the equilibrium transformer is computed in fp32 only; leave --bf16 out")
    rows = rows_in_a_pass(saved.recipe.get("micro_batch", 0) * saved.config.seq, seq)
    task = Task(saved, text, seq, rows, bf16, device, run_settings(saved).get("threads", 1))

    targets, available = text.targets, hardware.workers(device, task.threads)
    if device == "cuda" and (config.ranks or 1) > available:
        raise UsageError(f"--ranks {config.ranks} needs as many GPUs, and {available} are visible; lower it")
    job = current_job()
    ranks = config.ranks or max(1, min(available, targets // (rows * seq) // PASSES_A_RANK[device]))
    ranks = job.size if job else ranks
    notify(f"measuring {targets:,} tokens with {ranks} rank{'s' * (ranks > 1)} on {device}")
    if job or ranks == 1:
        loss = _mean_loss(task, None)
    else:
        shared = None
        if sys.platform == "linux" and not torch.cuda.device_count():  # forked ranks share one copy
            with hardware.one_thread():
                shared = _load(task, torch.device("cpu"))
        loss = launch(_mean_loss, ranks, task, shared)[0]
    if not math.isfinite(loss):
        raise RunError("the loss is not finite, so the model's run has diverged; try an earlier checkpoint")

    size = sum(target_bytes(part, text.tokenizer) for part in text.parts)
    return {
        "format": FORMAT,
        "model": saved.name,
        "step": saved.step,
        "split": "validation" if text.held_out else "all",
        "loss": loss,
        "perplexity": math.exp(loss) if loss < math.log(sys.float_info.max) else None,
        "bits_per_byte": loss * targets / size / math.log(2) if size > 0 else None,
        "tokens": targets,
        "bytes": size,
        "seq": seq,
        "bf16": bf16,
    }


def _load(task: Task, device: torch.device) -> Objective:
    """The whole model, sliced and laid out as a trainer's, but with no gradients or optimizer."""
    saved = task.saved
    slices = saved.recipe.get("slices") or 1
    name = usable_ops(saved.recipe.get("ops", "tuned"), device.type)
    ops = choose_ops(name, device.type, saved.recipe.get("flash", True))
    model: Transformer | EquilibriumTransformer
    with torch.device("meta"):
        if isinstance(saved.config, TransformerConfig):
            model = Transformer(saved.config, ops)
        else:
            model = EquilibriumTransformer(saved.config)
    sharded = lay_out(model, Mesh(device), slices, torch.bfloat16 if task.bf16 else torch.float32)
    sharded.fill(lambda tensor: saved.tensor(tensor.name))
    # The equilibrium rules differ only in their gradients.
    return Backprop(model) if isinstance(model, Transformer) else make_rule("bptt", model, EqpropConfig(), 0)


def _mean_loss(task: Task, rule: Objective | None) -> float:
    hardware.keep_freed_memory()
    with connect(task.device, threads=task.threads) as mesh:
        rule = rule or _load(task, mesh.device)
        parts, targets = [], task.text.targets
        for tokens in task.text.parts:
            tail = (len(tokens) - 1) % task.seq
            parts += [
                (Windows(tokens, task.seq), len(tokens) - 1 - tail),
                (Windows(tokens[-tail - 1 :], tail), tail),
            ]
        # As shares of the whole, so that with no tail the mean keeps its bits.
        return sum(
            validation_loss(rule, windows, mesh, task.rows) * (count / targets)
            for windows, count in parts
            if count
        )
