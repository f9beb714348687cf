"""One job's use of a folder of checkpoints, for the command and for `Stepper`: lock, provenance and replica check."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout

from samestep.checkpoint import store
from samestep.checkpoint.manifest import Manifest
from samestep.engine.engine import Engine
from samestep.engine.replicas import Replica, first_stray
from samestep.errors import RunError, UsageError
from samestep.mesh import hardware
from samestep.mesh.mesh import Mesh
from samestep.mesh.shard import Shard
from samestep.optim.update import Update
from samestep.version import __version__

LOCK = ".lock"
LOCK_SECONDS = 2  # the ranks of a killed job take a moment to go
Warn = Callable[[str], None]


def lock(path: Path, guarded: Path, remedy: str) -> FileLock:
    """Keep other jobs out of `guarded`, until the result is released or dropped, or its process dies."""
    try:
        if path.is_file() and path.stat().st_size:  # ours are empty, and taking a lock empties its file
            raise UsageError(f"a run would overwrite {path}; move it away, or {remedy}")
        path.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(path, thread_local=False)
        held.acquire(timeout=LOCK_SECONDS)
    except Timeout as error:
        raise UsageError(f"another run is using {guarded}; stop it, or {remedy}") from error
    except OSError as error:
        raise UsageError(f"cannot use {guarded}: {error.strerror}; {remedy}") from error
    return held


def mention_platform_change(before: Mapping[str, Any], device: torch.device, warn: Warn) -> None:
    """Warn if a run goes on with other hardware, libraries or threads than it was saved with."""
    if changes := hardware.platform_changes(before, hardware.describe(device)):
        warn(f"the platform has changed ({'; '.join(changes)}), so the bits may part from a straight run's")


def mention_unlike_ranks(mesh: Mesh, warn: Warn, portable: bool = False) -> list[bool]:
    """Collective: warn of ranks that share a GPU or differ in platform. Returns which have rank 0's platform."""
    platforms = mesh.world.gather_json(hardware.describe(mesh.device))
    alike = [platform == platforms[0] for platform in platforms]
    if not all(alike) and not portable:
        odd = alike.index(False)
        warn(
            f"rank {odd} runs on {platforms[odd]} and rank 0 on {platforms[0]}: "
            "on unlike platforms, the bits depend on which rank computes what"
        )
    if mesh.world.via_host:
        warn("ranks share a GPU, which gives the same bits but is slower than one rank for each GPU")
    return alike


class Health(NamedTuple):
    """What one rank finds of its own state before a checkpoint is kept."""

    replicas: list[Replica]
    not_finite: str | None  # the name of such a weight, if there is one


class CheckpointSession:
    """Resumes from `folder` and saves there. Every rank must call each method.

    `if_strayed` and `if_diverged` tell the user what to do when a checkpoint is refused for those causes.
    """

    def __init__(self, saver: store.Saver, mesh: Mesh, warn: Warn, if_strayed: str, if_diverged: str) -> None:
        self.saver, self.mesh, self.warn = saver, mesh, warn
        self.if_strayed, self.if_diverged = if_strayed, if_diverged
        self.platform: dict[str, Any] = hardware.describe(mesh.device)

    def resume(self, require_same_run: Callable[[Manifest], None], portable: bool = False) -> Manifest | None:
        """Find the newest intact checkpoint, if there is one, and compare its recipe and platform with this job's."""
        manifest = store.newest_intact(self.saver.folder, self.mesh.world, self.warn)
        if manifest:
            require_same_run(manifest)
            if not portable:
                mention_platform_change(manifest["platform"], self.mesh.device, self.warn)
        return manifest

    def provenance(self, recipe: Mapping[str, Any]) -> dict[str, Any]:
        """What every manifest says of who wrote it."""
        return {"samestep": __version__, "recipe": recipe, "platform": self.platform}

    def save(
        self,
        step: int,
        state: store.State,
        tensors: Sequence[Shard],
        facts: Mapping[str, Any],
        texts: Mapping[str, str],
        health: Callable[[], Health],
        background: bool = False,
    ) -> None:
        """As `Saver.begin`, but keep the checkpoint only if the ranks' copies agree and the weights are finite."""
        self.saver.begin(step, state, tensors, facts, texts, background, store.Check(health, self._judge))

    def _judge(self, step: int, reports: list[Health]) -> None:
        intact = "so nothing was saved. Earlier checkpoints are intact"
        if spoilt := next((name for _, name in reports if name), None):
            raise RunError(f"after step {step} {spoilt} is not finite, {intact}. {self.if_diverged}")
        if stray := first_stray(replicas for replicas, _ in reports):
            name, rank = stray
            raise RunError(
                f"after step {step} the replica of {name} on rank {rank} differs from the first, {intact}. "
                f"{self.if_strayed}"
            )


def load_engine(engine: Engine, manifest: Manifest, updates: Mapping[str, int]) -> None:
    """Collective: give the engine a checkpoint's master weights, optimizer state and counts of updates."""
    update, tensors = engine.update, engine.partition.tensors
    if update.config.optimizer == "muon":
        # Each tensor stays with the optimizer whose state was stored for it.
        by_muon = {name for kind, name, _ in manifest.index() if kind == "momentum"}
        if by_muon != {tensors[place].name for place in update.optimizers[0].tensors}:
            engine.update = Update(update.config, update.held, lambda name: name not in by_muon)
    mine = engine.state(engine.partition.updated(engine.mesh.rank))
    if update.config.optimizer == "sgd" and all(kind != "momentum" for kind, _, _ in manifest.index()):
        mine.pop("momentum", None)  # a branch has turned it on, so it starts at zero
    engine.mesh.world.together(lambda: store.load(manifest, mine))
    engine.publish()
    engine.update.counts = [updates[tensor.name] for tensor in tensors]
