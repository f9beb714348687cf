"""The token cache: one file an entry, named by its key, that vouches for its own contents.

ids (little-endian) | trailer (JSON) | the trailer's length (8 bytes) | the trailer's SHA-256
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data.tokens import IdFile, Stamp, stamp_of
from samestep.errors import UsageError
from samestep.files import cache_folder, make_private, replacing

# Raise this whenever the layout changes, or the same files would give other ids.
FORMAT = 1
_END_BYTES = 8 + 32


@dataclass(frozen=True)
class Entry:
    ids: IdFile
    tokenizer: str
    starts: list[int] | None  # where each file's ids begin, if that was recorded
    notes: Mapping[str, Any]  # whatever else its maker needs


def _entry(path: Path, trailer: dict[str, Any], stamp: Stamp) -> Entry:
    ids = IdFile(path, np.dtype(trailer["dtype"]), 0, trailer["count"], stamp, trailer["ids_sha256"])
    return Entry(ids, trailer["tokenizer"], trailer.get("starts"), trailer.get("notes", {}))


def dtype_for(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def entries() -> Path:
    return cache_folder() / f"tokens-v{FORMAT}"


def path_for(*key: object) -> Path:
    return entries() / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.tokens"


def read(path: Path) -> Entry | None:
    """None if the entry is missing or damaged."""
    try:
        with path.open("rb") as file:
            stamp = stamp_of(file.fileno())
            end = file.seek(-_END_BYTES, os.SEEK_END)
            length, digest = int.from_bytes(file.read(8), "little"), file.read()
            if length > min(end, 1 << 30):
                return None
            ids_bytes = file.seek(end - length)
            trailer = file.read(length)
            if hashlib.sha256(trailer).digest() != digest:
                return None
            entry = _entry(path, json.loads(trailer), stamp)
            file.seek(0)
            seen = hashlib.sha256()
            for start in range(0, ids_bytes, 1 << 20):
                seen.update(file.read(min(1 << 20, ids_bytes - start)))
            return entry if seen.hexdigest() == entry.ids.sha256 else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


def write(
    path: Path,
    runs: Iterable[np.ndarray],
    vocab_size: int,
    tokenizer: str,
    starts: list[int] | None = None,
    notes: Callable[[], Mapping[str, Any]] | None = None,
) -> Entry:
    """`starts` is read and `notes` is called last, so `runs` may fill them."""
    dtype, count, digest = dtype_for(vocab_size), 0, hashlib.sha256()
    with replacing(path) as draft, draft.open("wb") as file:
        draft.chmod(0o600)
        for ids in runs:
            data = ids.astype(dtype, copy=False).tobytes()
            file.write(data)
            digest.update(data)
            count += len(ids)
        facts = {"format": FORMAT, "dtype": dtype.str, "count": count, "ids_sha256": digest.hexdigest()}
        facts |= {"tokenizer": tokenizer} | ({} if starts is None else {"starts": starts})
        facts |= {"notes": notes()} if notes else {}
        trailer = json.dumps(facts).encode()
        file.write(trailer + len(trailer).to_bytes(8, "little") + hashlib.sha256(trailer).digest())
    return _entry(path, facts, stamp_of(path))


def fetch(path: Path, source: str, build: Callable[[], Entry], notify: Callable[[str], None]) -> Entry:
    """Return the entry at `path`. If it is not whole, one of the processes that want it calls `build` on `source`."""
    with contextlib.suppress(OSError):  # a cache that is only read need not be writable
        make_private(path.parent)
    if entry := read(path):
        return entry
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(path, notify):
            if entry := read(path):
                return entry
            if path.exists():
                notify(f"the cache entry {path} is damaged; building it again")
            for draft in path.parent.glob(f".{path.name}.*.partial"):  # left by a killed process
                draft.unlink(missing_ok=True)
            return build()
    except OSError as error:
        raise UsageError(
            f"cannot write the token cache in {cache_folder()} for {source}: {error.strerror or error}. "
            "Set SAMESTEP_CACHE to a writable folder with enough space."
        ) from None


@contextlib.contextmanager
def _locked(path: Path, notify: Callable[[str], None]) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(timeout=2)
    except Timeout:
        notify("waiting for another process that is tokenizing the same corpus")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
