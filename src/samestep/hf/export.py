"""`samestep export`: a folder that transformers loads with no custom code, or an adapter that PEFT loads."""

import hashlib
import json
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep import files
from samestep.checkpoint import hf_files
from samestep.checkpoint.hf_files import CONFIG, GENERATION, TOKENIZER_CONFIG, Files
from samestep.checkpoint.model_file import write_weights
from samestep.checkpoint.saved import SavedModel
from samestep.checkpoint.tensor_file import bytes_of
from samestep.errors import RunError, UsageError, retry
from samestep.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, EXPORTED_BASE, PREFIX, adapter_config
from samestep.hf.config import to_config_json
from samestep.hf.locate import tokenizer_of
from samestep.hf.model import INDEX, WEIGHTS
from samestep.hf.quantized import QUANTIZATION, quantization_config, stored_tensors
from samestep.models.builtin import BuiltinSpec
from samestep.models.huggingface import HuggingFaceSpec
from samestep.models.spec import ModelSpec


@dataclass(frozen=True)
class Form:
    dtype: torch.dtype = torch.float32
    shard_bytes: float = 5e9
    adapter: bool = False
    trained_only: bool = False  # whether tensors that only --model could make may be left out


def export(saved: SavedModel, folder: Path, form: Form) -> tuple[str, str]:
    """Into a new or empty folder. Returns what it holds, in words, and the hash of the weights as written."""
    if form.adapter and not saved.spec.lora:
        raise UsageError(
            f"{saved.name} was not trained with --lora, so it has no adapter; leave --adapter out",
            retry(adapter=None),
        )
    return _export(saved if form.adapter else saved.merged(), folder, form)


def _export(saved: SavedModel, folder: Path, form: Form) -> tuple[str, str]:
    texts, base = _texts(saved, form), saved.base
    # PEFT loads the base with `from_pretrained`, which cannot read a run, and would add an adapter that lies beside it.
    exports_base = base is not None and (not base.published or (base.path / ADAPTER_CONFIG).exists())
    if base:
        # On the weights from which a 4-bit base was made, the adapter would be another model than was trained.
        exports_base |= base.spec.quantized != saved.spec.quantized
        named = str(folder.absolute() / EXPORTED_BASE) if exports_base else base.published
        texts = hf_files.updated(texts, ADAPTER_CONFIG, adapter_config(saved.spec, str(named)))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already exists, and nothing is overwritten; name a new or empty folder")
    new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}; name another") from error
    try:
        if base and exports_base:
            _export(
                base.with_quantized(saved.spec.quantized),
                folder / EXPORTED_BASE,
                replace(form, adapter=False),
            )
        sha256 = _write_tensors(saved, folder, form)
        # The config comes last: without it, no tool takes a half-written folder for a model.
        for name in sorted(texts, key=lambda name: name in (CONFIG, ADAPTER_CONFIG)):
            (folder / name).parent.mkdir(exist_ok=True)
            with files.replacing(folder / name) as draft:
                draft.write_bytes(texts[name])
    except BaseException as error:
        for path in [folder] if new else list(folder.iterdir()):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        if isinstance(error, OSError):
            raise RunError(
                f"could not write {folder}: {error}. Check that it is writable and has space"
            ) from error
        raise
    listed = hf_files.parse(texts, CONFIG).get("architectures") or [f"the weights of a {saved.spec.title}"]
    if form.adapter:
        return f"a LoRA adapter on {named}", sha256
    return listed[0], sha256


def _config_json(spec: ModelSpec, eos_id: int | None) -> dict[str, Any] | None:
    """The config.json with which `transformers` builds the model. A user's own module has none."""
    if isinstance(spec, BuiltinSpec):
        return to_config_json(spec.config, eos_id)
    if isinstance(spec, HuggingFaceSpec):
        return spec.config.config_json
    if spec.is_users:
        return None
    raise UsageError(
        f"this model is of kind {spec.kind}, and transformers has no such architecture. "
        "Use it with `samestep sample` and `samestep eval`"
    )


def _texts(saved: SavedModel, form: Form) -> Files:
    """Every file but the weights: the source's, changed only where they would be wrong, and ours for the rest."""
    tokenizer, spec = tokenizer_of(saved), saved.spec
    own = _config_json(spec, tokenizer.eos_id)
    texts = hf_files.with_tokenizer(saved.hf_files, tokenizer, spec.seq)
    if form.adapter:
        return {name: data for name, data in texts.items() if name != CONFIG}
    if own is None:
        return texts
    if CONFIG not in texts:
        special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_id)
        texts = hf_files.updated(texts, GENERATION, special | hf_files.parse(texts, GENERATION))
        texts = hf_files.updated(texts, CONFIG, own)

    source = hf_files.parse(texts, CONFIG)
    dtype = str(form.dtype).removeprefix("torch.")
    changes: dict[str, object] = {key: dtype for key in ("dtype", "torch_dtype") if key in source}
    if source.get("tie_word_embeddings") and not own.get("tie_word_embeddings"):
        changes["tie_word_embeddings"] = False
    if spec.seq > (source.get("max_position_embeddings") or math.inf):  # it was trained at a longer context
        changes["max_position_embeddings"] = spec.seq
        texts = hf_files.updated(texts, TOKENIZER_CONFIG, {"model_max_length": spec.seq})
    if spec.quantized:
        changes[QUANTIZATION] = quantization_config(spec, form.dtype)
    return hf_files.updated(hf_files.without(texts, CONFIG, QUANTIZATION), CONFIG, changes)


def _beside_weights(saved: SavedModel, form: Form) -> dict[str, Tensor | str]:
    others = saved.spec.beside_weights(saved.shapes)
    missing = [name for name, other in others.items() if other is None]
    if missing and not form.trained_only:
        raise UsageError(
            f"the run does not store {len(missing)} buffers or frozen parameters, such as {missing[0]}, since the "
            f"module makes them itself. Add --model {saved.config.name} to write them too, or --trained-only",
            retry("If you trust its code", model=saved.config.name),
            retry(trained_only=True),
        )
    return {name: other for name, other in others.items() if other is not None}


def _write_tensors(saved: SavedModel, folder: Path, form: Form) -> str:
    """One tensor at a time. The hash covers the trained ones, each once."""
    digest = hashlib.sha256()
    others = {} if form.adapter else _beside_weights(saved, form)
    shapes = saved.shapes | {
        name: saved.shapes[other] if isinstance(other, str) else tuple(other.shape)
        for name, other in others.items()
    }
    keys = {name: PREFIX + saved.spec.causal_name(name) if form.adapter else name for name in shapes}

    quantized = {} if form.adapter else {f"{layer}.weight": layer for layer in saved.spec.quantized}

    def entries(name: str) -> dict[str, Tensor]:
        """What a file holds of a tensor, by key. Only their shapes and types are real."""
        if name in quantized:
            layer: Any = saved.spec.skeleton.get_submodule(quantized[name])
            return stored_tensors(name, layer.packed, form.dtype)
        return {keys[name]: torch.empty(shapes[name], dtype=form.dtype, device="meta")}

    def tensors(names: list[str]) -> Iterator[tuple[str, Tensor]]:
        for name in names:
            if name in quantized:
                yield from stored_tensors(name, saved.packed(quantized[name]), form.dtype).items()
                continue
            found = others.get(name, name)
            tensor = (saved.tensor(found) if isinstance(found, str) else found).to(form.dtype)
            if name in saved.shapes:
                digest.update(bytes_of(tensor.float()))
            yield keys[name], tensor

    stored = {name: entries(name) for name in sorted(shapes, key=keys.__getitem__)}
    sizes = {name: sum(each.nbytes for each in stored[name].values()) for name in stored}
    # Only transformers knows the way back to its files' names. It also reads the module's, which 4-bit layers keep.
    if not form.adapter and not quantized and getattr(saved.config, "converted", False):
        model: Any = saved.build().to(form.dtype)
        model.save_pretrained(folder, max_shard_size=int(form.shard_bytes))
        for name in (CONFIG, GENERATION):
            (folder / name).unlink(missing_ok=True)
        for _ in tensors(list(sizes)):
            pass
        return digest.hexdigest()

    shards = _shards(sizes, math.inf if form.adapter else form.shard_bytes)
    for file, names in shards.items():
        held = {key: each for name in names for key, each in stored[name].items()}
        write_weights(
            folder / (ADAPTER_WEIGHTS if form.adapter else file),
            {key: each.shape for key, each in held.items()},
            tensors(names),
            lambda sha256: {"format": "pt", "weights_sha256": sha256},
            {key: each.dtype for key, each in held.items()},
        )
    if len(shards) > 1:
        places = {key: file for file, names in shards.items() for name in names for key in stored[name]}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        files.write_text(folder / INDEX, json.dumps(index, indent=2) + "\n")
    return digest.hexdigest()


def _shards(sizes: dict[str, int], most: float) -> dict[str, list[str]]:
    """File names and their tensors. Only a tensor that is larger than `most` bytes makes a file so."""
    groups: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if groups[-1] and filled + size > most:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}
    return {
        f"model-{number:05}-of-{len(groups):05}.safetensors": names for number, names in enumerate(groups, 1)
    }
