"""A model as one safetensors file, with its shape and tokenizer in the header, so one rename replaces it."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep import files
from samestep.checkpoint.manifest import seal
from samestep.checkpoint.tensor_file import TensorFile, bytes_of, header_for
from samestep.errors import NewerFormat, RunError, UsageError
from samestep.mesh.hardware import one_thread
from samestep.upgrade import run as upgrade

FORMAT = 2
KEPT_BASE = "base.safetensors"  # in a LoRA run's folder: its copy of a base that another run could replace
Tensors = Iterable[tuple[str, Tensor]]  # whole tensors in name order, which may be made one at a time
Shapes = Mapping[str, Sequence[int]]


def weights_sha256(tensors: Tensors) -> str:
    """The hash of the tensors' bytes in fp32."""
    digest = hashlib.sha256()
    with one_thread():  # ranks may be forked later, and a pool of threads would not survive that
        for _, tensor in tensors:
            digest.update(bytes_of(tensor.float()))
    return digest.hexdigest()


def write_weights(
    path: Path,
    shapes: Shapes,
    tensors: Tensors,
    metadata: Callable[[str], dict[str, str]],
    dtypes: Mapping[str, torch.dtype] | None = None,
) -> str:
    """Write tensors as they come, by default in fp32, and return their hash. `metadata` is a function of that hash."""
    dtypes = dtypes or dict.fromkeys(shapes, torch.float32)
    like = {name: torch.empty(shapes[name], dtype=dtypes[name], device="meta") for name in sorted(shapes)}
    digest = hashlib.sha256()
    with files.replacing(path) as draft, draft.open("wb") as file:
        file.seek(len(header_for(like, metadata(digest.hexdigest()))))  # any hash takes the same room
        for expected, (name, tensor) in zip(like, tensors, strict=True):
            assert (name, tensor.shape) == (expected, like[expected].shape)
            stored = tensor.to(dtypes[name])
            digest.update(bytes_of(stored.float()))
            file.write(bytes_of(stored))
        file.seek(0)
        file.write(header_for(like, metadata(digest.hexdigest())))
    return digest.hexdigest()


def check_weights(file: TensorFile, sha256: object) -> None:
    if weights_sha256((name, file.tensor(name)) for name in sorted(file.shapes)) != sha256:
        raise UsageError(
            f"{file.path} is damaged: its tensors do not match its weights_sha256. "
            "Restore it, or use a checkpoint of the run that made it"
        )


def model_path(path: Path) -> Path:
    """`--ckpt` names the file itself if it ends in .safetensors, and otherwise its folder."""
    return path if path.suffix == ".safetensors" else path / "model.safetensors"


def _header_sha256(facts: Mapping[str, Any], texts: Mapping[str, str]) -> str:
    return seal({**facts, "texts": dict(texts)})["sha256"]


def write_model(
    path: Path, shapes: Shapes, tensors: Tensors, facts: Mapping[str, Any], texts: Mapping[str, str]
) -> None:
    """`facts` has at least `model`, which is the kind and the config, and `texts` at least `tokenizer`."""

    def metadata(sha256: str) -> dict[str, str]:
        header = {"format": FORMAT, **facts, "weights_sha256": sha256}
        header["sha256"] = _header_sha256(header, texts)
        return {"format": "pt", "samestep": json.dumps(header), **texts}

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_weights(path, shapes, tensors, metadata)
    except OSError as error:
        raise RunError(
            f"could not write the model to {path}: {error}. Earlier files are intact. "
            "Check that the folder has space, then continue with --resume"
        ) from error


def read_header(path: Path) -> tuple[dict[str, Any], str]:
    """The facts and the tokenizer's JSON. The tensors are not read, and so not checked."""
    return _header(_open(path))


def read_model(path: Path) -> tuple[dict[str, Any], str, TensorFile]:
    """The facts, the tokenizer's JSON and the tensors, once all have matched their hashes."""
    file = _open(path)
    facts, tokenizer = _header(file)
    check_weights(file, facts.get("weights_sha256"))
    return facts, tokenizer, file


def _open(path: Path) -> TensorFile:
    try:
        return TensorFile(path)
    except OSError as error:
        raise UsageError(f"{path} cannot be read as a model: {error}") from error


def _header(file: TensorFile) -> tuple[dict[str, Any], str]:
    try:
        facts = json.loads(file.metadata["samestep"])
        tokenizer, newer = file.metadata["tokenizer"], facts["format"] > FORMAT
    except (KeyError, ValueError, TypeError) as error:
        raise UsageError(f"{file.path} is not a model that samestep wrote") from error
    if newer:
        raise NewerFormat(f"{file.path} has model format {facts['format']}; upgrade samestep to read it")
    texts = {name: text for name, text in file.metadata.items() if name not in ("format", "samestep")}
    if "sha256" in facts and facts["sha256"] != _header_sha256(facts, texts):
        raise UsageError(f"{file.path} is damaged: its header does not match its hash. Restore it")
    return upgrade.facts(facts), tokenizer
