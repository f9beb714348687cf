"""Weights that a Hugging Face folder arranges otherwise than the module does, converted once into the cache."""

import hashlib
import tempfile
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from samestep.checkpoint import hf_files
from samestep.checkpoint.model_file import write_weights
from samestep.data.chat.template import import_transformers
from samestep.errors import UsageError
from samestep.files import cache_folder, make_private
from samestep.hf.quantized import QUANTIZATION, STATE
from samestep.mesh.hardware import one_thread
from samestep.models import foreign
from samestep.models.huggingface import HuggingFaceSpec, auto_class, library_config


def convert(spec: HuggingFaceSpec, folder: Path, name: str) -> Path:
    """A file in the cache with the tensors as the module names them, for a folder that arranges them otherwise.

    Mixtures of experts do. Only `transformers` knows how, and it holds the whole model while it converts.
    """
    transformers = import_transformers(name)
    stamps = [
        (str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns)
        for file in sorted(folder.glob("*"))
    ]
    key = hashlib.sha256(repr((transformers.__version__, stamps)).encode()).hexdigest()
    path = cache_folder() / "models" / f"{key}.safetensors"
    make_private(path.parent)
    with FileLock(path.with_suffix(".lock")):  # under torchrun every rank comes here
        if not path.is_file():
            tensors = sorted(_loaded(spec, folder, name).items())
            dtypes = {
                key: torch.uint8 if each.dtype == torch.uint8 else torch.float32 for key, each in tensors
            }
            write_weights(
                path, {key: each.shape for key, each in tensors}, tensors, lambda sha256: {}, dtypes
            )
    return path


def _loaded(spec: HuggingFaceSpec, folder: Path, name: str) -> dict[str, Tensor]:
    config = library_config(spec.config.config_json, name)
    if quantization := hf_files.parse(hf_files.read(folder), hf_files.CONFIG).get(QUANTIZATION):
        config.quantization_config = quantization
    try:
        # Through links to the weights alone: the library would load an adapter beside them, even from a pickle.
        with one_thread(), tempfile.TemporaryDirectory() as links:
            for file in folder.iterdir():
                if not file.name.startswith("adapter_"):
                    Path(links, file.name).symlink_to(file.absolute())
            model, report = auto_class(spec.config.config_json).from_pretrained(
                links, config=config, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
    except Exception as error:
        raise UsageError(f"transformers cannot load {name}: {error}") from error
    for problem, keys in (("lacks", report["missing_keys"]), ("has no use for", report["unexpected_keys"])):
        if keys:
            raise UsageError(f"{name} {problem} the tensor {min(keys)}. Check that its files belong together")
    tensors, state = dict(model.named_parameters()) | foreign.stored_buffers(model), model.state_dict()
    for key in [key for key in tensors if f"{key}.{STATE}" in state]:
        tensors[key] = state[key].view(torch.uint8)  # codes may be stored as any type
        tensors |= {part: tensor for part, tensor in state.items() if part.startswith(f"{key}.")}
    return tensors
