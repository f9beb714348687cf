"""Files that already hold ids: nanoGPT's .bin and meta.pkl, and llm.c's shards."""

import hashlib
import io
import pickle
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

import numpy as np

from samestep.data import cache
from samestep.data.config import DataConfig
from samestep.data.decode import BLOCK, is_compressed, open_bytes, read_head, refuse_lfs_pointer
from samestep.data.folders import listing
from samestep.data.tokens import IdFile, blocks, stamp_of
from samestep.errors import UsageError, retry
from samestep.files import MAX_WHOLE_BYTES, sha256_of

# llm.c's header is 256 int32: a magic number that fixes the width, a version, the count of ids.
_HEADER_BYTES = 1024
_HEADER_DTYPES = {struct.pack("<i", 20240520): "<u2", struct.pack("<i", 20240801): "<u4"}


def has_header(head: bytes) -> bool:
    return head[:4] in _HEADER_DTYPES and len(head) >= _HEADER_BYTES


def open_all(
    paths: list[Path], vocab_size: int, config: DataConfig, notify: Callable[[str], None]
) -> list[IdFile]:
    """The files' ids where they lie. `checked_blocks` must go through each before it is used."""
    files, guessed = [], []
    for path in paths:
        head, offset, promised = read_head(path), 0, None
        if has_header(head):
            dtype, offset = np.dtype(_HEADER_DTYPES[head[:4]]), _HEADER_BYTES
            promised = struct.unpack_from("<i", head, 8)[0]
        elif config.token_bytes:
            dtype = np.dtype(f"<u{config.token_bytes}")
        elif len(head) >= 64 and any(head[:_HEADER_BYTES]) and _looks_32_bit(head[:_HEADER_BYTES]):
            dtype = np.dtype("<u4")
            guessed.append(path)
        elif head and not len(head) % 4 and np.frombuffer(head, "<u4").max() < vocab_size:
            raise UsageError(
                f"{path} could hold ids of 16 or of 32 bits. Say which with --token-bytes 2 or 4.",
                retry(token_bytes=2),
                retry(token_bytes=4),
            )
        else:
            dtype = np.dtype("<u2")
        place, size = _unpacked(path, notify) if is_compressed(path) else (path, path.stat().st_size)
        count, rest = divmod(size - offset, dtype.itemsize)
        if rest:
            raise UsageError(
                f"{path} ends inside a {8 * dtype.itemsize}-bit id: it is cut short or is not a token "
                "file. Write it again, or give its --token-bytes."
            )
        if promised not in (None, count):
            raise UsageError(
                f"{path} holds {count:,} tokens but its header says {promised:,}. Write it again."
            )
        files.append(IdFile(place.absolute(), dtype, offset, count, stamp_of(place)))
    if guessed:
        notify(f"taken for ids of 32 bits; if they have 16, add --token-bytes 2: {listing(guessed)}")
    return files


def _unpacked(path: Path, notify: Callable[[str], None]) -> tuple[Path, int]:
    """A cache entry that starts with a compressed file's contents, and their size."""
    place = cache.path_for("unpacked", sha256_of(path))

    def contents() -> Iterator[np.ndarray]:
        with open_bytes(path) as file:
            while block := file.read(BLOCK):
                if len(block) % 2:
                    raise UsageError(f"{path} ends inside an id: it is cut short or is not a token file.")
                yield np.frombuffer(block, "<u2")

    entry = cache.fetch(place, str(path), lambda: cache.write(place, contents(), 1 << 16, ""), notify)
    return place, 2 * len(entry.ids)


def checked_blocks(file: IdFile, vocab_size: int) -> Iterator[np.ndarray]:
    """All ids, each within the vocabulary. At their end, the file has its `sha256`."""
    digest, count = hashlib.sha256(), 0
    for ids in blocks(file):
        if ids.max() >= vocab_size:
            index = int(np.argmax(ids >= vocab_size))
            raise UsageError(
                f"{file.path}: token {count + index:,} has id {ids[index]}, but the tokenizer has only {vocab_size:,} "
                "ids. Give the --tokenizer that made the file (for nanoGPT's, openai-community/gpt2), or its "
                f"--token-bytes if that is not {file.dtype.itemsize}."
            )
        digest.update(ids.data)
        count += len(ids)
        yield ids
    file.sha256 = digest.hexdigest()


def _looks_32_bit(block: bytes) -> bool:
    """Read as 16 bits, 32-bit ids leave every second value tiny and mostly zero; no text does that."""
    values = np.frombuffer(block, "<u2", len(block) // 2)
    low, high = values[0::2], values[1::2]
    return bool(high.max() < 4 and (high == 0).mean() > 0.5 and np.median(low) >= 4)


class _PlainData(pickle.Unpickler):
    """With no classes or functions to be had, a pickle cannot run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def read_alphabet(path: Path) -> str:
    """The characters in a nanoGPT meta.pkl, in the order of their ids."""
    with open_bytes(path) as file:
        refuse_lfs_pointer(path, data := file.read(MAX_WHOLE_BYTES))
    try:
        table = _PlainData(io.BytesIO(data)).load()["itos"]
        alphabet = "".join(table[index] for index in range(len(table)))
        if not alphabet or len(set(alphabet)) != len(table) or len(alphabet) != len(table):
            raise ValueError("its entries are not distinct characters")
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UsageError(
            f"{path} is not nanoGPT's table of characters ({error}). Train on the text file instead."
        ) from None
    return alphabet
