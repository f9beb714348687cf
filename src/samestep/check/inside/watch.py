"""Put every hook in place around a script that is about to run."""

import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from samestep.check.inside import digest, files, source
from samestep.check.inside.batches import Batches
from samestep.check.inside.loaders import Loaders
from samestep.check.inside.passes import Passes
from samestep.check.inside.patch import Call, around
from samestep.check.inside.recorder import Recorder
from samestep.check.inside.tape import Tape
from samestep.check.inside.tensors import Tensors
from samestep.check.inside.updates import Updates


def install(recorder: Recorder) -> Callable[[], None]:
    """Returns what to call if the script runs to its end."""
    tape, loaders, updates = Tape(recorder), Loaders(recorder), Updates(recorder)
    tensors = Tensors(recorder, tape, updates)
    passes = Passes(recorder, updates, loaders, tensors)
    for hooks in (Batches(recorder, tape), loaders, tensors, updates, passes):
        hooks.install()
    _watch_parallelism(recorder, updates)
    recorder.before_finish.append(lambda: _note_averaging(recorder))
    files.install(recorder.job, recorder.facts)
    return updates.notice_by_hand


def _note_averaging(recorder: Recorder) -> None:
    if recorder.job.ranks > 1 and source.may_average_weights(recorder.job.script):
        recorder.flags.add("may average")


def _watch_parallelism(recorder: Recorder, updates: Updates) -> None:
    @around("register_comm_hook", DistributedDataParallel)
    def _(register: Call, ddp: nn.Module, state: object, hook: Call) -> None:
        if "16" in getattr(hook, "__name__", ""):
            recorder.flags.add("low precision")
        register(ddp, state, hook)

    @around("__enter__", Join)
    def _(enter: Call, join: Join) -> Any:
        recorder.flags.add("uneven inputs")
        return enter(join)

    @around("__exit__", Join)
    def _(leave: Call, join: Join, kind: Any, *args: Any) -> None:
        # Ranks with uneven inputs count steps differently from here on.
        if kind is None and recorder.active:
            recorder.flags.add("join")
            updates.notice_by_hand()
            recorder.finish(done=True)
            leave(join, kind, *args)
            recorder.wait()

    @around("from_local", DTensor)
    def _(from_local: Call, *args: Any, **kwargs: Any) -> DTensor:
        whole = from_local(*args, **kwargs)
        if sys._getframe(2).f_globals.get("__name__", "").startswith("torch.distributed.tensor.parallel"):
            for axis, placement in enumerate(whole.placements):
                group = tuple(dist.get_process_group_ranks(whole.device_mesh.get_group(axis)))
                if placement.is_replicate() and group not in recorder.facts.replicated:
                    recorder.facts.replicated[group] = digest.tensor_hash(whole.to_local())
        return whole

    @around("__init__", FullyShardedDataParallel)
    def _(*args: Any, **kwargs: Any) -> None:
        recorder.give_up(
            "FullyShardedDataParallel hides its weights in flat shards; fully_shard can be checked"
        )
