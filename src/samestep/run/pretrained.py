"""`--init`: the shape, the tokenizer and the first weights from an earlier model."""

from collections.abc import Callable
from dataclasses import asdict, replace

from samestep.config.flags import Settings, TrainConfig
from samestep.data.config import DataConfig
from samestep.data.corpus import prepare
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError, flag
from samestep.models.locate import find_model
from samestep.models.saved import SavedModel, kind_of

# These shape no tensor of the transformer, or of the equilibrium transformer.
FREE = {"transformer": ("seq", "dropout"), "equilibrium": ("t1", "eps")}


def open_pretrained(source: str, notify: Callable[[str], None], warn: Callable[[str], None]) -> SavedModel:
    saved = find_model(source, notify, warn)
    notify(f"starting from {saved.origin}")
    return saved


def pretrained_settings(saved: SavedModel, given: Settings, rule: str) -> Settings:
    """The flags that the model fixes. Contradicting one is refused."""
    kind = kind_of(saved.config)
    if (kind == "transformer") != (rule == "backprop"):
        needed = "backprop" if kind == "transformer" else "eqprop"
        raise UsageError(f"--init {saved.name} holds a model of kind {kind}, which needs --rule {needed}")
    settings = asdict(saved.config)
    for name, value in settings.items():
        if name not in FREE[kind] and given.get(name, value) != value:
            raise UsageError(f"{flag(name)} {given[name]} contradicts the model of --init, which has {value}")
    # Named after its source, so that the run's config.toml replays.
    own = {"tokenizer": saved.name} if saved.tokenizer else {}
    return settings | own | {"seq": saved.usual_seq}


def with_fingerprint(
    config: TrainConfig, saved: SavedModel, corpus: str, warn: Callable[[str], None]
) -> TrainConfig:
    """`config` with the hash of its first weights. `corpus` is the new run's fingerprint."""
    if config.record.init_sha256 not in (None, saved.sha256):
        warn(
            f"--init {saved.name} holds other weights than when this config was written, so the hash will differ"
        )
    if (saved.recipe.get("corpus"), saved.recipe.get("seed")) == (corpus, config.step.seed):
        warn(
            f"--init {saved.name} was trained on this corpus with --seed {config.step.seed}, so the same batches "
            "will come again, from the first. Give another --seed, or go on with --resume and more --steps"
        )
    return replace(config, record=replace(config.record, init_sha256=saved.sha256))


def pretrained_tokenizer(saved: SavedModel, asked: str | None, data: DataConfig) -> Tokenizer | None:
    """The model's own tokenizer. One that the user names must be the same, unless the model has none."""
    if saved.tokenizer is None:
        if asked is None:
            raise UsageError(f"--init {saved.name} comes with no tokenizer.json; name one with --tokenizer")
        return None
    if asked not in (None, saved.name) and prepare(data).tokenizer.fingerprint != saved.tokenizer.fingerprint:
        raise UsageError(
            f"--tokenizer {asked} is not the tokenizer of --init; leave it out to use the model's own"
        )
    return saved.tokenizer
