"""Any `state_dict` as JSON plus flat tensors, and back with the same types. Nothing is pickled."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.engine.tensors import as_real
from samestep.errors import UsageError

SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list}


class Packer:
    """Packed, a plain value is itself, and anything else is an object whose `type` says what it was."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._seen: dict[int, tuple[Tensor, dict[str, Any]]] = {}  # the tensor too, so its id stays its own

    def pack(self, value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {"type": kind, "of": self.pack(torch.from_numpy(np.array(value)), path)}
        if isinstance(value, float) and not math.isfinite(value):
            return {"type": "float", "of": repr(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, Tensor):
            if id(value) not in self._seen:
                self._seen[id(value)] = value, self._tensor(value.detach(), path)
            return self._seen[id(value)][1]
        if isinstance(value, Mapping):
            pairs = [
                [self.pack(key, path), self.pack(item, f"{path}/{key}" if path else str(key))]
                for key, item in value.items()
            ]
            return {"type": "counter" if isinstance(value, Counter) else "dict", "of": pairs}
        if isinstance(value, list | tuple):
            items = [self.pack(item, f"{path}/{index}") for index, item in enumerate(value)]
            return {"type": "list" if isinstance(value, list) else "tuple", "of": items}
        raise UsageError(
            f"{path} is a {type(value).__name__}, which a checkpoint cannot hold without pickle. Keep to tensors, "
            "arrays, numbers, strings, lists, tuples and dicts in a state_dict"
        )

    def _tensor(self, tensor: Tensor, path: str) -> dict[str, Any]:
        if tensor.is_sparse:
            # As it stands: coalescing now would add its entries in another order than a straight run does.
            parts = self.pack((tensor._indices(), tensor._values()), path)
            return {
                "type": "sparse",
                "of": parts,
                "shape": [*tensor.shape],
                "coalesced": tensor.is_coalesced(),
            }
        if tensor.is_complex():
            return {"type": "complex", "of": self._tensor(as_real(tensor), path)}
        while path in self.tensors:  # the keys 1 and "1" read alike
            path += "'"
        self.tensors[path] = tensor
        return {
            "type": "tensor",
            "of": path,
            "strides": [*torch.empty_like(tensor, device="meta").stride()],
            "host": tensor.is_cpu,
        }


def unpack(packed: Any, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    if not isinstance(packed, dict):
        return packed
    kind, of = packed["type"], packed["of"]
    if kind == "float":
        return float(of)
    if kind == "tensor":
        values = tensors[of]
        where = "cpu" if packed["host"] else device
        return values.new_empty_strided(values.shape, packed["strides"], device=where).copy_(values)
    if kind in SEQUENCES:
        return SEQUENCES[kind](unpack(item, tensors, device) for item in of)
    if kind in ("dict", "counter"):
        items = {unpack(key, tensors, device): unpack(item, tensors, device) for key, item in of}
        return Counter(items) if kind == "counter" else items
    inner = unpack(of, tensors, device)
    if kind == "sparse":
        return torch.sparse_coo_tensor(
            inner[0], inner[1], packed["shape"], is_coalesced=packed["coalesced"], check_invariants=True
        )
    if kind == "complex":
        return torch.view_as_complex(inner)
    return inner.numpy() if kind == "array" else inner.numpy()[()]
