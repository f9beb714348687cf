"""An estimate of a run's peak memory, for --dry-run and for refusing what cannot fit.

It follows the buffers that engine/ and optim/ make, from the model's shapes alone. benchmarks/limits.py compares it
with the measured peak on a CPU.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from samestep.config.flags import TrainConfig
from samestep.engine.module import blocks_of
from samestep.errors import Remedy, RunError, UsageError, flag_words, retry
from samestep.generate.corpus import PromptCorpus
from samestep.mesh import hardware, limits, shared_memory
from samestep.mesh.rendezvous import current_job
from samestep.mesh.tree import buffers_for, maximal_subtrees, split_evenly
from samestep.run.loop import SAVE_SECONDS
from samestep.run.spec import RunSpec
from samestep.run.validation import EVAL_TOKENS

REMEDY = "Try --recompute, a higher --zero, or a smaller --micro-batch or model"
KERNELS = 50e6  # what a rank adds to the imported program: the libraries' code and work space
CUDA_ON_DEVICE, CUDA_ON_HOST = 1e9, 2e9  # the context, with cuBLAS and NCCL
SLACK = 1.05  # the allocator's
TOLERANCE = (
    1.5  # a run is refused only this far above the limit: the activations of a user's model are a guess
)
# More than a core does: FLOP/s, and weights updated a second. They only tell whether a run ends before it saves.
CORE_FLOPS, CORE_UPDATES = 5e10, 2.5e8


@dataclass(frozen=True)
class Estimate:
    """In bytes, at the peak."""

    tensors: dict[str, float]  # on the fullest rank's device, by purpose
    rank: float  # the same with all that comes on top: resident memory, or a GPU's
    host: float  # all ranks on this host, with what they share counted once


def estimate(spec: RunSpec) -> Estimate:
    config, model, job = spec.config, spec.model.skeleton, current_job()
    tp, size, on_cpu = config.layout.tp, 2 if config.kernels.bf16 else 4, spec.device == "cpu"
    dp, here = spec.ranks // tp, job.local_size if job else spec.ranks
    zero = config.layout.zero if dp > 1 else 1
    shared = (
        on_cpu and config.layout.shared_memory and here == spec.ranks > 1 and bool(shared_memory.host_id())
    )

    # Numbers of weights that a rank computes with, and of the trained ones, those that it updates.
    sizes = {name: each.numel() / tp for name, each in model.named_parameters() if each.requires_grad}
    everything, trained = _weights_in(model, size) / tp, sum(sizes.values())
    blocks = [_weights_in(block, size) / tp for block in blocks_of(model)]
    block, outside = max(blocks, default=0), everything - sum(blocks)
    updated = trained / dp if zero else trained

    resident = outside if zero == 3 else everything
    weights = resident * size + (updated * 4 if config.kernels.bf16 else 0)
    if zero == 3:  # its shards, the block in use, and the next
        weights += (everything / dp + 2 * block) * size
    elif zero == 2 or (zero and dp > 1 and not shared):  # in buckets, the update has its own copy
        weights += updated * size
    elsewhere = resident * size * (1 - 1 / dp) if shared and zero else 0.0  # counted on other ranks too

    if config.tuning.needs_reference:
        weights += trained * size / (dp if zero == 3 else 1) + (updated * 4 if config.kernels.bf16 else 0)

    if zero < 2:
        gradients, in_transit, others = _local_gradients(spec, trained, size, shared, zero)
        elsewhere += others
    else:  # its shards of the waiting subtrees; a bucket as autograd made it, as it is sent, and as it arrives
        ends = range(dp, spec.micro_batches + dp, dp)
        depth = max(min(end, spec.micro_batches).bit_count() for end in ends)
        gradients, in_transit = depth * updated * 4 + 3 * min(trained, max(block, outside)) * size, 0.0

    state = {"sgd": float(bool(config.update.momentum))}.get(config.update.optimizer, 2) * trained
    routes = 0.0
    if config.update.optimizer == "muon":  # one moment for each hidden matrix, which travels there and back
        hidden = sum(count for name, count in sizes.items() if not spec.model.is_embedding(name))
        state -= hidden
        routes = hidden * (1 / dp + updated / trained) * size * (2 if spec.ranks > 1 else 1)
        elsewhere += routes / 2 * shared

    # These take turns in one piece of memory. The last is a tensor gathered whole, to be hashed or written.
    activations = max(_activations(spec) * size, in_transit, 2 * max(sizes.values()) * tp * 4)
    tensors = {
        "weights": weights,
        "gradients": gradients,
        "optimizer": state * updated / trained * 4 + routes,
        "activations": activations,
    }
    saves = (trained + state) / dp * 4 if _saves_in_background(spec, trained) else 0.0
    process = limits.resident_memory()
    if not on_cpu:
        return Estimate(
            tensors, sum(tensors.values()) * SLACK + CUDA_ON_DEVICE, here * (CUDA_ON_HOST + saves)
        )
    own = KERNELS + sum(tensors.values()) + (SLACK - 1) * activations + saves
    idle = max(0, dp - spec.micro_batches) * tp * activations
    # Our own ranks are forked, and share the imported program.
    host = process * (here if job else 1) + here * (own - elsewhere - idle / spec.ranks)
    return Estimate(tensors | {"saves": saves}, process + own, host)


def _weights_in(module: torch.nn.Module, size: int) -> float:
    """Its parameters' memory, in weights of `size` bytes. Those of a 4-bit layer are bytes already."""
    return sum(each.numel() / (1 if each.is_floating_point() else size) for each in module.parameters())


def _local_gradients(
    spec: RunSpec, trained: float, size: int, shared: bool, zero: int
) -> tuple[float, float, float]:
    """Under --zero 0 and 1: the fullest rank's buffers, what the exchange makes, and what is not every rank's own."""
    dp, count = spec.ranks // spec.config.layout.tp, spec.micro_batches
    runs, buffer = split_evenly(count, dp), trained * (size if 1 < count <= dp else 4)
    buffers = [buffers_for(run, count) for run in runs]
    lighter = (max(buffers) - sum(buffers) / dp) * buffer
    if dp == 1:
        return buffers[0] * buffer, 0.0, 0.0
    arriving = sum(len(maximal_subtrees(run, count)) for run in runs) * buffer / dp
    total = trained * 4 / (dp if zero else 1)
    if not shared:
        return max(buffers) * buffer, arriving + total, lighter
    read = arriving * (1 - 1 / dp)  # where it lies, in the other ranks' buffers
    in_place = zero and buffer == trained * 4
    return max(buffers) * buffer + read, 0.0 if in_place else total, lighter + read


def _activations(spec: RunSpec) -> int:
    settings, tokens = spec.config.settings(), spec.micro_batch * _tokens_of_an_example(spec)
    training = spec.model.activations(tokens, settings, spec.device)
    # Validation keeps nothing for a backward pass, but may take more tokens at once.
    validating = spec.model.activations(max(tokens, EVAL_TOKENS), settings | {"recompute": True}, spec.device)
    return max(training, validating // 2 * bool(spec.data.validation))


def _tokens_of_an_example(spec: RunSpec) -> int:
    """Of a sequence, a pair, or a prompt with its completions."""
    tuning, seq = spec.config.tuning, spec.model.seq
    if not isinstance(spec.corpus, PromptCorpus):
        return tuning.rows * seq
    prompt = int(spec.corpus.lengths.max()) + 1
    copies = 1 if spec.model.tuned else tuning.rows  # ours computes the prompt once
    return copies * prompt + tuning.rows * min(tuning.max_new_tokens, seq - prompt)


def _saves_in_background(spec: RunSpec, trained: float) -> bool:
    """Whether a checkpoint is due before the last, which needs no copy."""
    step, output = spec.config.step, spec.config.output
    steps = min(spec.stop_after or step.steps, step.steps)
    if any(every and every < steps for every in (output.save_every, output.keep_every)):
        return True
    flops = 6 * trained * spec.config.layout.tp * step.sequences * spec.model.seq / spec.ranks
    seconds = steps * (flops / CORE_FLOPS + trained / CORE_UPDATES)
    return steps > 1 and output.save_every is None and seconds > SAVE_SECONDS


def shortage(spec: RunSpec, needs: Estimate, allowance: float = 1) -> str | None:
    """What does not fit, if anything."""
    if spec.device == "cuda" and needs.rank > allowance * (there := hardware.gpu_memory()):
        return f"a rank needs about {needs.rank / 1e9:,.1f} GB of memory, and a GPU has {there / 1e9:,.1f} GB"
    if not hardware.imagined_gpu and needs.host > allowance * (there := limits.host_memory()):
        return (
            f"the ranks on this host need about {needs.host / 1e9:,.1f} GB of memory, and may use "
            f"{there / 1e9:,.1f} GB"
        )
    return None


def _lighter(spec: RunSpec) -> Iterator[dict[str, Any]]:
    """Changes that save memory, each on top of the one before. All but the last keep the bits."""
    layout = spec.config.layout
    if spec.model.can_recompute and not layout.recompute:
        yield {"recompute": True}
    if spec.ranks > layout.tp and spec.device == "cpu" and not current_job():
        yield {"ranks": layout.tp}
    elif spec.ranks > layout.tp and layout.zero < 3:
        yield {"zero": 3}
    for halvings in range(1, spec.micro_batch.bit_length()):
        yield {"micro_batch": spec.micro_batch >> halvings}


def way_to_fit(spec: RunSpec) -> tuple[str, list[Remedy]]:
    """Advice and a command, with the fewest of those changes that make the estimate fit; or what else to try."""
    changes: dict[str, Any] = {}
    needs = estimate(spec)
    for change in _lighter(spec):
        changes |= change
        config = TrainConfig.of(spec.config.settings() | changes)
        lighter = replace(spec, config=config, ranks=changes.get("ranks", spec.ranks))
        if not shortage(lighter, needs := estimate(lighter)):
            return f"It would fit with {_spelled(changes)}", [_fitting_command(spec, changes)]
    tried = f"Even {_spelled(changes)} would not be enough. " if changes else ""
    options = ["a smaller model"]
    if needs.tensors["activations"] == max(needs.tensors.values()):
        options.append("a shorter --seq")
    if spec.config.model.init and not spec.config.settings().get("lora"):
        options.append("--lora")
    if needs.tensors.get("saves"):
        options.append("--save-every 0, with which no checkpoint needs a copy")
    return f"{tried}Try {', or '.join(options)}", []


def _spelled(changes: dict[str, Any]) -> str:
    return " ".join(word for name, value in changes.items() for word in flag_words(name, value))


def _fitting_command(spec: RunSpec, changes: dict[str, Any]) -> Remedy:
    if "micro_batch" not in changes:
        return retry("To fit, with the same bits", **changes)
    if spec.resume and spec.first_step > 1:  # a resume would refuse another recipe
        branch = {"resume": None, "from": spec.out, "out": f"{spec.out}-smaller"}
        return retry("To fit, as a branch that keeps the progress", **branch, **changes)
    return retry("To fit, as a new recipe", **changes)


def require_room(spec: RunSpec, warn: Callable[[str], None]) -> None:
    """Refuse a run that cannot fit, and warn of one that may not."""
    needs = estimate(spec)
    if problem := shortage(spec, needs):
        advice, remedies = way_to_fit(spec)
        if shortage(spec, needs, allowance=TOLERANCE):
            raise UsageError(f"{problem}. {advice}. --dry-run shows where the memory goes", *remedies)
        warn(f"{problem}. {advice}")


@contextlib.contextmanager
def explaining_shortage(rank: int, spec: RunSpec) -> Iterator[None]:
    """Turn torch's error for a full GPU into one with the way out."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        facts = "; ".join(str(error).split(". ")[1:3])  # what it asked for, and what was free
        lighter = [
            retry("To go on with less", resume=True, **change)
            for change in itertools.islice(_lighter(spec), 1)
        ]
        raise RunError(
            f"rank {rank} ran out of GPU memory ({facts}). {REMEDY}; checkpoints are intact", *lighter
        ) from error
