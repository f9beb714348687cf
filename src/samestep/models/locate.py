"""From what the user typed to a model: one of ours, a Hugging Face folder, or a name on the hub."""

import os
from collections.abc import Callable
from pathlib import Path

from samestep.checkpoint.manifest import CHECKPOINTS
from samestep.checkpoint.model_file import model_path, read_header
from samestep.data import hub
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError
from samestep.models.hf_config import CONFIG
from samestep.models.hf_import import HuggingFaceModel, fetch_model
from samestep.models.saved import SavedModel, open_model

Notify = Callable[[str], None]


def find_model(
    source: str, notify: Notify = lambda text: None, warn: Notify = lambda text: None
) -> SavedModel:
    path = Path(os.path.expanduser(source))
    owner, slash, _ = source.partition("/")
    # A mistyped runs/12 must not go to the network.
    if slash and hub.is_name(source) and not os.path.exists(owner) and path.suffix != ".safetensors":
        return fetch_model(source, notify)
    if (path / CONFIG).is_file() and not _is_ours(path):
        return HuggingFaceModel(path, source)
    if path.is_file() and path.with_name(CONFIG).is_file() and not _is_ours(path):
        raise UsageError(f"{source} is one file of a Hugging Face model; give its folder, {path.parent}")
    saved = open_model(path, warn)
    saved.name = source
    return saved


def _is_ours(path: Path) -> bool:
    try:
        return (path / CHECKPOINTS).is_dir() or bool(read_header(model_path(path)))
    except UsageError:
        return False


def tokenizer_of(saved: SavedModel) -> Tokenizer:
    """For the commands that cannot do without one."""
    if saved.tokenizer is None:
        raise UsageError(f"{saved.name} has no tokenizer.json; put the model's own in that folder")
    if saved.tokenizer.vocab_size > saved.config.vocab_size:
        raise UsageError(
            f"the tokenizer of {saved.name} has {saved.tokenizer.vocab_size:,} ids, and its model only "
            f"{saved.config.vocab_size:,}; check that they belong together"
        )
    return saved.tokenizer
