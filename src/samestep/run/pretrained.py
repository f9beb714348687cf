"""Where a run's model comes from: its flags, `--init`, or the checkpoint that it continues."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from samestep.checkpoint.adapting import AdapterStart, choose_layers, unlearnt_tokens
from samestep.checkpoint.hf_files import Files, special_ids, template_text
from samestep.checkpoint.manifest import Manifest
from samestep.checkpoint.model_file import KEPT_BASE
from samestep.checkpoint.saved import SavedModel, stored_hf_files
from samestep.config.flags import Settings, TrainConfig
from samestep.config.resolve import refuse_unused
from samestep.data.chat.corpus import ChatCorpus
from samestep.data.config import DataConfig
from samestep.data.corpus import Corpus
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError, flag, retry
from samestep.hf.locate import find_base, find_model
from samestep.models import user_code
from samestep.models.kinds import KINDS, RULES, implied_kind, spec_class
from samestep.models.lora import Lora
from samestep.models.quantized import can_quantize
from samestep.models.spec import ModelSpec, from_description
from samestep.ops import nf4
from samestep.run.data import read_tokenizer

Notify = Callable[[str], None]


@dataclass(frozen=True)
class ModelSource:
    code: str | None  # the --model of this very command
    earlier: ModelSpec | None = None  # of --init or of the checkpoint
    pretrained: SavedModel | None = None  # the model of --init, or the base of the checkpoint's adapter
    hf_files: Files = field(default_factory=dict)

    @staticmethod
    def of_checkpoint(checkpoint: Manifest, asked: Settings, code: str | None) -> "ModelSource":
        earlier = from_description(checkpoint["model"], checkpoint.path).with_code(code, lambda text: None)
        base = find_base(earlier, checkpoint.path, [asked["init"]], code, "--init") if earlier.lora else None
        return ModelSource(code, earlier, base, stored_hf_files(checkpoint))

    @staticmethod
    def of_flags(asked: Settings, code: str | None, notify: Notify, warn: Notify) -> "ModelSource":
        """Open the model of --init, if there is one."""
        if asked.get("model") and not code:
            raise user_code.not_named(asked["model"])
        if not asked.get("init"):
            return ModelSource(code)
        saved = find_model(asked["init"], warn, code=code, kind=asked.get("kind"))
        notify(f"starting from {saved.origin}")
        if not saved.spec.can_build:
            raise user_code.not_named(saved.spec.config.name)
        return ModelSource(code, saved.spec, saved, saved.hf_files)

    def defaults(self, asked: Settings, given: Settings) -> Settings:
        """Return the defaults of the model's kind, and refuse `given` flags that it has no use for."""
        kind, rule = asked.get("kind") or implied_kind(asked), asked.get("rule", RULES[0])
        if self.earlier:
            kind = self.earlier.kind
            if asked.get("kind", kind) != kind:
                raise UsageError(
                    f"--kind {asked['kind']} contradicts the model of --init, which is of kind {kind}",
                    retry(kind=None),
                )
        if rule not in KINDS[kind].rules:
            raise UsageError(
                f"the model is of kind {kind}, which needs --rule {KINDS[kind].rules[0]}",
                retry(rule=KINDS[kind].rules[0]),
            )
        refuse_unused(given, kind)
        defaults = {**spec_class(kind).defaults, "rule": rule}
        if kind != implied_kind(asked):
            defaults["kind"] = kind
        return defaults

    def model_after(self, earlier: ModelSpec | None, config: TrainConfig) -> ModelSpec:
        """Make the model of a resolved config. `earlier` gives its adapter, and the fields that no flag does."""
        model = spec_class(config.kind).from_flags(config.settings() | {"model": self.code}, earlier)
        if model.seq > model.most_positions:
            raise UsageError(
                f"--seq {model.seq} is more than the model's {model.most_positions:,} positions",
                retry(seq=model.most_positions),
            )
        if earlier and config.model.lora:
            return replace(model, lora=earlier.lora, quantized=earlier.quantized)
        return model

    def first_model(
        self, config: TrainConfig, corpus: Corpus, files: Files, out: Path | None
    ) -> tuple[ModelSpec, SavedModel | None]:
        """Make the first phase's model, with its adapter, and find its first weights. `files` are the run's own."""
        model = self.model_after(self.earlier, config)
        if not config.model.lora or not model.can_build:
            return model, self.pretrained and self.pretrained.merged()
        assert self.pretrained and self.earlier
        model, quantizes = replace(model, lora=None, quantized=()), config.model.quantize == "nf4"
        if quantizes:
            nf4.bitsandbytes()  # now, so that its absence is refused early, and forked ranks inherit it
        base, adapter = (
            (self.pretrained.base, self.pretrained) if self.pretrained.base else (self.pretrained, None)
        )
        if self.earlier.lora and not adapter:  # a checkpoint's
            lora, quantized = self.earlier.lora, self.earlier.quantized
        else:
            layers, tokens = model.adaptable_layers(), _new_tokens(self.pretrained, corpus, files)
            lora = _new_adapter(config, model, base, layers, tokens, self.earlier.lora)
            plain = tuple(name for name in layers if can_quantize(model.skeleton.get_submodule(name)))
            quantized = (self.earlier.quantized or base.spec.quantized or plain) if quantizes else ()
        place = base.published or os.path.abspath(out / KEPT_BASE if out else base.path)
        model = replace(model, lora=replace(lora, base=place), quantized=quantized)
        return model, AdapterStart(base, lora, adapter)

    def pinned(self, given: Settings) -> Settings:
        """Put the commit in the name of a hub model."""
        saved = self.pretrained
        is_named = saved is not None and saved.published is not None and given.get("init") == saved.name
        return given | {"init": saved.published} if saved and is_named else given


def _new_tokens(source: SavedModel, corpus: Corpus, files: Files) -> list[int]:
    """The added tokens in the conversations that the model has never learnt.

    Their rows show it, or else the token belongs to a template that the model has not had before.
    """
    if not isinstance(corpus, ChatCorpus):
        return []
    ids, old = corpus.summary.added_tokens, source.hf_files
    known = {corpus.tokenizer.eos_id, *special_ids(old, "eos_token_id"), *special_ids(old, "bos_token_id")}
    before, now = template_text(old), template_text(files)
    spelled = {index: corpus.tokenizer.decode([index]) for index in ids if index not in known}
    brought = [index for index, token in spelled.items() if token in now and token not in before]
    return sorted({*brought, *unlearnt_tokens(source.base or source, ids)})


def _new_adapter(
    config: TrainConfig,
    model: ModelSpec,
    base: SavedModel,
    adaptable: list[str],
    tokens: list[int],
    earlier: Lora | None,
) -> Lora:
    """Choose the adapter's layers and token rows. It takes in all of an `earlier` one,
    so that there is one adapter on the first base."""
    flags = config.model
    assert flags.lora and flags.lora_alpha
    if earlier and flags.lora < earlier.rank:
        raise UsageError(
            f"--lora {flags.lora} cannot hold the adapter of --init, whose rank is {earlier.rank}. Leave --lora out to "
            "go on with that, give --lora 0 to train all weights, or export the merged model and start from it",
            retry(lora=None),
        )
    kept = earlier.layers if earlier else ()
    layers, transposed = choose_layers(model, adaptable, flags.lora_targets or (), kept)
    trained = earlier.tokens if earlier else {}
    rows = {table: sorted({*tokens, *trained.get(table, ())}) for table in model.token_tables()}
    rows = {table: ids for table, ids in rows.items() if ids}
    return Lora(flags.lora, flags.lora_alpha, layers, transposed, base.name, base.sha256, rows)


def pretrained_settings(saved: SavedModel, given: Settings) -> Settings:
    """Return the flags that the model of --init fixes, and refuse `given` ones that contradict it."""
    settings = saved.spec.flags()
    for name, value in settings.items():
        if name not in saved.spec.overridable_fields and given.get(name, value) != value:
            raise UsageError(
                f"{flag(name)} {given[name]} contradicts the model of --init, which has {value}",
                retry(**{name: None}),
            )
    # Named after its source, so that the run's config.toml replays.
    own: Settings = {"tokenizer": saved.published or saved.name} if saved.tokenizer else {}
    if (lora := saved.spec.lora) and given.get("lora", lora.rank) == lora.rank:
        own |= {"lora": lora.rank, "lora_alpha": lora.alpha}
    if saved.spec.quantized and given.get("lora", own.get("lora")):
        own["quantize"] = "nf4"
    return settings | own | {"seq": saved.usual_seq}


def pretrained_tokenizer(saved: SavedModel, asked: str | None, data: DataConfig) -> Tokenizer | None:
    """The model's own tokenizer. One that the user names must be the same, unless the model has none."""
    if saved.tokenizer is None:
        if asked is None:
            raise UsageError(f"--init {saved.name} comes with no tokenizer.json; name one with --tokenizer")
        return None
    if (
        asked not in (None, saved.name, saved.published)
        and read_tokenizer(data).fingerprint != saved.tokenizer.fingerprint
    ):
        raise UsageError(
            f"--tokenizer {asked} is not the tokenizer of --init; leave it out to use the model's own",
            retry(tokenizer=None),
        )
    return saved.tokenizer
