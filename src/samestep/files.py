"""Files: the cache's folder, bounded reads, and writes that leave the old contents or the new, never a part."""

import contextlib
import hashlib
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from samestep.errors import UsageError

MAX_WHOLE_BYTES = 1 << 28


def cache_folder() -> Path:
    """Where samestep keeps what it can make again: tokens, converted models and compiled kernels."""
    if chosen := os.environ.get("SAMESTEP_CACHE"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or default)), "samestep")


def make_private(folder: Path) -> None:
    """Make a folder of the cache that only its owner can enter: it holds users' text and weights as they are."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(PermissionError):  # another user's, who has chosen to share it
        folder.chmod(0o700)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft path to write. It becomes `path` if the block succeeds, and is removed if not."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    except OSError as error:
        error.filename = error.filename or str(path)  # a failed write names no file
        raise
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Remove what a killed `replacing(path)` left. Only for the holder of the lock on `path`."""
    for draft in path.parent.glob(".*.partial"):
        if re.fullmatch(rf"\.{re.escape(path.name)}\.[0-9a-f]{{8}}\.partial", draft.name):
            draft.unlink(missing_ok=True)


def free_name(path: Path) -> Path:
    """`path`, or if that is taken, the first of path.2, path.3, ... that is not."""
    others = (path.with_name(f"{path.name}.{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], others) if not os.path.lexists(each))


def beside(folder: Path, suffix: str) -> Path:
    """A free name next to `folder`, such as runs/a-continued for runs/a."""
    if folder.name in ("", ".."):
        folder = Path(os.path.abspath(folder))
    return free_name(folder.parent / f"{folder.name}-{suffix}")


def set_aside(path: Path) -> Path:
    """Rename a damaged file or folder, since someone may yet want it. Returns its new path."""
    return path.rename(free_name(path.with_name(f"{path.name}.damaged")))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def read_whole(path: Path) -> bytes:
    """Read a file that is parsed in one piece, such as a config, unless it is too large to be one."""
    require_small(path)
    return path.read_bytes()


def require_small(path: Path) -> None:
    if path.stat().st_size > MAX_WHOLE_BYTES:
        raise UsageError(
            f"{path} has over {MAX_WHOLE_BYTES:,} bytes, the limit for a file read whole. "
            "Check that it is the right file, or restore it"
        )


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
