"""A model in a Hugging Face folder or on the hub. Only safetensors are read: a pickle can run code."""

import functools
import glob
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint import hf_files
from samestep.checkpoint.hf_files import CONFIG, Files
from samestep.checkpoint.model_file import check_weights
from samestep.checkpoint.saved import SavedModel
from samestep.checkpoint.tensor_file import TensorFile
from samestep.data import hub
from samestep.data.tokenizer import Tokenizer, load
from samestep.errors import UsageError
from samestep.files import read_whole
from samestep.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from samestep.hf.config import Unsupported, from_config_json
from samestep.hf.convert import convert
from samestep.hf.quantized import QUANTIZATION, Place, require_nf4, take_matrices
from samestep.mesh.hardware import one_thread
from samestep.models import foreign
from samestep.models.builtin import BuiltinSpec
from samestep.models.huggingface import HuggingFaceSpec
from samestep.models.lora import is_transposed, linear_layers
from samestep.models.quantized import can_quantize
from samestep.models.spec import ModelSpec
from samestep.ops import nf4

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FLOATS = ("F64", "F32", "F16", "BF16")
USUAL_SEQ = 512  # published contexts reach 131,072, at which a default batch would fit in no memory


def spec_of(files: Files, name: str, kind: str | None) -> ModelSpec:
    """Our own transformer where that computes the same, and otherwise the one in `transformers`."""
    config = hf_files.parse(files, CONFIG)
    if quantization := config.pop(QUANTIZATION, None):  # the tensors show which layers it applies to
        require_nf4(quantization, name)
        nf4.bitsandbytes()
    if kind != "huggingface":
        try:
            return BuiltinSpec(from_config_json(config, name))
        except Unsupported:
            if kind == "transformer":
                raise
    return HuggingFaceSpec.of(config, name)


class HuggingFaceModel(SavedModel):
    def __init__(self, folder: Path, name: str, kind: str | None = None) -> None:
        self.path, self.name, self.hf_files = folder, name, hf_files.read(folder)
        self.published = str(folder.absolute())
        self.spec = spec_of(self.hf_files, name, kind)
        self._find_tensors([folder / file for file in _weight_files(folder, name)])
        if isinstance(self.spec, HuggingFaceSpec):
            self._match_library(self.spec)
        elif self.config.layers > len(self._places):
            raise self._mismatch(f"has too few tensors for {self.config.layers} layers")
        elif self.config.tie and not self._join(EMBEDDING, HEAD):
            self.spec = BuiltinSpec(replace(self.config, tie=False))
        self._check_tensors()
        if self._matrices:
            self.spec = replace(self.spec, quantized=self._quantized_layers())

    @property
    def usual_seq(self) -> int:
        return min(self.config.seq, USUAL_SEQ)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return load(str(self.path / hf_files.TOKENIZER)) if hf_files.TOKENIZER in self.hf_files else None

    def tensor(self, name: str) -> Tensor:
        file, key = self._places[name]
        if key in self._matrices:
            return self.dequantized(name.removesuffix(".weight"))
        return file.tensor(key).float()

    def packed(self, layer: str) -> nf4.Packed:
        stored = self._matrices.get(self._places[f"{layer}.weight"][1])
        return stored.read() if stored else super().packed(layer)

    def _find_tensors(self, paths: list[Path]) -> None:
        self._places = _places(paths)
        self._matrices = take_matrices(self._places)

    def _quantized_layers(self) -> tuple[str, ...]:
        """Those that stay in 4 bits. An output head that is stored so is dequantized."""
        stored = {name for name, (_, key) in self._places.items() if key in self._matrices}
        return tuple(
            name
            for name, layer in linear_layers(self.spec.skeleton)
            if f"{name}.weight" in stored
            and can_quantize(layer)
            and not self.spec.is_embedding(f"{name}.weight")
        )

    def _join(self, name: str, alias: str) -> bool:
        """Tied weights may be stored under either name, or both. If both differ, they are not tied."""
        if alias in self._places:
            with one_thread():  # ranks are forked later, and a pool of threads would not survive that
                if name in self._places and not torch.equal(self.tensor(name), self.tensor(alias)):
                    return False
            self._places[name] = self._places.pop(alias)
        return True

    def _match_library(self, spec: HuggingFaceSpec) -> None:
        """Rename the stored tensors to the module's parameters, and take its buffers into the spec."""
        model: Any = spec.skeleton
        known, prefix = model.state_dict().keys(), f"{model.base_model_prefix}."
        # Files that were saved without the head, as GPT-2's are, lack the prefix.
        self._places = {
            prefix + key if prefix + key in known else key: at for key, at in self._places.items()
        }
        if not all([self._join(name, alias) for alias, name in foreign.tied_names(model).items()]):
            untied = spec.config.config_json | {"tie_word_embeddings": False}
            spec = HuggingFaceSpec(replace(spec.config, config_json=untied))
        wanted = spec.stored_shapes()
        if converted := not wanted.keys() <= self._places.keys():
            self._find_tensors([convert(spec, self.path, self.name)])
        buffers = {
            name: self.tensor(name).flatten().tolist()
            for name in foreign.stored_buffers(model)
            if name in self._places
        }
        # What older versions stored and this one works out, such as GPT-2's masks.
        ignored = [*(model._keys_to_ignore_on_load_unexpected or ()), r"\.(masked_)?bias$"]
        unwanted = [
            key for key in self._places if key not in wanted and any(re.search(each, key) for each in ignored)
        ]
        for key in {*buffers, *unwanted, *(name for name, _ in model.named_buffers())}:
            self._places.pop(key, None)
        self.spec = HuggingFaceSpec(replace(spec.config, buffers=buffers, converted=converted))

    def _check_tensors(self) -> None:
        for name, shape in self.shapes.items():
            if name not in self._places:
                raise self._mismatch(f"lacks the tensor {name}")
            file, key = self._places[name]
            found = file.shapes[key]
            if key in self._matrices:
                layer = name.removesuffix(".weight")
                found = self.packed(layer)[1:][
                    :: -1 if is_transposed(self.spec.skeleton.get_submodule(layer)) else 1
                ]
            elif file.dtype(key) not in FLOATS:
                raise UsageError(
                    f"{self.name} stores {key} as {file.dtype(key)}; choose a model that is not quantized"
                )
            if found != shape:
                raise self._mismatch(f"has {name} of shape {found}, not {shape}")
        if extra := sorted(self._places.keys() - self.shapes.keys()):
            raise self._mismatch(f"has the tensor {extra[0]}, which its model does not use")

    def _mismatch(self, problem: str) -> UsageError:
        return UsageError(f"{self.name} {problem}. Check that its {CONFIG} and its weights belong together")


def _places(paths: list[Path]) -> dict[str, Place]:
    """Each tensor's name -> its file and its key there."""
    places: dict[str, Place] = {}
    for path in paths:
        try:
            file = TensorFile(path)
        except OSError as error:
            raise UsageError(
                f"{path} cannot be read ({error}). Download it again; a git clone needs `git lfs pull`"
            ) from error
        if "weights_sha256" in file.metadata:  # `samestep export` wrote it
            check_weights(file, file.metadata["weights_sha256"])
        # Old files store what rope_theta implies.
        places |= {key: (file, key) for key in file.shapes if not key.endswith("rotary_emb.inv_freq")}
    return places


def _weight_files(folder: Path, name: str) -> list[str]:
    if (folder / WEIGHTS).is_file():
        return [WEIGHTS]
    if not (folder / INDEX).is_file():
        raise UsageError(
            f"{name} has no {WEIGHTS}. Pickled weights such as pytorch_model.bin are never loaded, since they can "
            "run code; if you trust them, load the model in transformers and call save_pretrained"
        )
    files = hf_files.parse({INDEX: read_whole(folder / INDEX)}, INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(
        isinstance(file, str) and Path(file).name == file and file.endswith(".safetensors")
        for file in files.values()
    ):
        raise UsageError(f"the weight_map of {folder / INDEX} must name .safetensors files in its own folder")
    return sorted(set(files.values()))


def fetch(name: str, kind: str | None) -> Path:
    """The folder in the hub's cache with a model's files, or an adapter's."""
    folder = hub.download(name, *hf_files.PATTERNS, ADAPTER_CONFIG, INDEX)
    if (folder / CONFIG).is_file():
        spec_of(hf_files.read(folder), name, kind)  # refuse before gigabytes are fetched
    elif not (folder / ADAPTER_CONFIG).is_file():
        raise UsageError(f"{name} on Hugging Face has no {CONFIG}; name a model that transformers saved")
    shards = _weight_files(folder, name) if (folder / INDEX).is_file() else []
    return hub.download(hub.at_commit(name, folder), WEIGHTS, *map(glob.escape, shards), ADAPTER_WEIGHTS)
