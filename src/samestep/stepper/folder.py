"""What a folder of `Stepper` checkpoints has beside them: its lock, and the frozen weights that they share."""

import contextlib
import os
import weakref
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock
from torch import Tensor

from samestep import files
from samestep.checkpoint.manifest import Damaged, complete, read_manifest
from samestep.checkpoint.session import LOCK, lock
from samestep.checkpoint.store import write_tensors
from samestep.checkpoint.tensor_file import TensorFile
from samestep.engine.tensors import as_bytes, digest
from samestep.errors import RunError
from samestep.upgrade import stepper as upgrade

# A second Stepper in one process, as in a notebook, shares the first one's lock.
_locks: weakref.WeakValueDictionary[tuple[int, Path], FileLock] = weakref.WeakValueDictionary()


def lock_folder(folder: Path) -> FileLock:
    """Keep other jobs from saving in `folder`, for as long as the result is kept."""
    key, path = (os.getpid(), folder.resolve()), folder / LOCK
    held = _locks.get(key)
    if held is None or not path.exists():
        held = _locks[key] = lock(path, folder, "save in another folder")
    return held


class FrozenWeights:
    """`frozen/SHA256.safetensors`: the bytes of each frozen tensor, stored once for all checkpoints."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._intact: set[str] = set()

    def _path(self, sha256: str) -> Path:
        return self.folder / "frozen" / f"{Path(sha256).name}.safetensors"

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """Store those of `tensors`, which are keyed by hash, that are not there yet or are damaged."""
        for sha256, tensor in tensors.items():
            path = self._path(sha256)
            if not (path.exists() and (sha256 in self._intact or self._bytes(sha256) is not None)):
                path.parent.mkdir(exist_ok=True)
                try:
                    with files.replacing(path) as draft:
                        write_tensors({"bytes": as_bytes(tensor)}, draft)
                except OSError as error:
                    raise RunError(
                        f"could not write {path}: {error}. Older checkpoints are intact"
                    ) from error
            self._intact.add(sha256)

    def _bytes(self, sha256: str) -> Tensor | None:
        with contextlib.suppress(OSError, KeyError):
            stored = TensorFile(self._path(sha256)).tensor("bytes")
            if digest([stored]) == sha256:
                return stored
        return None

    def read(self, name: str, sha256: str, current: Tensor) -> Tensor:
        """The saved value of a tensor that is `current` now. The file is not needed if they are equal."""
        if digest([current]) == sha256:
            return current.detach()
        if (stored := self._bytes(sha256)) is None:
            raise RunError(
                f"the frozen weight {name} is not what the checkpoint had, and {self._path(sha256)} is missing or "
                "damaged. Restore that file, or build the model with the frozen weights of the saved run"
            )
        return stored.view(current.dtype).view(current.shape)

    def remove_unused(self) -> None:
        stored = [*(self.folder / "frozen").glob("*")]
        try:
            manifests = [read_manifest(path) for path in complete(self.folder)] if stored else []
        except Damaged:
            return  # it may be repaired, and need them
        used = {
            self._path(sha256)
            for each in manifests
            for sha256 in upgrade.library(each["library"], each.path)["frozen"].values()
        }
        for path in {*stored} - used:
            path.unlink()
