"""Where a run's model comes from: its flags, `--init`, or the checkpoint that it continues."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from samestep.checkpoint.manifest import Manifest
from samestep.config.flags import Settings, TrainConfig
from samestep.config.overlay import overlay
from samestep.config.recipe import check_continuation
from samestep.config.resolve import refuse_unused
from samestep.data.config import DataConfig
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError, flag
from samestep.models import user_code
from samestep.models.hf_files import Files
from samestep.models.kinds import KINDS, RULES, implied_kind, spec_class
from samestep.models.locate import find_base, find_model
from samestep.models.lora import Lora, choose_layers
from samestep.models.saved import SavedModel, stored_hf_files
from samestep.models.spec import ModelSpec, from_description
from samestep.run.reading import read_tokenizer

Notify = Callable[[str], None]


@dataclass(frozen=True)
class Origin:
    settings: Settings  # the defaults that it brings, beneath all other flags
    code: str | None  # the --model of this very command
    earlier: ModelSpec | None = None  # of --init or of the checkpoint
    pretrained: SavedModel | None = None  # the first weights, or the frozen ones under an adapter
    hf_files: Files = field(default_factory=dict)

    def model(self, config: TrainConfig) -> ModelSpec:
        """Of a resolved config, with its adapters."""
        model = spec_class(config.kind).from_flags(config.settings() | {"model": self.code}, self.earlier)
        if model.seq > model.most_positions:
            raise UsageError(f"--seq {model.seq} is more than the model's {model.most_positions:,} positions")
        flags = config.model
        if not flags.lora or not model.can_build:
            return model
        assert self.pretrained and flags.init and flags.lora_alpha
        layers, transposed = choose_layers(model.skeleton, flags.lora_targets or (), model.is_embedding)
        lora = Lora(flags.lora, flags.lora_alpha, layers, transposed, flags.init, self.pretrained.sha256)
        return replace(model, lora=lora)


def find_origin(
    code: str | None,
    given: Settings,
    stored: Settings,
    checkpoint: Manifest | None,
    notify: Notify,
    warn: Notify,
) -> Origin:
    """`given` are the flags of this command and its --config, and `stored` those of the run that it continues."""
    asked = stored | given
    if asked.get("model") and not code and not checkpoint:
        raise user_code.not_named(asked["model"])
    if checkpoint:  # before these decide which other flags mean anything
        names = ("rule", "kind", "lora")
        before, after = ({"steps": 0} | {name: each.get(name) for name in names} for each in (stored, asked))
        if stored and before != after:
            check_continuation(before, after, checkpoint.path.parents[1])
        earlier = from_description(checkpoint["model"], checkpoint.path).with_code(code, lambda text: None)
        base = find_base(earlier, asked["init"], code, "--init") if earlier.lora else None
        origin = Origin({}, code, earlier, base, stored_hf_files(checkpoint))
    elif asked.get("init"):
        saved = find_model(asked["init"], warn, code=code, kind=asked.get("kind")).merged()
        notify(f"starting from {saved.origin}")
        origin = Origin({}, code, saved.spec, saved, saved.hf_files)
    else:
        origin = Origin({}, code)

    kind, rule = asked.get("kind") or implied_kind(asked), asked.get("rule", RULES[0])
    if origin.earlier:
        if asked.get("kind") not in (None, kind := origin.earlier.kind):
            raise UsageError(
                f"--kind {asked['kind']} contradicts the model of --init, which is of kind {kind}"
            )
        if not origin.earlier.can_build and not checkpoint:
            raise user_code.not_named(origin.earlier.config.name)
    if rule not in KINDS[kind].rules:
        raise UsageError(f"the model is of kind {kind}, which needs --rule {KINDS[kind].rules[0]}")
    refuse_unused(given, kind)
    settings = {**spec_class(kind).defaults, "rule": rule} | (
        {} if kind == implied_kind(asked) else {"kind": kind}
    )
    if origin.pretrained and not checkpoint:
        settings = overlay(settings, _pretrained_settings(origin.pretrained, given))
    return replace(origin, settings=settings)


def _pretrained_settings(saved: SavedModel, given: Settings) -> Settings:
    """The flags that the model fixes. Contradicting one is refused."""
    settings = saved.spec.flags()
    for name, value in settings.items():
        if name not in saved.spec.free and given.get(name, value) != value:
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
    if asked not in (None, saved.name) and read_tokenizer(data).fingerprint != saved.tokenizer.fingerprint:
        raise UsageError(
            f"--tokenizer {asked} is not the tokenizer of --init; leave it out to use the model's own"
        )
    return saved.tokenizer
