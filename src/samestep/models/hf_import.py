"""Llama and Qwen3 weights from a Hugging Face folder or the hub. Only safetensors: a pickle can run code."""

import functools
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.model_file import check_weights
from samestep.checkpoint.tensor_file import TensorFile
from samestep.data import hub
from samestep.data.decode import read_text
from samestep.data.tokenizer import Tokenizer, load
from samestep.errors import UsageError
from samestep.mesh.hardware import one_thread
from samestep.models.config import TransformerConfig
from samestep.models.hf_config import CONFIG, from_config_json
from samestep.models.saved import SavedModel
from samestep.models.transformer import Transformer

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FLOATS = ("F64", "F32", "F16", "BF16")
USUAL_SEQ = 512  # published contexts reach 40,960, at which a default batch would fit in no memory


class HuggingFaceModel(SavedModel):
    config: TransformerConfig

    def __init__(self, folder: Path, name: str) -> None:
        self.path, self.name = folder, name
        self.config = from_config_json(_read_object(folder / CONFIG), name)
        self._places: dict[str, tuple[TensorFile, str]] = {}  # our name -> its file and key
        self._shapes: dict[str, tuple[int, ...]] = {}
        for file in _weight_files(folder, name):
            self._list(folder / file)
        self._settle_head()
        self._check_tensors()

    @property
    def usual_seq(self) -> int:
        return min(self.config.seq, USUAL_SEQ)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        file = self.path / "tokenizer.json"
        return load(str(file)) if file.is_file() else None

    def tensor(self, name: str) -> Tensor:
        file, key = self._places[name]
        return file.tensor(key).float()

    def _list(self, path: Path) -> None:
        try:
            file = TensorFile(path)
        except OSError as error:
            raise UsageError(
                f"{path} cannot be read ({error}). Download it again; a git clone needs `git lfs pull`"
            ) from error
        for key, shape in file.shapes.items():
            if key.endswith("rotary_emb.inv_freq"):  # old files store what rope_theta implies
                continue
            if file.dtype(key) not in FLOATS:
                raise UsageError(
                    f"{self.name} stores {key} as {file.dtype(key)}; choose a model that is not quantized"
                )
            self._places[key], self._shapes[key] = (file, key), shape
        if "weights_sha256" in file.metadata:  # `samestep export` wrote it
            check_weights(file, file.metadata["weights_sha256"])

    def _settle_head(self) -> None:
        """Tied weights may be stored under either name, or both. If both differ, they are not tied."""
        if not self.config.tie or HEAD not in self._places:
            return
        with one_thread():  # ranks are forked later, and a pool of threads would not survive that
            if EMBEDDING in self._places and not torch.equal(self.tensor(EMBEDDING), self.tensor(HEAD)):
                self.config = replace(self.config, tie=False)
                return
        self._places[EMBEDDING], self._shapes[EMBEDDING] = self._places.pop(HEAD), self._shapes.pop(HEAD)

    def _check_tensors(self) -> None:
        remedy = f"Check that its {CONFIG} and its weights belong together"
        if self.config.layers > len(self._shapes):
            raise UsageError(f"{self.name} has too few tensors for {self.config.layers} layers. {remedy}")
        with torch.device("meta"):
            wanted = {name: tuple(p.shape) for name, p in Transformer(self.config).named_parameters()}
        for name, shape in wanted.items():
            if name not in self._shapes:
                raise UsageError(f"{self.name} lacks the tensor {name}. {remedy}")
            if self._shapes[name] != shape:
                raise UsageError(
                    f"{self.name} has {name} of shape {self._shapes[name]}, not {shape}. {remedy}"
                )
        if extra := sorted(self._shapes.keys() - wanted.keys()):
            raise UsageError(f"{self.name} has the tensor {extra[0]}, which samestep cannot use. {remedy}")


def _read_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        contents = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON ({error}); correct it, or download it again") from error
    if not isinstance(contents, dict):
        raise UsageError(f"{path} does not hold a JSON object; download it again")
    return contents


def _weight_files(folder: Path, name: str) -> list[str]:
    if (folder / WEIGHTS).is_file():
        return [WEIGHTS]
    if not (folder / INDEX).is_file():
        raise UsageError(
            f"{name} has no {WEIGHTS}. Pickled weights such as pytorch_model.bin are never loaded, since they can "
            "run code; if you trust them, load the model in transformers and call save_pretrained"
        )
    files = _read_object(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(
        isinstance(file, str) and Path(file).name == file and file.endswith(".safetensors")
        for file in files.values()
    ):
        raise UsageError(f"the weight_map of {folder / INDEX} must name .safetensors files in its own folder")
    return sorted(set(files.values()))


def fetch_model(name: str, notify: Callable[[str], None]) -> HuggingFaceModel:
    """Through the hub's local cache, and all from one revision."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        folder = Path(hf_hub_download(name, CONFIG)).parent
        from_config_json(_read_object(folder / CONFIG), name)  # refuse before gigabytes are fetched
        revision = folder.name
        unreachable: list[bool] = []  # for each file that did not come: or is there none of that name?

        def fetch(file: str) -> None:
            if file.endswith(".safetensors") and not try_to_load_from_cache(name, file, revision=revision):
                notify(f"downloading {file} of {name}")
            try:
                hf_hub_download(name, file, revision=revision)
            except errors.EntryNotFoundError as error:
                unreachable.append(isinstance(error, errors.LocalEntryNotFoundError))

        for file in ("tokenizer.json", "tokenizer_config.json", WEIGHTS):
            fetch(file)
        if not (folder / WEIGHTS).is_file():
            fetch(INDEX)
            if any(unreachable) and not (folder / INDEX).is_file():
                raise errors.LocalEntryNotFoundError(WEIGHTS)
            for file in _weight_files(folder, name):
                fetch(file)
    except UsageError:
        raise
    except Exception as error:  # each version of the client has its own HTTP library's errors
        reason = hub.why_not(error, CONFIG)
    else:
        return HuggingFaceModel(folder, name)
    raise UsageError(f"{name} is not a folder here, and fetching it from Hugging Face failed: {reason}")
