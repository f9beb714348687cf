"""A checkpoint's manifest: reading it, and checking that the files are whole and cover every tensor."""

import functools
import hashlib
import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samestep import files
from samestep.checkpoint.tensor_file import TensorFile
from samestep.errors import NewerFormat, RunError
from samestep.mesh.shard import Shard
from samestep.upgrade import run as upgrade

FORMAT = 2
MANIFEST = "manifest.json"
CHECKPOINTS = "checkpoints"
SHARD_FILE = re.compile(r"rank\d+-\d+\.safetensors")


class Damaged(RunError):
    pass


def complete(folder: Path) -> list[Path]:
    """Published checkpoints, newest first. A folder with none of a checkpoint's files is not one."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    found = [path for path in found if (path / MANIFEST).exists() or any(path.glob("rank*.safetensors"))]
    return sorted(found, key=lambda path: -int(path.name[5:]))


def seal(contents: dict[str, Any]) -> dict[str, Any]:
    """With a hash of everything else, so that the manifest is checked like the files that it lists."""
    rest = {key: value for key, value in contents.items() if key != "sha256"}
    return {**rest, "sha256": hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()}


@dataclass(frozen=True)
class Manifest:
    path: Path  # the checkpoint's folder
    contents: dict[str, Any]
    _opened: dict[str, TensorFile] = field(default_factory=dict, compare=False, repr=False)

    def __getitem__(self, key: str) -> Any:
        return self.contents[key]

    def tensor(self, name: str) -> Shard | None:
        entry = self["tensors"].get(name)
        return entry and Shard(name, tuple(entry["shape"]), entry["dim"], entry["slices"])

    def index(self) -> dict[tuple[str, str, int], list[tuple[int, int, str, str]]]:
        """(kind, tensor, slice) -> its runs as (start, stop, file, key)."""
        return self._index

    @functools.cached_property
    def _index(self) -> dict[tuple[str, str, int], list[tuple[int, int, str, str]]]:
        runs = defaultdict(list)
        for name, entry in self["files"].items():
            for key, shard in entry.get("shards", {}).items():
                runs[entry["kind"], shard["name"], shard["slice"]].append((*shard["run"], name, key))
        return dict(runs)

    def tensor_file(self, name: str) -> TensorFile:
        if name not in self._opened:
            self._opened[name] = TensorFile(self.path / name)
        return self._opened[name]

    def check_coverage(self) -> None:
        """Every tensor's weights, and any other kind of it that is stored at all, must be there exactly once."""
        runs = self.index()
        for kind, name in {key[:2] for key in runs} | {("weights", name) for name in self["tensors"]}:
            tensor = self.tensor(name)
            if tensor is None:
                raise Damaged(f"the manifest has no shape for {name}")
            for whole in tensor.all_slices():
                edges = [
                    0,
                    *(edge for run in sorted(runs.get((kind, name, whole.slice), ())) for edge in run[:2]),
                    whole.numel,
                ]
                if edges[::2] != edges[1::2]:
                    raise Damaged(f"the files do not cover the {kind} of {name}")

    def check_files(self, index: int = 0, among: int = 1) -> None:
        """Hash this reader's share of the files."""
        for name in sorted(self["files"])[index::among]:
            self.check_file(name)

    def check_file(self, name: str) -> None:
        try:
            intact = files.sha256_of(self.path / name) == self["files"].get(name, {}).get("sha256")
        except OSError as error:
            raise Damaged(f"{name}: {error.strerror}") from error
        if not intact:
            raise Damaged(f"{name} does not match its hash")


def read_manifest(path: Path) -> Manifest:
    try:
        contents = json.loads(files.read_whole(path / MANIFEST))
        if contents != seal(contents):
            raise Damaged(f"{MANIFEST} does not match its hash")
        if contents["format"] > FORMAT:
            raise NewerFormat(
                f"{path} has checkpoint format {contents['format']}, and this samestep reads up to {FORMAT}. "
                "Upgrade samestep"
            )
        if any(Path(name).name != name for name in contents["files"]):
            raise Damaged(f"{MANIFEST} names a file outside its folder")
        manifest = Manifest(path, upgrade.facts(contents))
        manifest.check_coverage()
        return manifest
    except NewerFormat:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(f"{MANIFEST} cannot be read: {error}") from error
