"""Starting a run: on ranks of our own, with restarts, or as one rank of torchrun's."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from samestep.checkpoint.session import mention_unlike_ranks
from samestep.errors import HostsChanged, flag
from samestep.files import cache_folder
from samestep.mesh import hardware
from samestep.mesh.launch import RankFailed, launch
from samestep.mesh.mesh import Mesh, connect
from samestep.mesh.rendezvous import current_job
from samestep.mesh.signals import on_stop_signal
from samestep.ops.choose import missing_compiler
from samestep.run import rescue, run_folder
from samestep.run.listener import Listener
from samestep.run.live_folder import Anchor
from samestep.run.loop import train
from samestep.run.memory import explaining_shortage, require_room
from samestep.run.spec import RunSpec
from samestep.run.trainer import Trainer
from samestep.version import __version__


def prepare_process(device: str) -> None:
    """Make the settings that a run needs before its first product."""
    hardware.keep_freed_memory()
    if device == "cuda":
        hardware.forbid_tf32()
        # torch 2.14 calls Triton even for some plain products.
        if missing_compiler(device) and (native := getattr(torch.backends, "python_native", None)):
            native.triton.enabled = False
    # By default torch keeps compiled kernels in the temporary folder, which a restart or a new job empties.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "compiled" / "triton"))


def connect_for(spec: RunSpec) -> contextlib.AbstractContextManager[Mesh]:
    layout = spec.config.layout
    prepare_process(spec.device)
    return connect(
        spec.device,
        tp=layout.tp,
        threads=spec.config.kernels.threads,
        timeout=layout.timeout,
        shared_memory=layout.shared_memory,
    )


def run(spec: RunSpec, listener: Listener) -> dict[str, Any] | None:
    """Returns the summary, except on torchrun's other ranks."""
    require_room(spec, listener.warn)
    signals: list[int] = []  # stop signals so far; forked ranks inherit both it and the handler
    with on_stop_signal(signals.append), contextlib.ExitStack() as stack:
        if job := current_job():
            summary = _run_rank(spec, listener, signals, job.launcher)
            # An agent ends its own ranks when it leaves, or sees a host join. The others' must not seem finished.
            stopped = summary["stopped_by"] in ("SIGTERM", "SIGINT") and summary["step"] < summary["steps"]
            if stopped and not signals and job.may_restart and job.local_size < job.size:
                raise HostsChanged(
                    f"another host stopped the job, which is saved at step {summary['step']}; torchrun goes on"
                )
            return summary if job.rank == 0 else None
        _claim(spec, stack)
        restarts = spec.config.layout.max_restarts
        if spec.ranks == 1 and not restarts:
            return _run_rank(spec, listener, signals)
        assert spec.out
        anchor = stack.enter_context(contextlib.closing(Anchor(spec.out)))
        grace = spec.config.layout.timeout if rescue.is_possible(spec) else 0
        for attempt in range(1, restarts + 1):
            try:
                return launch(_run_rank, spec.ranks, spec, listener, signals, seen=signals, grace=grace)[0]
            except RankFailed as error:
                if signals:
                    raise
                listener.warn(f"{error}; restart {attempt} of {restarts}, from the last checkpoint")
                spec = replace(spec.moved_to(anchor.find() or anchor.path), resume=True)
        return launch(_run_rank, spec.ranks, spec, listener, signals, seen=signals, grace=grace)[0]


def _claim(spec: RunSpec, stack: contextlib.ExitStack, launchers: Sequence[str] = ()) -> None:
    assert spec.out
    stack.enter_context(run_folder.claim(spec.out, spec.best_path))
    if not spec.resume:  # again, now that no other run can slip in
        run_folder.refuse_if_taken(spec.out)
        run_folder.check_ckpt(spec.best_path, spec.out, new=True)
    if launchers:
        run_folder.note_launchers(spec.out, launchers)


def _run_rank(spec: RunSpec, listener: Listener, signals: list[int], launcher: str = "") -> dict[str, Any]:
    """Under a `launcher` that is not ours, the folder has yet to be claimed."""
    with on_stop_signal(signals.append), connect_for(spec) as mesh, contextlib.ExitStack() as stack:
        # Ranks must also agree on whatever decides when they call a collective.
        conduct = {"zero": spec.config.layout.zero, "resume": spec.resume, "stop_after": spec.stop_after}
        conduct["from"] = spec.parent["step"] if spec.parent else None
        cadences = {
            name: getattr(spec.config.output, name)
            for name in ("eval_every", "eval_batches", "save_every", "keep_every")
        }
        recompute = {"recompute": spec.config.layout.recompute} if mesh.tp.size > 1 else {}
        flags = {**spec.recipe, **conduct, **cadences, **recompute}
        mesh.require_agreement({"samestep version": __version__} | {flag(k): v for k, v in flags.items()})
        if launcher:
            launchers = mesh.world.gather_json(launcher)
            mesh.world.on_first(lambda: _claim(spec, stack, launchers))
        listener = stack.enter_context(contextlib.closing(listener if mesh.rank == 0 else Listener()))
        mention_unlike_ranks(mesh, listener.warn, spec.config.kernels.portable)
        with explaining_shortage(mesh.rank, spec):
            return train(Trainer(spec, mesh), listener, signals)
