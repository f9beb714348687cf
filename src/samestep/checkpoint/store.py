"""Checkpoints: one folder a step, of safetensors files and a JSON manifest. docs/reference/formats.md has the format.

A thread of each rank copies its shards during the next forward and backward pass, and then writes them to a draft
folder. Once all have, rank 0's thread adds the manifest, renames the folder, and removes old checkpoints.
"""

import contextlib
import hashlib
import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep import files
from samestep.checkpoint.manifest import (
    FORMAT,
    MANIFEST,
    SHARD_FILE,
    Damaged,
    Manifest,
    complete,
    read_manifest,
    seal,
)
from samestep.checkpoint.tensor_file import bytes_of, header_for
from samestep.engine.tensors import as_bytes
from samestep.errors import RunError
from samestep.mesh.axis import Axis
from samestep.mesh.shard import Shard, join

State = Mapping[str, Sequence[tuple[Shard, Tensor]]]  # kind of tensor -> flat shards


class Check(NamedTuple):
    """A condition for publishing a checkpoint."""

    report: Callable[[], Any]  # this rank's findings as JSON values; called while the state stands still
    judge: Callable[[int, list[Any]], None]  # given the step and all reports, raises RunError to refuse


@dataclass
class _Draft:
    step: int
    manifest: dict[str, Any]
    texts: Mapping[str, str]
    check: Check | None
    snapshot: Future[tuple[State, Any]] | None  # the state and the check's report, until they are written
    work: Future[Any]  # first the writing, then the publishing
    publishing: bool = False


class Saver:
    """Writes checkpoints into `folder`, keeping the last `keep` and each multiple of `keep_every`.

    `begin`, `advance` and `finish` are collective. `before_publishing` runs on rank 0's thread. `retry` tells
    the user how to go on after a write has failed.
    """

    def __init__(
        self,
        folder: Path,
        world: Axis,
        keep: int,
        keep_every: int = 0,
        before_publishing: Callable[[], None] = lambda: None,
        retry: str = "continue with --resume",
    ) -> None:
        self.folder, self.world, self.keep, self.keep_every = folder, world, keep, keep_every
        self.before_publishing, self.retry = before_publishing, retry
        self._draft: _Draft | None = None
        # The same one for every save: glibc gives a new thread a new arena, and the last copy's would stay resident.
        self._thread = ThreadPoolExecutor(1)

    def _path(self, step: int) -> Path:
        return self.folder / f".step-{step:08d}.partial"

    def begin(
        self,
        step: int,
        state: State,
        tensors: Sequence[Shard],
        facts: Mapping[str, Any],
        texts: Mapping[str, str],
        background: bool,
        check: Check | None = None,
    ) -> None:
        """Start writing this rank's shards. Rank 0's `facts` go in the manifest, and its `texts` beside it.

        In the `background`, `state` must not change until `wait_for_copy` has returned.
        """
        self.finish()
        path = self._path(step)

        def make_folder() -> None:
            with self._explaining(step):
                for leftover in self.folder.glob(".step-*"):
                    if re.fullmatch(r"\.step-\d{8,}\.(partial|old)", leftover.name):
                        shutil.rmtree(leftover, ignore_errors=True)
                path.mkdir(parents=True)

        def take_snapshot() -> tuple[State, Any]:
            copied = _copied(state) if background else state
            return copied, check and check.report()

        def write(snapshot: Future[tuple[State, Any]]) -> tuple[dict[str, Any], Any]:
            copied, report = snapshot.result()
            return _write(path, self.world.index, copied), report

        self.world.on_first(make_folder)
        if all(values.is_cpu for shards in state.values() for _, values in shards):
            snapshot = self._thread.submit(take_snapshot)
        else:  # a second thread's use of the GPU would break the capture of a CUDA graph
            snapshot = Future()
            snapshot.set_result(take_snapshot())
        shapes = {t.name: {"shape": t.full_shape, "dim": t.dim, "slices": t.slices} for t in tensors}
        manifest = {"format": FORMAT, "step": step, **facts, "tensors": shapes}
        self._draft = _Draft(step, manifest, texts, check, snapshot, self._thread.submit(write, snapshot))
        if not background:
            self.finish()

    def wait_for_copy(self) -> None:
        if self._draft and self._draft.snapshot:
            wait([self._draft.snapshot])
            self._draft.snapshot = None  # so that the copy is freed once it is written

    @property
    def ready(self) -> bool:
        """Whether a checkpoint is under way, and `advance` would not wait for this rank."""
        return self._draft is not None and self._draft.work.done()

    def advance(self) -> None:
        """Wait for the writing and start the publishing, or wait for that. An error of any rank's thread is raised."""
        draft, self._draft = self._draft, None
        if draft is None:
            return

        def result() -> Any:
            with self._explaining(draft.step):
                return draft.work.result()

        try:
            results = self.world.together(result)
            if draft.publishing:
                return
            if draft.check:
                draft.check.judge(draft.step, [report for _, report in results])
        except RunError:
            shutil.rmtree(self._path(draft.step), ignore_errors=True)
            raise
        entries = {name: entry for theirs, _ in results for name, entry in theirs.items()}
        draft.work = self._thread.submit(
            lambda: self._publish(draft, entries) if self.world.index == 0 else None
        )
        draft.snapshot, draft.publishing, self._draft = None, True, draft

    def finish(self) -> None:
        """Wait until the checkpoint under way, if any, is published."""
        while self._draft:
            self.advance()

    def _publish(self, draft: _Draft, entries: dict[str, Any]) -> None:
        path, final = self._path(draft.step), self.folder / f"step-{draft.step:08d}"
        self.before_publishing()
        for name, text in draft.texts.items():
            files.write_text(path / name, text)
            entries[name] = {"sha256": files.sha256_of(path / name)}
        files.write_text(path / MANIFEST, json.dumps(seal({**draft.manifest, "files": entries})))
        if final in complete(self.folder):
            _discard(final, draft.texts)
        if final.exists():
            files.set_aside(final)
        path.rename(final)
        files.sync(self.folder)
        # A link, or a name that is spelled otherwise, is the user's doing.
        steps = {each: int(each.name[5:]) for each in complete(self.folder) if not each.is_symlink()}
        ours = [
            each for each, step in steps.items() if each.name == f"step-{step:08d}" and step <= draft.step
        ]
        for old in ours[self.keep :]:
            if not self.keep_every or steps[old] % self.keep_every:
                _discard(old, draft.texts)

    @contextlib.contextmanager
    def _explaining(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"could not write the checkpoint of step {step} in {self.folder}: {error}. Older checkpoints are "
                f"intact. Check that the folder has space and that every host sees it, then {self.retry}"
            ) from error


def _copied(state: State) -> State:
    return {kind: [(s, v.detach().to("cpu", copy=True)) for s, v in shards] for kind, shards in state.items()}


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> str:
    """Write and sync one file, and return its hash."""
    digest = hashlib.sha256()
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))  # keeps each aligned
    with path.open("wb") as file:
        for data in itertools.chain([memoryview(header_for(ordered))], map(bytes_of, ordered.values())):
            digest.update(data)
            file.write(data)
    files.sync(path)
    return digest.hexdigest()


def _write(folder: Path, rank: int, state: State) -> dict[str, Any]:
    """Write one rank's files, and return their entries in the manifest."""
    entries = {}
    for number, (kind, shards) in enumerate(state.items()):
        if not shards:
            continue
        path = folder / f"rank{rank}-{number}.safetensors"
        listed, tensors = {}, {}
        for shard, values in shards:
            key = f"{shard.name}/{shard.slice}/{shard.span[0]}"
            tensors[key] = values
            listed[key] = {"name": shard.name, "slice": shard.slice, "run": shard.span}
        entries[path.name] = {"sha256": write_tensors(tensors, path), "kind": kind, "shards": listed}
    return entries


def _discard(checkpoint: Path, texts: Mapping[str, str]) -> None:
    """Remove a checkpoint's own files. Whatever the user has put beside them stays where it is."""
    everything = list(checkpoint.iterdir())
    ours = [path for path in everything if path.name in (MANIFEST, *texts) or SHARD_FILE.fullmatch(path.name)]
    if ours == everything:
        # Renamed first, so that a crash leaves no half-removed checkpoint that looks damaged.
        shutil.rmtree(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.old")), ignore_errors=True)
    else:
        for path in ours:
            path.unlink()


def newest_intact(folder: Path, world: Axis, warn: Callable[[str], None]) -> Manifest | None:
    """Collective: the newest checkpoint whose files all match their hashes, or None if there never was one.

    Damaged ones after it are renamed, not removed.
    """
    names = world.on_first(lambda: [path.name for path in complete(folder)])
    for position, name in enumerate(names):

        def fault(path: Path = folder / name) -> str | None:
            try:
                read_manifest(path).check_files(world.index, world.size)
            except Damaged as error:
                return str(error)
            return None

        faults = [found for found in world.together(fault) if found]
        if faults:
            warn(f"checkpoint {folder / name} is damaged ({faults[0]})")
            continue
        if position:
            warn(f"using {name}, the newest intact checkpoint")
            for damaged in names[:position]:
                world.on_first(lambda path=folder / damaged: files.set_aside(path).name)  # type: ignore[misc]
        return read_manifest(folder / name)
    if names:
        raise RunError(f"no checkpoint in {folder} is intact. Restore one, or start again in another folder")
    return None


def load(manifest: Manifest, state: State) -> None:
    """Fill these shards, reading only the runs of the files that overlap them."""
    for kind, shards in state.items():
        for shard, values in shards:
            stored = manifest.tensor(shard.name)
            if stored is None or stored.full_shape != shard.full_shape:
                raise RunError(f"{manifest.path} has no tensor {shard.name} of shape {shard.full_shape}")
            if (stored.dim, stored.slices) != (shard.dim, shard.slices):  # a branch has changed --slices
                pieces = [(piece, values.new_empty(piece.numel)) for piece in stored.all_slices()]
                load(manifest, {kind: pieces})
                values.copy_(shard.take(join(pieces)))
                continue
            (start, stop), filled = shard.span, 0
            for first, last, name, key in manifest.index().get((kind, shard.name, shard.slice), ()):
                low, high = max(start, first), min(stop, last)
                if low < high:
                    run = manifest.tensor_file(name).run(key, low - first, high - first)
                    values[low - start : high - start] = run
                    filled += high - low
            if filled != shard.numel:
                raise RunError(f"{manifest.path} lacks part of the {kind} of {shard.name}")


def as_shards(tensors: Mapping[str, Tensor]) -> list[tuple[Shard, Tensor]]:
    """Whole tensors in the form that a `State` has them."""
    return [
        (Shard(name, tuple(tensor.shape)), as_bytes(tensor).view(tensor.dtype))
        for name, tensor in tensors.items()
        if tensor.numel()
    ]


def load_whole(manifest: Manifest, dtypes: Mapping[str, torch.dtype]) -> dict[str, Tensor]:
    """Read tensors that were stored through `as_shards`, in these types, on the CPU."""
    tensors = {name: torch.empty(manifest["tensors"][name]["shape"], dtype=dtypes[name]) for name in dtypes}
    load(manifest, {"weights": as_shards(tensors)})
    return tensors
