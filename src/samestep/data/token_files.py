"""Files that already hold ids: nanoGPT's .bin and meta.pkl, and llm.c's shards."""

import io
import pickle
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import numpy as np

from samestep.data.decode import BLOCK, open_bytes
from samestep.errors import UsageError

# llm.c's header is 256 int32: a magic number that fixes the width, a version, the count of ids.
_HEADER_BYTES = 1024
_HEADER_DTYPES = {struct.pack("<i", 20240520): "<u2", struct.pack("<i", 20240801): "<u4"}


def has_header(head: bytes) -> bool:
    return head[:4] in _HEADER_DTYPES and len(head) >= _HEADER_BYTES


def read_ids(path: Path, vocab_size: int) -> Iterator[np.ndarray]:
    with open_bytes(path) as file:
        block = file.read(_HEADER_BYTES)
        dtype: np.dtype = np.dtype("<u2")
        promised, count = None, 0
        if has_header(block):
            dtype, promised = np.dtype(_HEADER_DTYPES[block[:4]]), struct.unpack_from("<i", block, 8)[0]
            block = file.read(BLOCK)
        elif len(block) >= 64 and any(block) and _looks_32_bit(block):
            dtype = np.dtype("<u4")
        while block:
            if len(block) % dtype.itemsize:
                raise UsageError(
                    f"{path} ends inside a {8 * dtype.itemsize}-bit id: it is cut short or is not a token "
                    "file. Write it again."
                )
            ids = np.frombuffer(block, dtype)
            if ids.max() >= vocab_size:
                index = int(np.argmax(ids >= vocab_size))
                raise UsageError(
                    f"{path}: token {count + index:,} has id {ids[index]}, but the tokenizer has only "
                    f"{vocab_size:,} ids. Give the --tokenizer that made the file; for nanoGPT's that is "
                    "openai-community/gpt2, or char beside a meta.pkl."
                )
            count += len(ids)
            yield ids
            block = file.read(BLOCK)
    if promised is not None and promised != count:
        raise UsageError(f"{path} holds {count:,} tokens but its header says {promised:,}. Write it again.")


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
        data = file.read()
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
