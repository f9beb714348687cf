"""Matrices in NF4 as `transformers` and bitsandbytes store them, read and written."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.tensor_file import TensorFile
from samestep.errors import UsageError
from samestep.mesh.hardware import one_thread
from samestep.models.lora import linear_layers
from samestep.models.spec import ModelSpec
from samestep.ops import nf4

QUANTIZATION = "quantization_config"  # in a config.json
STATE = "quant_state.bitsandbytes__nf4"  # the bytes of a JSON object, with the matrix's shape
# The tensors of a matrix beside its codes, by what their keys add to the key of those.
PARTS = (STATE, "absmax", "quant_map", "nested_absmax", "nested_quant_map")
Place = tuple[TensorFile, str]  # a file, and a key in it


def require_nf4(config: Any, name: str) -> None:
    """Refuse the quantization_config of any other format."""
    if not isinstance(config, dict) or not (
        config.get("load_in_4bit") and config.get("bnb_4bit_quant_type") == "nf4"
    ):
        raise UsageError(
            f"{name} has a {QUANTIZATION} other than bitsandbytes' NF4; choose a model that is not quantized, "
            "and add --quantize nf4"
        )


class StoredMatrix:
    """One matrix of a folder, whose tensors may lie in several files."""

    def __init__(self, key: str, places: Mapping[str, Place]) -> None:
        self._key, self._codes = key, places[key]
        self._parts = {part: places[f"{key}.{part}"] for part in PARTS if f"{key}.{part}" in places}

    def read(self) -> nf4.Packed:
        """Scales that were quantized in their turn are dequantized, as bitsandbytes does at each use."""
        library, (file, key) = nf4.bitsandbytes(), self._codes
        parts = {part: place[0].tensor(place[1]) for part, place in self._parts.items()}
        try:
            with one_thread():  # ranks may be forked later, and a pool of threads would not survive that
                state = library.QuantState.from_dict(parts, torch.device("cpu"))
                codes, scales = file.tensor(key).view(-1).view(torch.uint8), state.absmax
                size, blocks = state.shape.numel(), -(-state.shape.numel() // nf4.BLOCK)
                if state.blocksize % nf4.BLOCK or not torch.equal(state.code, nf4.levels()):
                    raise ValueError(f"its levels are not NF4's, in blocks of a multiple of {nf4.BLOCK}")
                if 2 * len(codes) < size or len(scales) != -(-size // state.blocksize):
                    raise ValueError(f"its codes and scales do not fit the shape {list(state.shape)}")
                if state.nested:
                    if len(state.state2.absmax) * state.state2.blocksize < len(scales):
                        raise ValueError("it has too few scales of scales")
                    scales = library.dequantize_blockwise(scales, state.state2) + state.offset
                scales = scales.float().repeat_interleave(state.blocksize // nf4.BLOCK)[:blocks]
                return nf4.Packed(nf4.join(codes[: blocks * nf4.CODE_BYTES], scales), *state.shape)
        except (KeyError, ValueError, TypeError, AssertionError, AttributeError, RuntimeError) as error:
            raise UsageError(
                f"the 4-bit matrix {self._key} in {file.path} cannot be read ({error}). Download it again"
            ) from error


def take_matrices(places: dict[str, Place]) -> dict[str, StoredMatrix]:
    """Find the matrices in NF4, by the keys of their codes. Their other tensors leave `places`."""
    found = {key: StoredMatrix(key, places) for key in places if f"{key}.{STATE}" in places}
    for key in found:
        for part in PARTS:
            places.pop(f"{key}.{part}", None)
    return found


def stored_tensors(key: str, matrix: nf4.Packed, dtype: torch.dtype) -> dict[str, Tensor]:
    """What a file holds of a matrix, in the order of the keys. `dtype` is that of the model's other tensors."""
    (codes, scales), shape = nf4.split(matrix.data), [matrix.outputs, matrix.inputs]
    facts = {"quant_type": "nf4", "blocksize": nf4.BLOCK, "dtype": _name_of(dtype), "shape": shape}
    text = json.dumps(facts).encode()
    text += b" " * (-len(text) % 8)  # so that the file's later tensors stay aligned
    return {
        key: codes[: -(-matrix.outputs * matrix.inputs // 2), None],
        f"{key}.absmax": scales,
        f"{key}.quant_map": nf4.levels(),
        f"{key}.{STATE}": torch.tensor([*text], dtype=torch.uint8),
    }


def quantization_config(spec: ModelSpec, dtype: torch.dtype) -> dict[str, Any]:
    """With which `transformers` expects exactly the quantized layers of `spec` in 4 bits."""
    plain = {name for name, _ in linear_layers(spec.skeleton)} - {*spec.quantized}
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_compute_dtype": _name_of(dtype),
        "llm_int8_skip_modules": sorted({"lm_head", *plain}),  # despite its name, also for 4 bits
    }


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
