"""safetensors files, written and read one tensor at a time.

The library writes only from a dict of all tensors, and reads by mapping the file, whose pages then count as
the process's memory. Either would make a rank hold the whole model.
"""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


def header_for(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    """What comes before these tensors' bytes, in this order. They may be on the meta device."""
    entries: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for name, tensor in tensors.items():
        span = [offset, offset := offset + tensor.numel() * tensor.element_size()]
        entries[name] = {"dtype": NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that a reader that maps the file finds aligned tensors
    return len(text).to_bytes(8, "little") + text


def bytes_of(tensor: Tensor) -> memoryview:
    """With no copy, if the tensor is contiguous and on the host."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class TensorFile:
    """Reads the header once. It holds no open file, so it can be sent to other processes.

    A file that is not valid, or that is replaced between two reads, raises OSError.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self._identity = _identity(os.fstat(file.fileno()))
            try:
                with safe_open(path, "pt"):  # checks the header against the file's size
                    length = int.from_bytes(file.read(8), "little")
                    self._entries = json.loads(file.read(length))
            except SafetensorError as error:
                raise OSError(str(error)) from error
        self._start = 8 + length
        self.metadata: dict[str, str] = self._entries.pop("__metadata__", None) or {}
        self.shapes = {name: tuple(entry["shape"]) for name, entry in self._entries.items()}

    def dtype(self, name: str) -> str:
        """As the file spells it, such as BF16."""
        return self._entries[name]["dtype"]

    def tensor(self, name: str) -> Tensor:
        return self.run(name, 0, math.prod(self.shapes[name])).view(self.shapes[name])

    def run(self, name: str, start: int, stop: int) -> Tensor:
        """Elements start..stop-1 of the flattened tensor."""
        values = torch.empty(stop - start, dtype=DTYPES[self.dtype(name)])
        target: np.ndarray = values.view(torch.uint8).numpy()
        with self.path.open("rb") as file:
            file.seek(self._start + self._entries[name]["data_offsets"][0] + start * values.element_size())
            if (
                file.readinto(target.data) != len(target)
                or _identity(os.fstat(file.fileno())) != self._identity
            ):
                raise OSError(f"{self.path} changed while it was being read")
        return values
