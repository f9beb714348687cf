"""Token ids that stay on disk, are read by position, and are never read wrong because a file has changed."""

import bisect
import functools
import hashlib
import itertools
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from samestep.errors import RunError

Stamp = tuple[int, int, int]
BLOCK_IDS = 1 << 19


class Ids(Protocol):
    """What is needed of an array of ids."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> np.ndarray: ...


def stamp_of(file: Path | int) -> Stamp:
    """Every write changes it, even one that puts the size and the time of modification back."""
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def blocks(ids: Ids) -> Iterator[np.ndarray]:
    return (ids[start : start + BLOCK_IDS] for start in range(0, len(ids), BLOCK_IDS))


@dataclass(eq=False)
class IdFile:
    """Ids in a cache entry or in a user's token file. A memory map would show later writes in silence."""

    path: Path
    dtype: np.dtype
    offset: int  # bytes before the first id
    count: int
    stamp: Stamp  # from before `sha256` was checked
    sha256: str = ""  # of the ids as stored

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self.count)
        try:
            handle = _open(self)
            while True:
                data = self._read(handle, start, stop)
                if (stamp := stamp_of(handle.descriptor)) == self.stamp:
                    return np.frombuffer(data, self.dtype)
                # A `touch` or a new link changes the stamp too, and must not end a run.
                digest = hashlib.sha256()
                for first in range(0, self.count, BLOCK_IDS):
                    digest.update(self._read(handle, first, min(first + BLOCK_IDS, self.count)))
                if digest.hexdigest() != self.sha256:
                    raise OSError("its ids are not what they were")
                self.stamp = stamp
        except OSError as error:
            raise RunError(
                f"{self.path} changed while in use: {error.strerror or error}. No step has used the change. "
                "Continue with --resume, which rebuilds the token cache; a .bin of yours must be restored first"
            ) from None

    def _read(self, handle: "_Handle", start: int, stop: int) -> bytes:
        width = self.dtype.itemsize
        return os.pread(handle.descriptor, max(0, stop - start) * width, self.offset + start * width)


class _Handle:
    def __init__(self, file: IdFile) -> None:
        self.descriptor = os.open(file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


_open = functools.lru_cache(maxsize=128)(_Handle)  # a corpus may have more shards than a process may open


class Tokens:
    """Arrays of ids end to end, or the stretch from `start` to `stop` of that. Only a slice is ever read."""

    def __init__(self, parts: Sequence[Ids], start: int = 0, stop: int | None = None) -> None:
        self._parts, self._edges = parts, [0, *itertools.accumulate(map(len, parts))]
        self._start, self._count = start, (self._edges[-1] if stop is None else stop) - start

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self._count)
        start, stop, found = start + self._start, stop + self._start, []
        while start < stop:
            index = bisect.bisect_right(self._edges, start) - 1
            found.append(self._parts[index][start - self._edges[index] : stop - self._edges[index]])
            start = self._edges[index + 1]
        return found[0] if len(found) == 1 else np.concatenate([np.empty(0, np.uint16), *found])

    def tolist(self) -> list[int]:
        return self[:].tolist()
