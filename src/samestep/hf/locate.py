"""From what the user typed to a model: one of ours, a Hugging Face folder, or a name on the hub."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from samestep.checkpoint.hf_files import CONFIG
from samestep.checkpoint.manifest import CHECKPOINTS
from samestep.checkpoint.model_file import KEPT_BASE, model_path, read_header
from samestep.checkpoint.saved import SavedModel, open_model
from samestep.data import hub
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError, retry
from samestep.hf.adapter import (
    ADAPTER_CONFIG,
    EXPORTED_BASE,
    PeftAdapter,
    named_base,
    read_adapter_config,
)
from samestep.hf.model import INDEX, WEIGHTS, HuggingFaceModel, fetch
from samestep.models.spec import ModelSpec

Notify = Callable[[str], None]


def find_model(
    source: str,
    warn: Notify = lambda text: None,
    *,
    code: str | None = None,
    base: str | None = None,
    kind: str | None = None,
    allow_changed: bool = True,
) -> SavedModel:
    """`code` is the user's --model, `base` where an adapter's frozen weights are now, and `kind` their --kind.

    Code that is not what the model was trained with gets a warning, or without `allow_changed` is refused.
    """
    saved = _open(source, warn, kind, base)
    saved.spec = saved.spec.with_code(code, warn if allow_changed else _refuse_change)
    if saved.spec.lora:
        saved.base = saved.base or find_base(saved.spec, saved.path, [base] if base else [], code, "--base")
    elif base:
        raise UsageError(
            f"{source} was not trained with --lora, so it needs no --base; leave it out", retry(base=None)
        )
    return saved


def _refuse_change(change: str) -> None:
    raise UsageError(
        f"{change}, so the results would be another model's. "
        "Restore it, or add --allow-changed-model (in Python, allow_changed_model=True)",
        retry(allow_changed_model=True),
    )


def find_base(
    adapted: ModelSpec, stored_in: Path, named: Sequence[str], code: str | None, flag: str
) -> SavedModel:
    """The frozen weights under an adapter, from the first place whose weights match its fingerprint of them.

    `stored_in` is the adapter's checkpoint or model file, and `named` are places that the user has named.
    """
    assert adapted.lora
    kept = stored_in.resolve().parent.parent / KEPT_BASE
    places = [*([str(kept)] if kept.is_file() else []), *named, adapted.lora.base]
    remedy, errors = f"Name the model that it was trained on with {flag}", []
    for source in dict.fromkeys(places):
        try:
            found = find_model(source, code=code, kind=adapted.kind)
        except UsageError as error:
            errors.append(f"the adapter's base model cannot be read. {remedy}. The cause: {error}")
            continue
        for base in filter(None, (found.base, _as_base(found))):
            if base.sha256 == adapted.lora.base_sha256:
                return base
        errors.append(f"{source} does not have the weights that the adapter was trained on. {remedy}")
    raise UsageError(errors[0])


def _as_base(saved: SavedModel) -> SavedModel:
    """With its own adapter folded in. A model that has none keeps its 4-bit layers."""
    return saved.merged() if saved.spec.lora else saved


def _open(source: str, warn: Notify, kind: str | None, base: str | None) -> SavedModel:
    path = Path(os.path.expanduser(source))
    owner, slash, _ = source.partition("/")
    # A mistyped runs/12 must not go to the network.
    if slash and hub.is_name(source) and not os.path.exists(owner) and path.suffix != ".safetensors":
        folder = fetch(source, kind)
        return _open_published(folder, source, hub.at_commit(source, folder), kind, base)
    if any((path / name).is_file() for name in (CONFIG, ADAPTER_CONFIG)) and not _is_ours(path):
        return _open_published(path, source, os.path.abspath(path), kind, base)
    if path.is_file() and path.with_name(CONFIG).is_file() and not _is_ours(path):
        raise UsageError(f"{source} is one file of a Hugging Face model; give its folder, {path.parent}")
    saved = open_model(path, warn)
    saved.name = source
    return saved


def _open_published(
    folder: Path, name: str, published: str, kind: str | None, base: str | None
) -> SavedModel:
    """As `from_pretrained` gives it: the model, the adapter on the base that it names, or the one on the other."""
    saved: SavedModel
    is_adapter = (folder / ADAPTER_CONFIG).is_file()
    if not is_adapter or (
        (folder / CONFIG).is_file() and any((folder / name).is_file() for name in (WEIGHTS, INDEX))
    ):
        saved = HuggingFaceModel(folder, name, kind)
        saved.published = published
    else:
        saved = _base_of_adapter(folder, name, kind, base)
    if is_adapter:
        saved = PeftAdapter(folder, name, saved)
        saved.published = published
    return saved


def _base_of_adapter(folder: Path, name: str, kind: str | None, moved_to: str | None) -> SavedModel:
    exported = str(folder / EXPORTED_BASE) if (folder / EXPORTED_BASE / CONFIG).is_file() else None
    source = moved_to or exported or named_base(read_adapter_config(folder))
    remedy = f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}"
    if not source or (Path(source, ADAPTER_CONFIG).is_file() and not Path(source, CONFIG).is_file()):
        raise UsageError(f"the adapter {name} names no model as its base. {remedy}")
    try:
        # A few old models, such as gpt2, have no owner in their names.
        if "/" not in source and hub.is_name(source) and not os.path.exists(source):
            found = fetch(source, kind)
            return _as_base(_open_published(found, source, hub.at_commit(source, found), kind, None))
        return _as_base(find_model(source, kind=kind))
    except UsageError as error:
        raise UsageError(
            f"the base model of the adapter {name} cannot be read. {remedy}. The cause: {error}"
        ) from error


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
