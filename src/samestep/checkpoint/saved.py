"""A trained model, wherever it is stored: a run folder, a checkpoint or a model file."""

import copy
import functools
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checkpoint import hf_files, store
from samestep.checkpoint.hf_files import Files
from samestep.checkpoint.manifest import CHECKPOINTS, MANIFEST, Damaged, Manifest, complete, read_manifest
from samestep.checkpoint.model_file import FORMAT, model_path, read_model, weights_sha256, write_model
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError
from samestep.mesh.hardware import one_thread
from samestep.mesh.shard import join
from samestep.models.foreign import replace_parameters
from samestep.models.lora import is_transposed
from samestep.models.quantized import PACKED
from samestep.models.spec import FirstWeights, ModelSpec, Options, from_description
from samestep.ops import nf4
from samestep.ops.reference import Ops


class SavedModel(ABC):
    """Reads tensors one at a time. It holds no open file, so it can be sent to other processes."""

    path: Path
    spec: ModelSpec
    step: int | None = None
    name: str = ""  # as the user gave it
    recipe: Mapping[str, Any] = MappingProxyType({})  # of the run that made it, if that was ours
    hf_files: Files = MappingProxyType({})  # those of the Hugging Face model that it began as
    base: "SavedModel | None" = None  # the frozen weights, if this is an adapter
    published: str | None = (
        None  # for Hugging Face files: their folder, or their name on the hub with its commit
    )
    format: int = FORMAT  # of the checkpoint or the model file

    @property
    def config(self) -> Any:
        return self.spec.config

    @property
    def origin(self) -> str:
        """Which weights these are, for the user."""
        of = f" of {self.recipe['steps']}" if "steps" in self.recipe else ""
        return self.name if self.step is None else f"step {self.step}{of}, in {self.path}"

    @property
    def usual_seq(self) -> int:
        """The context to train and measure with, unless the user names one."""
        return self.config.seq

    @property
    def context(self) -> int:
        """The positions that it was trained for."""
        return max(self.spec.context, self.at_full_context().seq)

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    @abstractmethod
    def tensor(self, name: str) -> Tensor:
        """A whole fp32 parameter."""

    def packed(self, layer: str) -> nf4.Packed:
        """A linear layer's [outputs, inputs] matrix in NF4."""
        return nf4.quantize(self._turned(layer, self.tensor(f"{layer}.weight")))

    def dequantized(self, layer: str) -> Tensor:
        """The weight that a layer computes with in NF4."""
        with one_thread():  # ranks may be forked later, and a pool of threads would not survive that
            return self._turned(layer, nf4.dequantize(self.packed(layer))).contiguous()

    def _turned(self, layer: str, matrix: Tensor) -> Tensor:
        return matrix.t() if is_transposed(self.spec.skeleton.get_submodule(layer)) else matrix

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors that it stores, which are the trained ones, and any buffers that training has moved."""
        return self.spec.stored_shapes()

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """In name order, one at a time."""
        return ((name, self.tensor(name)) for name in sorted(self.shapes))

    @functools.cached_property
    def sha256(self) -> str:
        """The `weights_sha256` of these weights, which is the same however they are stored."""
        return weights_sha256(self.tensors())

    def weights(self, first: FirstWeights) -> FirstWeights:
        """Any parameter by its name: stored here, or in the base, or else as the network makes it."""
        rest = self.base.weights(first) if self.base else first

        def value(name: str) -> Tensor:
            layer, _, kind = name.rpartition(".")
            if name in self.shapes:
                return self.tensor(name)
            return self.packed(layer).data if kind == PACKED and not self.base else rest(name)

        return value

    def buffers(self) -> dict[str, Tensor]:
        """The buffers that training has moved, such as BatchNorm's statistics. The network makes the others."""
        own = {name: self.tensor(name) for name in self.spec.buffer_names() if name in self.shapes}
        return (self.base.buffers() if self.base else {}) | own

    def build(self, ops: Ops | None = None) -> nn.Module:
        """The whole model on the CPU, in fp32 but for its 4-bit layers, ready to evaluate."""
        model, first = self.spec.build(Options(ops or Ops(flash=True)))
        weights = self.weights(first)
        replace_parameters(model, lambda name, old: nn.Parameter(weights(name), old.requires_grad))
        model.load_state_dict(self.buffers(), strict=False)
        return model.eval()

    def merged(self) -> "SavedModel":
        """As plain fp32 weights: with 4-bit layers dequantized, and an adapter folded in."""
        if self.spec.lora:
            return _Merged(self)
        return self.with_quantized(()) if self.spec.quantized else self

    def with_quantized(self, layers: tuple[str, ...]) -> "SavedModel":
        """The same tensors, as a model that is built with these layers in 4 bits."""
        other = copy.copy(self)
        other.spec = replace(self.spec, quantized=layers)
        return other

    def at_full_context(self) -> ModelSpec:
        """A fine-tuned model still has its source's context, however short the run's --seq was."""
        positions = hf_files.parse(self.hf_files, hf_files.CONFIG).get("max_position_embeddings") or 0
        return replace(self.spec, config=replace(self.config, seq=max(self.config.seq, positions)))


class _Merged(SavedModel):
    def __init__(self, adapter: SavedModel) -> None:
        assert adapter.base and adapter.spec.lora
        self._adapter, self._frozen, self._lora = adapter, adapter.base, adapter.spec.lora
        self.spec, self._buffers = replace(adapter.spec, lora=None, quantized=()), adapter.buffers()
        self.shapes = adapter.base.shapes | {name: tuple(each.shape) for name, each in self._buffers.items()}
        self.path, self.name, self.step = adapter.path, adapter.name, adapter.step
        self.recipe, self.hf_files = adapter.recipe, adapter.hf_files

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._adapter.tokenizer

    @property
    def usual_seq(self) -> int:
        return self._adapter.usual_seq

    def tensor(self, name: str) -> Tensor:
        if name in self._buffers:
            return self._buffers[name]
        layer = name.removesuffix(".weight")
        is_quantized = layer in self._adapter.spec.quantized
        with one_thread():  # the same bits whatever the cores, since a run may start from them
            frozen = self._frozen.dequantized(layer) if is_quantized else self._frozen.tensor(name)
            return self._lora.merged(name, frozen, self._adapter.tensor)


class ModelFile(SavedModel):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.facts, self._tokenizer, self._file = read_model(path)
        self.spec, self.step = from_description(self.facts["model"], path), self.facts.get("step")
        self.recipe, self.sha256 = self.facts.get("recipe") or {}, self.facts["weights_sha256"]
        self.shapes, self.format = self._file.shapes, self.facts["format"]
        self.hf_files = hf_files.unpack(self._file.metadata.get(hf_files.STORED), path)
        if self.spec.can_build:
            buffers = self.spec.buffer_names()
            if {
                name: self.shapes[name] for name in self.shapes.keys() - buffers
            } != self.spec.stored_shapes():
                raise UsageError(
                    f"{path} is damaged: its tensors are not those of the model that it describes"
                )

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_json(self._tokenizer)

    def tensor(self, name: str) -> Tensor:
        return self._file.tensor(name)


class CheckpointModel(SavedModel):
    def __init__(self, manifest: Manifest) -> None:
        manifest.check_files()
        self.manifest, self.path, self.step = manifest, manifest.path, manifest["step"]
        if "model" not in manifest.contents:
            raise UsageError(
                f"{self.path} is a checkpoint of your own model, which only your own code can build"
            )
        self.spec, self.format = from_description(manifest["model"], self.path), manifest["format"]
        self.recipe, self.hf_files = manifest.contents.get("recipe") or {}, stored_hf_files(manifest)
        self.shapes = {name: tuple(entry["shape"]) for name, entry in manifest["tensors"].items()}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_json((self.path / "tokenizer.json").read_text(encoding="utf-8"))

    def tensor(self, name: str) -> Tensor:
        return read_tensor(self.manifest, "weights", name)


def save_copy(saved: SavedModel, tokenizer: Tokenizer, path: Path) -> None:
    """Write any model as one model file."""
    facts = {
        "model": saved.spec.describe(),
        "step": saved.step,
        "val_loss": None,
        "recipe": dict(saved.recipe),
    }
    texts = {"tokenizer": tokenizer.to_json(), **hf_files.pack(saved.hf_files)}
    write_model(path, saved.shapes, saved.tensors(), facts, texts)


def stored_hf_files(manifest: Manifest) -> Files:
    if hf_files.STORED not in manifest["files"]:
        return {}
    manifest.check_file(hf_files.STORED)
    return hf_files.unpack((manifest.path / hf_files.STORED).read_text(encoding="utf-8"), manifest.path)


def read_tensor(manifest: Manifest, kind: str, name: str) -> Tensor:
    tensor = manifest.tensor(name)
    if tensor is None:
        raise UsageError(f"{manifest.path} has no tensor {name}")
    pieces = [(shard, torch.empty(shard.numel)) for shard in tensor.all_slices()]
    store.load(manifest, {kind: pieces})
    return join(pieces)


def open_model(path: Path, warn: Callable[[str], None] = lambda text: None) -> SavedModel:
    """A run folder means its newest checkpoint; its best model is `RUN/best`."""
    found: SavedModel | None = None
    damage = None
    for checkpoint in [path] if (path / MANIFEST).exists() else complete(path / CHECKPOINTS):
        try:
            found = CheckpointModel(read_manifest(checkpoint))
            break
        except Damaged as error:
            damage = damage or f"checkpoint {checkpoint} is damaged ({error})"
    for file in (path, model_path(path), model_path(path / "best")):
        if found is None and file.is_file():
            found = ModelFile(file)
    if found and damage:
        raise UsageError(f"{damage}. To use an earlier model of this run, name it: {found.path}")
    if found:
        if (path / CHECKPOINTS).is_dir() and (found.step or 0) < found.recipe.get("steps", 0):
            resume = shlex.join(["samestep", "train", "--out", str(path), "--resume"])
            warn(f"the run in {path} is unfinished; continue it with: {resume}")
        return found
    if damage:
        raise UsageError(damage)
    problem = "holds no model" if path.exists() else "does not exist"
    raise UsageError(f"{path} {problem}; give a run folder, a checkpoint, or the path that --ckpt named")
