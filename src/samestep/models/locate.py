"""From what the user typed to a model: one of ours, a Hugging Face folder, or a name on the hub."""

import os
from collections.abc import Callable
from pathlib import Path

from samestep.checkpoint.manifest import CHECKPOINTS
from samestep.checkpoint.model_file import model_path, read_header
from samestep.data import hub
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError
from samestep.models.hf_files import CONFIG
from samestep.models.hf_import import HuggingFaceModel, fetch_model
from samestep.models.saved import SavedModel, open_model
from samestep.models.spec import ModelSpec

Notify = Callable[[str], None]


def find_model(
    source: str,
    warn: Notify = lambda text: None,
    *,
    code: str | None = None,
    base: str | None = None,
    kind: str | None = None,
) -> SavedModel:
    """`code` is the user's --model, `base` where an adapter's frozen weights are now, and `kind` their --kind."""
    saved = _open(source, warn, kind)
    saved.spec = saved.spec.with_code(code, warn)
    if saved.spec.lora:
        saved.base = find_base(saved.spec, base, code, "--base")
    elif base:
        raise UsageError(f"{source} was not trained with --lora, so it needs no --base; leave it out")
    return saved


def find_base(adapted: ModelSpec, moved_to: str | None, code: str | None, flag: str) -> SavedModel:
    """The frozen weights under an adapter, once they have matched its fingerprint of them."""
    assert adapted.lora
    source, remedy = moved_to or adapted.lora.base, f"Name the model that it was trained on with {flag}"
    try:
        base = find_model(source, code=code, kind=adapted.kind).merged()
    except UsageError as error:
        raise UsageError(f"the adapter's base model cannot be read. {remedy}. The cause: {error}") from error
    if base.sha256 != adapted.lora.base_sha256:
        raise UsageError(f"{source} does not have the weights that the adapter was trained on. {remedy}")
    return base


def _open(source: str, warn: Notify, kind: str | None) -> SavedModel:
    path = Path(os.path.expanduser(source))
    owner, slash, _ = source.partition("/")
    # A mistyped runs/12 must not go to the network.
    if slash and hub.is_name(source) and not os.path.exists(owner) and path.suffix != ".safetensors":
        return fetch_model(source, kind)
    if (path / CONFIG).is_file() and not _is_ours(path):
        return HuggingFaceModel(path, source, kind)
    if path.is_file() and path.with_name(CONFIG).is_file() and not _is_ours(path):
        raise UsageError(f"{source} is one file of a Hugging Face model; give its folder, {path.parent}")
    if (path / "adapter_config.json").is_file():
        raise UsageError(f"{source} is an adapter for PEFT; give the run that made it, or a merged model")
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
