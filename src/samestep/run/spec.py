"""Everything that can be settled, or refused, before a rank starts."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from samestep.checkpoint.hf_files import Files, with_context
from samestep.checkpoint.manifest import Manifest
from samestep.checkpoint.model_file import model_path
from samestep.checkpoint.saved import SavedModel
from samestep.config.flags import Settings, TrainConfig
from samestep.config.length import LENGTHS
from samestep.config.overlay import overlay
from samestep.config.recipe import check_continuation, recipe_of
from samestep.config.resolve import count_ranks, resolve
from samestep.data import hub
from samestep.data.chat.corpus import ChatCorpus
from samestep.data.chat.template import BUILT_IN
from samestep.data.config import DataConfig
from samestep.data.corpus import Corpus
from samestep.data.decode import read_text
from samestep.data.mixture import Mixture
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError, flag
from samestep.mesh import hardware
from samestep.models import user_code
from samestep.models.spec import ModelSpec
from samestep.optim.schedule import learning_rate
from samestep.run import branch, corrections, resume, run_folder
from samestep.run.data import RunData, arrange, steps_for
from samestep.run.pretrained import (
    find_origin,
    mention_long_seq,
    pretrained_tokenizer,
    with_fingerprint,
)
from samestep.run.reading import (
    NEW_MODEL_CONTEXT,
    fitting_seq,
    read_corpus,
    read_tokenizer,
    with_chat_defaults,
    with_pinned_datasets,
)

Notify = Callable[[str], None]
# A resumed job may have come back on other hardware, so these are chosen afresh.
NOT_INHERITED = ("ranks", "tp")


@dataclass(frozen=True)
class Request:
    """What the user asked for."""

    flags: Settings = field(default_factory=dict)
    base: Settings = field(default_factory=dict)  # a preset and a config file, which the flags override
    out: Path | None = None  # None for a run that is kept nowhere
    resume: bool = False
    stop_after: int | None = None
    parent: Path | None = None  # the checkpoint that --from names
    replayed: Manifest | None = None  # a checkpoint that describes the model, where --init is not at hand


@dataclass(frozen=True)
class RunSpec:
    config: TrainConfig  # resolved
    corpus: Corpus
    data: RunData
    model: ModelSpec
    device: str
    ranks: int
    out: Path | None = None
    resume: bool = False
    stop_after: int | None = None
    pretrained: SavedModel | None = None
    slices_from_tp: bool = False
    parent: Manifest | None = None  # where a branch starts until it has a checkpoint of its own
    hf_files: Files = field(default_factory=dict)  # what an export will give back

    @property
    def recipe(self) -> Settings:
        fingerprints = {"corpus": self.corpus.fingerprint, "tokenizer": self.corpus.tokenizer.fingerprint}
        if earlier := self.data.fingerprints[:-1]:
            fingerprints["earlier_corpus"] = " ".join(earlier)
        return fingerprints | self.model.fingerprints() | recipe_of(self.config)

    @property
    def micro_batch(self) -> int:
        assert self.config.step.micro_batch
        return self.config.step.micro_batch

    @property
    def micro_batches(self) -> int:
        return -(-self.config.step.sequences // self.micro_batch)

    @property
    def best_path(self) -> Path:
        assert self.out
        return model_path(Path(self.config.output.ckpt or self.out / run_folder.BEST))

    def moved_to(self, out: Path) -> "RunSpec":
        """The same run after its folder has moved, with a --ckpt that was inside it."""
        assert self.out
        ckpt, old = self.config.output.ckpt, os.path.abspath(self.out)
        if ckpt and Path(ckpt).is_relative_to(old):
            ckpt = os.path.abspath(out / Path(ckpt).relative_to(old))
        return replace(
            self, out=out, config=replace(self.config, output=replace(self.config.output, ckpt=ckpt))
        )

    def learning_rate(self, step: int) -> float:
        config = self.config.at(step)
        return learning_rate(config.update, step, config.step.steps, config.kernels.portable)

    def leaves_out(self, step: int) -> bool:
        return step in self.config.at(step).step.skip_steps

    def dataset(self) -> Mixture:
        return Mixture(self.data.phases, self.config.step.sequences, self.config.step.seed)


def _absolute(settings: Settings) -> Settings:
    """So that config.toml means the same from any folder."""
    paths = {
        name: settings[name]
        for name in ("tokenizer", "init", "chat_template")
        if os.path.exists(settings.get(name) or "")
    }
    paths = {name: path for name, path in paths.items() if path not in ("byte", "char", *BUILT_IN)}
    if settings.get("ckpt"):
        paths["ckpt"] = settings["ckpt"]
    lists = {
        name: tuple(each if hub.is_dataset(each) else os.path.abspath(each) for each in settings[name])
        for name in ("corpus", "val")
        if name in settings
    }
    return (
        settings
        | user_code.normalised(settings)
        | {name: os.path.abspath(path) for name, path in paths.items()}
        | lists
    )


def resolve_run(
    request: Request, notify: Notify = lambda text: None, warn: Notify = lambda text: None
) -> RunSpec:
    """Reads and tokenizes, but writes nothing to the run folder."""
    out, given = request.out, _absolute(overlay(request.base, request.flags))
    run_folder.check_corpus(given.get("corpus", ()))
    earlier = _stored_run(request, given, warn)
    parent = None
    if request.parent and not earlier.manifest:
        earlier = branch.open_parent(request.parent, given)
        parent = earlier.manifest
    stored, manifest = earlier.settings, earlier.manifest
    code = given["model"] if request.flags.get("model") else None
    if manifest:
        given = resume.with_same_init(earlier, given, code, warn)

    origin = find_origin(code, given, stored, manifest or request.replayed, notify, warn)
    settings, pretrained = origin.settings, origin.pretrained
    given = with_pinned_datasets(origin.pinned(given), stored)
    settings = overlay(settings, {name: value for name, value in stored.items() if name not in NOT_INHERITED})
    settings = with_chat_defaults(overlay(settings, given), origin.hf_files)
    config = resolve(TrainConfig.of(settings), warn)
    _mention_dropped(request, config, warn)
    _count_ranks(config, request)  # so that a wrong layout is refused before the corpus is read

    tokenizer = None
    if manifest and ("tokenizer" not in given or "init" in stored):
        tokenizer = (
            Tokenizer.from_json(read_text(parent.path / run_folder.TOKENIZER))
            if parent
            else earlier.tokenizer()
        )
    elif pretrained and not request.replayed:
        tokenizer = pretrained_tokenizer(pretrained, given.get("tokenizer"), config.data)
    if tokenizer is None and config.at(1).data != config.data:  # char and bpe:N come from the first corpus
        tokenizer = read_tokenizer(config.at(1).data)
    # A checkpoint has the template that its run was given.
    kept: Settings = (
        {"chat_template": None}
        if origin.hf_files and (manifest or request.replayed) and "chat_template" not in request.flags
        else {}
    )
    read = functools.partial(
        read_corpus, seq=config.model.seq, padded=bool(config.kernels.compile) and not config.kernels.portable
    )

    def read_as_stored(data: DataConfig) -> Corpus:
        return read(replace(data, chat_template=None), tokenizer, origin.hf_files)[0]

    corrected = manifest is not None and corrections.reads_otherwise(manifest, config.data, read_as_stored)
    try:
        corpus, hf_files = read(replace(config.data, **kept), tokenizer, origin.hf_files, notify=notify)
    except UsageError as error:
        if manifest and corrected and not parent:
            raise corrections.cannot_resume(manifest, config.data, error) from error
        raise
    if manifest and corrected and not parent and corpus.fingerprint != manifest["recipe"]["corpus"]:
        raise corrections.cannot_resume(manifest, config.data)
    if isinstance(corpus, ChatCorpus) and "seq" not in stored | given:
        seq = fitting_seq(corpus, config.model.seq, pretrained.context if pretrained else NEW_MODEL_CONTEXT)
        settings, hf_files = settings | {"seq": seq}, with_context(hf_files, origin.hf_files, seq)
    if parent and "val_tokens" not in given:
        settings |= {"val_tokens": branch.val_tokens_for(config, corpus, parent)}

    def completed(settings: Settings) -> TrainConfig:
        config = _fit_to_corpus(resolve(TrainConfig.of(settings), lambda text: None), corpus)
        if parent:
            return branch.with_changes(config, corpus, parent, corrected)
        return resume.with_record(config, manifest) if manifest else config

    # The length may depend on the data, and the warm-up on the length.
    config = completed(settings)
    data = arrange(config, corpus, lambda earlier: read(earlier, corpus.tokenizer, hf_files)[0])
    config = completed(settings | dict.fromkeys(LENGTHS) | {"steps": steps_for(config, data)})
    if (last := max(config.step.skip_steps, default=0)) > config.step.steps and "skip_steps" in request.flags:
        raise UsageError(f"--skip-steps {last} is past the run's {config.step.steps} steps")
    if pretrained and not manifest:
        config = with_fingerprint(config, pretrained, corpus.fingerprint, warn)
        mention_long_seq(config, pretrained, warn)
    if config.record.corrected_at and not manifest and not request.replayed:
        warn(
            f"up to step {config.record.corrected_at} an earlier samestep read other ids, so the hash will differ"
        )
    model, first_weights = origin.model(config, corpus, hf_files, out)
    spec = RunSpec(
        config,
        corpus,
        data,
        model,
        hardware.device_type(config.kernels.device),
        _count_ranks(config, request),
        out,
        request.resume,
        request.stop_after,
        first_weights,
        slices_from_tp="slices" not in settings and config.layout.tp > 1,
        parent=parent,
        hf_files=hf_files,
    )

    if parent:
        branch.check(config, spec.recipe, data, parent)
    elif manifest:
        check_continuation(manifest["recipe"], spec.recipe, out)
    elif stored:
        check_continuation(recipe_of(resolve(TrainConfig.of(stored), lambda text: None)), spec.recipe, out)
    if out:
        run_folder.check_ckpt(spec.best_path, out, new=not stored or config.output.ckpt != stored.get("ckpt"))
    return spec


def _count_ranks(config: TrainConfig, request: Request) -> int:
    assert config.step.micro_batch
    micro_batches = -(-config.step.sequences // config.step.micro_batch)
    device = hardware.device_type(config.kernels.device)
    return count_ranks(config, device, micro_batches, insisted="ranks" in request.flags)


def _stored_run(request: Request, given: Settings, warn: Notify) -> resume.StoredRun:
    """The run to continue, which is empty if there is none and the folder is free."""
    if request.out is None:
        return resume.StoredRun()
    run_folder.check_out(request.out)
    stored = resume.read_stored(request.out, warn) if request.resume else resume.StoredRun()
    if not stored.settings:
        run_folder.refuse_if_taken(request.out)
        if request.resume and "corpus" not in given and not request.parent:
            warn(f"{request.out} holds no run to resume, so a new one starts there, on the built-in text")
    return stored


def _mention_dropped(request: Request, config: TrainConfig, warn: Notify) -> None:
    """A flag also displaces the keys of a config file that were worked out for its old value."""
    kept, now = overlay(request.base, request.flags), config.settings()
    for name, value in request.base.items():
        if name not in (*kept, *LENGTHS) and now.get(name, value) != value:
            warn(
                f"the flags displace the config's {name} = {value}, which becomes {now[name]}; "
                f"add {flag(name)} {value} to keep it"
            )


def _fit_to_corpus(config: TrainConfig, corpus: Corpus) -> TrainConfig:
    needed = corpus.tokenizer.vocab_size
    vocab_size = config.model.vocab_size or needed
    if vocab_size < needed:
        raise UsageError(
            f"the tokenizer has {needed:,} ids, more than the model's --vocab-size {vocab_size:,}"
        )
    if vocab_size < (config.step.slices or 1):
        raise UsageError(
            f"--slices {config.step.slices} is more than the {vocab_size} tokens of the vocabulary"
        )
    val_tokens = config.data.val_tokens
    val_tokens = corpus.default_val_tokens(config.model.seq) if val_tokens is None else val_tokens
    return replace(
        config,
        model=replace(config.model, vocab_size=vocab_size),
        data=replace(config.data, val_tokens=val_tokens),
    )
