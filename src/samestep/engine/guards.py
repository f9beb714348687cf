"""The guard on users' code, for `--model`, `Stepper` and the drop-ins. It tests behaviour, and reads no source.

A micro-batch must give the same result on whichever rank runs it, and whatever that rank ran before. Since any
micro-batch can be replayed, the guard rehearses some outside the step, and compares.
"""

import contextlib
import copy
import functools
import json
import math
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from samestep.engine import noise
from samestep.engine.accumulator import Accumulator
from samestep.engine.evaluation import eval_mode
from samestep.engine.tensors import to_device
from samestep.errors import UsageError
from samestep.mesh import hardware
from samestep.mesh.mesh import Mesh

T = TypeVar("T")
Outcome = list[float]  # a micro-batch's loss, its count of targets, and the norm of each gradient

# How far logits may move, against their own size, before it cannot be rounding. Experts' products change their
# shape with the tokens, and a convolution by FFT mixes all positions, so a causal model need not keep its bits.
ROUNDING_IN_FP32, ROUNDING_IN_BF16 = 1e-5, 0.05


def is_due(steps_taken: int) -> bool:
    """Before a process's steps 1, 4, 16, 64 and so on. Weights that start at zero can hide a fault at first."""
    return math.log2(steps_taken + 1) % 2 == 0


def rehearse(accumulator: Accumulator, step: int, first: Any, other: Any) -> list[Outcome]:
    """Compute the micro-batch `first` twice, then `other`, and then `first` again.

    Returns the three outcomes of `first`. The step's gradients and the model's buffers are not touched.
    """

    def outcome(batch: Any) -> Outcome:
        batch = to_device(copy.deepcopy(batch), accumulator.mesh.device)  # a loss may change its batch
        norms: list[Tensor] = []
        # Not by the step, so that what a module draws once and keeps is the same after a resume.
        noise.seed(accumulator.mesh.device, accumulator.seed, "rehearsal")
        with (
            accumulator.each_pass(lambda bucket: None),
            accumulator.reducer.diverted(lambda gradient: norms.append(_norm(gradient))),
            accumulator.buffers.rewound(),
        ):
            sums = accumulator.objective.gradients(batch)
        return torch.stack([_on_host(each) for each in (sums["loss"], sums["targets"], *norms)]).tolist()

    accumulator.objective.prepare(step)
    accumulator.buffers.begin()
    once, twice, _, thrice = map(outcome, (first, first, other, first))
    return [once, twice, thrice]


def _norm(gradient: Tensor) -> Tensor:
    return torch.linalg.vector_norm(
        gradient.to_dense(), dtype=torch.promote_types(gradient.dtype, torch.float32)
    )


def _on_host(number: Tensor | float) -> Tensor:
    return torch.as_tensor(number, dtype=torch.float64).detach().reshape(()).cpu()


def require_repeatable(mesh: Mesh, outcomes: Sequence[Outcome], culprit: str) -> None:
    """Collective: refuse unless all of `rehearse`'s outcomes have the same bits, on all ranks of one platform."""
    finite = [each for each in outcomes if all(map(math.isfinite, each))]
    first_on: dict[str, Outcome] = {}
    everyones = mesh.world.gather_json((hardware.describe(mesh.device), finite))
    for rank, (platform, theirs) in enumerate(everyones):
        for place, outcome in enumerate(theirs):
            expected = first_on.setdefault(repr(platform), outcome)
            if outcome == expected:
                continue
            what = "another gradient or metric"
            if outcome[0] != expected[0]:
                what = f"a loss of {outcome[0]} for {expected[0]}"
            if not place:
                raise UsageError(
                    f"the same micro-batch gave {what} on rank {rank}. {culprit} reads the rank or keeps state, or "
                    "the ranks' weights or data differ. Every rank must build and change them alike"
                )
            raise UsageError(
                f"the same micro-batch gave {what} when it was computed again, so the bits would depend on the ranks. "
                f"{culprit} keeps state from one call to the next, such as a counter, a generator of its own or "
                "another module's running statistics. Draw from the global generators of torch, numpy.random or "
                "random, and keep whatever changes in a buffer of the model"
            )


def require_causal(accumulator: Accumulator, logits_of: Callable[[Tensor], Tensor], ids: Tensor) -> None:
    """Collective: refuse a language model whose logits change with later tokens. `ids` is [rows, length]."""
    model = accumulator.objective.model

    def logits_in_fp32(ids: Tensor) -> Tensor:
        with _InFp32():
            return logits_of(ids)

    def measure() -> float:
        moved = _reach_of_later_tokens(accumulator, logits_of, ids)
        in_doubt = next(model.parameters()).dtype == torch.bfloat16 and 0 < moved < ROUNDING_IN_BF16
        return _reach_of_later_tokens(accumulator, logits_in_fp32, ids) if in_doubt else moved

    if ids.shape[1] < 2:
        return
    with eval_mode(model):
        moved = measure()
    # BatchNorm sees the whole micro-batch while it trains, but no figure is measured in that mode.
    stilled = [each for each in model.modules() if isinstance(each, _NormBase | _DropoutNd)]
    with eval_mode(nn.ModuleList(stilled)):
        moved = max(moved, measure())
    if moved > ROUNDING_IN_FP32:
        raise UsageError(
            f"the model is not causal: when later tokens change, earlier logits move by {moved:.2g} of their size. "
            "It would learn to read the future, and its loss would be false. Give its attention a causal mask, "
            "and pad its convolutions on the left"
        )


@torch.no_grad()
def _reach_of_later_tokens(
    accumulator: Accumulator, logits_of: Callable[[Tensor], Tensor], ids: Tensor
) -> float:
    """Collective: change all tokens from some place on, and measure how far the logits just before it move."""
    device, length = accumulator.mesh.device, ids.shape[1]
    # Blocks of positions have even sizes, so an odd cut lies within one.
    cuts = sorted({min(length * quarter // 4 | 1, length - 1) for quarter in (1, 2, 3)})

    def logits_before(places: list[int], ids: Tensor, seed: int = 0) -> Tensor:
        noise.seed(device, "causality", seed)
        with accumulator.each_pass(), accumulator.buffers.rewound():
            logits = logits_of(ids.to(device))[:, [place - 1 for place in places]]
        return logits.float().nan_to_num(0, 0, 0)  # a model may mask some with -inf

    accumulator.buffers.begin()
    before = logits_before(cuts, ids)  # [rows, cuts, vocab]
    # With experts, which token gets which noise depends on the other tokens. That is no leak.
    noisy = accumulator.objective.model.training and not torch.equal(logits_before(cuts, ids, seed=1), before)
    others = (ids + 1) % before.shape[-1]
    after = [logits_before([cut], torch.cat([ids[:, :cut], others[:, cut:]], 1)) for cut in cuts]
    moved = (torch.cat(after, 1) - before).norm(dim=-1) / before.norm(dim=-1)
    # The median, since rounding can flip a router's choice for a lone token.
    return max(accumulator.mesh.world.gather_json(0.0 if noisy else float(moved.nan_to_num(0).median())))


class _InFp32(TorchFunctionMode):
    """Widens each bf16 argument of each operation, to tell a small leak from bf16's rounding."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(tensor: Tensor) -> Tensor:
            return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

        args, kwargs = tree_map_only(Tensor, widen, (args, kwargs))
        return func(*args, **kwargs or {})


def can_fork(device: torch.device) -> bool:
    """CUDA does not survive a fork, and only Linux's libraries do."""
    return sys.platform == "linux" and device.type == "cpu" and not torch.cuda.is_initialized()


def in_a_fork(work: Callable[[], T], seconds: float) -> T | None:
    """Return `work()`, as JSON, from a copy of this process, so that the user sees nothing that it does to memory.

    The result is None if the work fails or outlasts `seconds`.
    """
    reader, writer = os.pipe()
    # Python warns that other threads stay behind, as they do for a DataLoader's workers.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(math.ceil(seconds))
            for descriptor in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115  (a notebook's are no descriptors)
            torch.set_num_threads(1)  # OpenMP's threads stayed behind
            if "torch._dynamo" in sys.modules:  # so did the compiler's workers
                torch.compiler.set_stance("force_eager")
            with open(writer, "w") as pipe:
                pipe.write(json.dumps(work()))
        finally:
            os._exit(0)
    os.close(writer)
    try:
        with open(reader) as pipe:
            return json.loads(pipe.read() or "null")
    finally:
        os.kill(child, signal.SIGKILL)  # in case the wait was interrupted
        os.waitpid(child, 0)


@functools.cache
def _collectives() -> list[str]:
    """The operators under every collective, however it is imported or wrapped."""
    names = torch._C._dispatch_get_all_op_names()
    return [name[6:] for name in names if name.startswith("c10d::") and name != "c10d::check_for_nan"]


@contextlib.contextmanager
def no_collectives(mesh: Mesh) -> Iterator[None]:
    """Refuse the user's collectives before they start, since ranks with fewer micro-batches would never join."""
    if mesh.size == 1:
        yield
        return
    process, caller, key = os.getpid(), threading.get_ident(), torch.DispatchKey.BackendSelect

    def guard(name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
        group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
        # On a GPU, the backward pass has a thread of its own. Other threads are no part of the step.
        inside = threading.get_ident() == caller or torch._C._current_graph_task_id() >= 0
        if os.getpid() != process or (inside and group is not mesh.world.group and group.size() > 1):
            raise UsageError(
                f"the loss calls a collective ({name.strip('_')}), whose result depends on which micro-batches "
                "the other ranks are running. Remove it: samestep adds sums and counts over all ranks, and "
                "negatives must come from the micro-batch itself"
            )
        return getattr(torch.ops.c10d, name).default.redispatch(keys.remove(key), *args, **kwargs)

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name in _collectives():
            library.impl(name, functools.partial(guard, name), key.name, with_keyset=True)
        yield
