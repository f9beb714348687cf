"""A trained model, wherever it is stored: a run folder, a checkpoint or a model file."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint import store
from samestep.checkpoint.manifest import CHECKPOINTS, MANIFEST, Damaged, Manifest, complete, read_manifest
from samestep.checkpoint.model_file import model_path, read_model, weights_sha256
from samestep.data.tokenizer import Tokenizer
from samestep.eqprop.model import EquilibriumConfig, EquilibriumTransformer
from samestep.errors import UsageError
from samestep.mesh.shard import join
from samestep.models.base import LanguageModel
from samestep.models.config import TransformerConfig
from samestep.models.transformer import Transformer

AnyConfig = TransformerConfig | EquilibriumConfig
KINDS: dict[str, tuple[Any, Any]] = {
    Transformer.kind: (TransformerConfig, Transformer),
    EquilibriumTransformer.kind: (EquilibriumConfig, EquilibriumTransformer),
}


def kind_of(config: AnyConfig) -> str:
    return next(kind for kind, (cls, _) in KINDS.items() if isinstance(config, cls))


def describe(config: AnyConfig) -> dict[str, Any]:
    """A model's shape as it is stored."""
    return {"kind": kind_of(config), **asdict(config)}


def _config(described: dict[str, Any], path: Path) -> AnyConfig:
    try:
        return KINDS[described["kind"]][0](
            **{key: value for key, value in described.items() if key != "kind"}
        )
    except (KeyError, TypeError) as error:
        raise UsageError(
            f"{path} holds a kind of model that this samestep does not know; upgrade it"
        ) from error


class SavedModel(ABC):
    """Reads tensors one at a time. It holds no open file, so it can be sent to other processes."""

    path: Path
    config: AnyConfig
    step: int | None = None
    name: str = ""  # as the user gave it
    recipe: Mapping[str, Any] = MappingProxyType({})  # of the run that made it, if that was ours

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
    @abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    @abstractmethod
    def tensor(self, name: str) -> Tensor:
        """A whole fp32 parameter."""

    def skeleton(self) -> LanguageModel:
        """The model on the meta device, where it takes no memory."""
        with torch.device("meta"):
            return KINDS[kind_of(self.config)][1](self.config)

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(parameter.shape) for name, parameter in self.skeleton().named_parameters()}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """In name order, one at a time."""
        return ((name, self.tensor(name)) for name in sorted(self.shapes))

    @functools.cached_property
    def sha256(self) -> str:
        """The `weights_sha256` of these weights, which is the same however they are stored."""
        return weights_sha256(self.tensors())

    def build(self) -> LanguageModel:
        """The whole model on the CPU in fp32, ready to evaluate."""
        model = self.skeleton()
        model.load_state_dict({name: self.tensor(name) for name, _ in model.named_parameters()}, assign=True)
        return model.eval()


class ModelFile(SavedModel):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.facts, self._tokenizer, self._file = read_model(path)
        self.config, self.step = _config(self.facts["model"], path), self.facts.get("step")
        self.recipe, self.sha256 = self.facts.get("recipe") or {}, self.facts["weights_sha256"]
        if self._file.shapes != self.shapes:
            raise UsageError(f"{path} is damaged: its tensors are not those of the model that it describes")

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
        self.config, self.recipe = (
            _config(manifest["model"], self.path),
            manifest.contents.get("recipe") or {},
        )

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_json((self.path / "tokenizer.json").read_text(encoding="utf-8"))

    def tensor(self, name: str) -> Tensor:
        return read_tensor(self.manifest, "weights", name)


def read_tensor(manifest: Manifest, kind: str, name: str) -> Tensor:
    tensor = manifest.tensor(name)
    if tensor is None:
        raise UsageError(f"{manifest.path} has no tensor {name}")
    pieces = [(shard, torch.empty(shard.numel)) for shard in tensor.all_slices()]
    store.load(manifest, {kind: pieces})
    return join(pieces)


def open_model(path: Path, warn: Callable[[str], None] = lambda text: None) -> SavedModel:
    """A run folder means its newest intact checkpoint; its best model is `RUN/best`."""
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
    if found:
        if damage:
            warn(damage)
        if (path / CHECKPOINTS).is_dir() and (found.step or 0) < found.recipe.get("steps", 0):
            warn(f"the run in {path} is unfinished; continue it with: samestep train --out {path} --resume")
        return found
    if damage:
        raise UsageError(damage)
    problem = "holds no model" if path.exists() else "does not exist"
    raise UsageError(f"{path} {problem}; give a run folder, a checkpoint, or the path that --ckpt named")
