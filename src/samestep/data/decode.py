"""From a file's bytes to the same text however it was saved: compression, encoding, line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import zstandard

from samestep.errors import UsageError

BLOCK = 1 << 18  # characters or bytes read at a time
HEAD_BYTES = 1 << 13
MAX_WHOLE_CHARS = 1 << 28
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_ZSTANDARD_READ = 1 << 11  # each read is unpacked whole, to as much as 32,768 times its size


class _Zstandard(io.RawIOBase):
    """Frame after frame. The library's own reader takes a file that is cut short for a whole one."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._frame, self._ready = file, self._new_frame(), io.BytesIO()

    def _new_frame(self) -> Any:
        return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._ready.readinto(buffer)):
            packed = self._frame.unused_data or self._file.read(_ZSTANDARD_READ)
            if not packed and self._frame.eof:
                return 0
            if not packed:
                raise EOFError("it ends inside a frame")
            self._frame = self._new_frame() if self._frame.eof else self._frame
            self._ready = io.BytesIO(self._frame.decompress(packed))
        return count


_ZSTANDARD = rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"
_UNPACKERS: dict[bytes, Any] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    _ZSTANDARD: lambda file: io.BufferedReader(_Zstandard(file)),
}
# UTF-32 comes first because its little-endian byte-order mark starts with UTF-16's.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
# Formats whose first bytes can pass for text.
_BINARY_STARTS = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"\x28\xb5\x2f\xfd")
# Left out because text files use them: bell to carriage return, DOS's end of file, escape.
_CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file, unpacking it if its first bytes say so. A failed read is a UsageError."""
    unpack = None
    try:
        with path.open("rb") as file:
            unpack = next(
                (call for magic, call in _UNPACKERS.items() if re.match(magic, file.peek(10))), None
            )
            yield unpack(file) if unpack else file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        if unpack:
            raise UsageError(f"{path} is damaged or cut short ({error}). Download it again.") from None
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


@contextlib.contextmanager
def open_text(
    path: Path, encoding: str, remedy: str = "Save it as UTF-8, or give its --encoding."
) -> Iterator[TextIO]:
    """Open a file as text with LF for every line end. A byte-order mark stays, as U+FEFF."""
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 30) : error.end]
            raise UsageError(f"{path} is not valid {encoding.upper()} at {near!r}. {remedy}") from None


def read_head(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(HEAD_BYTES)


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(10)
    return any(re.match(magic, start) for magic in _UNPACKERS)


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    if re.match(rb"version https://\S*git-lfs\S*\s+oid sha256:", head):
        raise UsageError(f"{path} is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`.")


def stream_text(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        yield file.read(BLOCK).lstrip("\ufeff")
        yield from iter(lambda: file.read(BLOCK), "")


def read_text(path: Path, encoding: str | None = None) -> str:
    """The whole text of a file that fits in memory, such as a config."""
    if path.exists() and not path.is_file() and not path.is_dir():
        raise UsageError(f"{path} is a pipe or a device. Save its contents to a file and give that.")
    refuse_lfs_pointer(path, head := read_head(path))
    with open_text(path, encoding or encoding_of(head), "Save it as UTF-8.") as file:
        # In blocks: one read of so much would hold it several times over, at up to four bytes a character.
        blocks = list(itertools.islice(iter(lambda: file.read(BLOCK), ""), MAX_WHOLE_CHARS // BLOCK + 1))
    if sum(map(len, blocks)) > MAX_WHOLE_CHARS:
        raise UsageError(
            f"{path} has over {MAX_WHOLE_CHARS:,} characters, the limit for a file read whole. "
            "If it is a corpus, save it as JSON Lines."
        )
    return "".join(blocks).lstrip("\ufeff")


def unify_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def encoding_of(head: bytes, asked: str | None = None) -> str:
    """Name the encoding of a file that starts so: that of its byte-order mark, else `asked`, else UTF-8."""
    name = "utf-8" if asked is None else _codec_name(asked)
    for marked in ("utf-8", *_WIDE):
        if head.startswith("\ufeff".encode(marked)):
            return marked
    if head and name in ("utf-16", "utf-32"):
        raise UsageError(f"for a file with no byte-order mark, --encoding must be {name}-le or {name}-be.")
    return name


def _codec_name(encoding: str) -> str:
    """Python's one name for an encoding that has many."""
    try:
        "a".encode(encoding)  # unlike a look-up, this refuses codecs that are not for text
    except (LookupError, ValueError):
        raise UsageError(f"--encoding {encoding} is not a known text encoding, such as cp1252.") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def is_binary(head: bytes, encoding: str) -> bool:
    text = codecs.getincrementaldecoder(encoding)("replace").decode(head)
    # Random bytes are a tenth control characters. Scraped text has a stray one now and then.
    noisy = len(_CONTROL.findall(text)) > max(1, len(text) // 50)
    return head.startswith(_BINARY_STARTS) or noisy or ("\x00" in text and "\ufffd" in text)
