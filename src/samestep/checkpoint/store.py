"""Checkpoints: one folder a step, of safetensors files and a JSON manifest. docs/formats.md has the format."""

import contextlib
import hashlib
import itertools
import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from samestep import files
from samestep.checkpoint.manifest import FORMAT, MANIFEST, Damaged, Manifest, complete, read_manifest, seal
from samestep.checkpoint.tensor_file import bytes_of, header_for
from samestep.errors import RunError
from samestep.mesh.axis import Axis
from samestep.mesh.shard import Shard

State = Mapping[str, Sequence[tuple[Shard, Tensor]]]  # kind of tensor -> flat shards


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
    """One rank's files, synced and hashed, as manifest entries."""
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


class Saver:
    """Writes checkpoints into `folder`, keeping the last `keep`. All methods but `written` are collective."""

    def __init__(self, folder: Path, world: Axis, keep: int) -> None:
        self.folder, self.world, self.keep = folder, world, keep
        self._pending: tuple[int, Future[dict[str, Any]], dict[str, Any], Mapping[str, str]] | None = None

    def _draft(self, step: int) -> Path:
        return self.folder / f".step-{step:08d}.partial"

    def begin(
        self,
        step: int,
        state: State,
        tensors: Sequence[Shard],
        facts: Mapping[str, Any],
        texts: Mapping[str, str],
        background: bool,
    ) -> None:
        """Start writing this rank's shards. Rank 0's `facts` go in the manifest, and its `texts` beside it."""
        self.finish()
        draft = self._draft(step)

        def make_draft() -> None:
            with self._explaining(step):
                for leftover in self.folder.glob(".step-*"):
                    shutil.rmtree(leftover, ignore_errors=True)
                draft.mkdir(parents=True)

        self.world.on_first(make_draft)
        if background:  # training goes on, so the writer needs a copy
            state = {kind: [(s, v.to("cpu", copy=True)) for s, v in shards] for kind, shards in state.items()}
        shapes = {t.name: {"shape": t.full_shape, "dim": t.dim, "slices": t.slices} for t in tensors}
        writer = ThreadPoolExecutor(1)
        written = writer.submit(_write, draft, self.world.index, state)
        writer.shutdown(wait=False)
        self._pending = step, written, {"format": FORMAT, "step": step, **facts, "tensors": shapes}, texts
        if not background:
            self.finish()

    @property
    def written(self) -> bool:
        """Whether this rank has finished writing a checkpoint that is not yet published."""
        return self._pending is not None and self._pending[1].done()

    def finish(self) -> None:
        """Wait for the checkpoint under way, if any, and publish it."""
        if self._pending is None:
            return
        (step, written, manifest, texts), self._pending = self._pending, None
        draft = self._draft(step)

        def wait() -> dict[str, Any]:
            with self._explaining(step):
                return written.result()

        def publish() -> None:
            with self._explaining(step):
                for name, text in texts.items():
                    files.write_text(draft / name, text)
                    entries[name] = {"sha256": files.sha256_of(draft / name)}
                files.write_text(draft / MANIFEST, json.dumps(seal({**manifest, "files": entries})))
                final = self.folder / f"step-{step:08d}"
                if final.exists():
                    _discard(final)
                draft.rename(final)
                files.sync(self.folder)
                for old in complete(self.folder)[self.keep :]:
                    _discard(old)

        try:
            entries = {name: entry for theirs in self.world.together(wait) for name, entry in theirs.items()}
            self.world.on_first(publish)
        except RunError:
            shutil.rmtree(draft, ignore_errors=True)
            raise

    @contextlib.contextmanager
    def _explaining(self, step: int) -> Any:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"could not write the checkpoint of step {step} in {self.folder}: {error}. Older checkpoints are "
                "intact. Check that the folder has space and that every host sees it, then continue with --resume"
            ) from error


def _discard(checkpoint: Path) -> None:
    # Renamed first, so that a crash leaves no half-removed checkpoint that looks damaged.
    doomed = checkpoint.with_name(f".{checkpoint.name}.old")
    shutil.rmtree(doomed, ignore_errors=True)
    checkpoint.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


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
            if manifest.tensor(shard.name) != Shard(shard.name, shard.full_shape, shard.dim, shard.slices):
                raise RunError(f"{manifest.path} has no tensor {shard.name} of shape {shard.full_shape}")
            (start, stop), filled = shard.span, 0
            for first, last, name, key in manifest.index().get((kind, shard.name, shard.slice), ()):
                low, high = max(start, first), min(stop, last)
                if low < high:
                    run = manifest.tensor_file(name).run(key, low - first, high - first)
                    values[low - start : high - start] = run
                    filled += high - low
            if filled != shard.numel:
                raise RunError(f"{manifest.path} lacks part of the {kind} of {shard.name}")
