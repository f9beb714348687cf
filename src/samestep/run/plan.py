"""From a request to a `RunSpec`: all that can be settled, or refused, before a rank starts or a file is written."""

from collections.abc import Callable
from dataclasses import replace

from samestep.checkpoint.hf_files import with_context
from samestep.config.flags import TrainConfig
from samestep.config.history import History, Phase, merge_equal, to_earlier
from samestep.config.length import LENGTHS
from samestep.config.origins import FOLLOWS, Origin
from samestep.config.request import Request
from samestep.config.resolve import count_ranks, refuse_other_objectives, resolve
from samestep.data.chat.corpus import ChatCorpus
from samestep.errors import UsageError, flag, retry
from samestep.mesh import hardware
from samestep.run import run_folder
from samestep.run.continued import Branch, Resume
from samestep.run.data import NEW_MODEL_CONTEXT, Corpora, RunData, arrange, fitting_seq, steps_for
from samestep.run.spec import RunSpec
from samestep.run.start import Fresh, Init, Start
from samestep.run.stored import StoredRun

Notify = Callable[[str], None]


def resolve_run(
    request: Request, notify: Notify = lambda text: None, warn: Notify = lambda text: None
) -> RunSpec:
    return plan(choose_start(request, notify, warn))


def choose_start(request: Request, notify: Notify, warn: Notify) -> Start:
    """Decide how `samestep train` starts, from its request and from what its folder holds."""
    given, unsaved = request.given.values, None
    run_folder.check_corpus(given.get("corpus", ()))
    if request.out:
        run_folder.check_out(request.out)
        run = StoredRun(request.out, warn)
        if request.resume and run.exists:
            run_folder.refuse_if_checkpoints_are_gone(request.out)
            if run.newest:
                return Resume(request, run, notify, warn)
            unsaved = run.config
        else:
            run_folder.refuse_if_taken(request.out)
    if request.parent:
        return Branch(request, notify, warn)
    has_init = given.get("init") or (unsaved and unsaved.settings.get("init"))
    return (Init if has_init else Fresh)(request, notify, warn, unsaved)


def plan(start: Start) -> RunSpec:
    """Read the data, and complete the phases that are still to come."""
    request, source = start.request, start.source
    refuse_other_objectives(request.given.values, start.draft[-1].config)
    asked = resolve(start.draft[-1].config, start.warn)
    _mention_displaced(request, asked, start.warn)
    _count_ranks(asked, request)  # so that a wrong layout is refused before the corpus is read

    corpora = Corpora(start.tokenizer(), source.hf_files, start.kept_template, start.notify)
    history = start.history(corpora)
    corpus = corpora.read(history[-1].config)
    history = start.each_to_come(history, lambda phase: _fit_to_corpus(phase, corpora, start))
    data = arrange(history, corpora)
    history = merge_equal(start.each_to_come(history, lambda phase: _complete(phase, history, data)))

    config, flags, files = history[-1].config, history[-1].flags, corpora.files
    if isinstance(corpus, ChatCorpus) and not flags.is_chosen("seq"):
        files = with_context(files, source.hf_files, config.model.seq)
    model, weights = source.first_model(
        history[0].config, *corpora.with_files(history[0].config), request.out
    )
    models = (model, *(source.model_after(model, phase.config) for phase in history[1:]))
    record = replace(
        start.record,
        earlier=to_earlier(history),
        derived=tuple(name for name in FOLLOWS if flags.origin(name) == Origin.DERIVED),
        corpus_sha256=corpora.fingerprints(history),
        init_sha256=start.init_sha256(),
    )
    spec = RunSpec(
        config=config,
        corpus=corpus,
        model=models[-1],
        history=history,
        models=models,
        record=record,
        data=data,
        device=hardware.device_type(config.kernels.device),
        ranks=_count_ranks(config, request),
        first_step=start.step + 1,
        out=request.out,
        resume=request.resume,
        stop_after=request.stop_after,
        pretrained=weights,
        slices_from_tp=not flags.is_chosen("slices") and config.layout.tp > 1,
        parent=start.parent,
        hf_files=files,
        named_rewards=start.named_rewards,
    )
    start.check(spec)
    if "skip_steps" in request.flags and (last := max(config.step.skip_steps, default=0)) > config.step.steps:
        raise UsageError(f"--skip-steps {last} is past the run's {config.step.steps} steps")
    if request.out:
        run_folder.check_ckpt(spec.best_path, request.out, new=not start.owns_ckpt(config.output.ckpt))
    return spec


def _fit_to_corpus(phase: Phase, corpora: Corpora, start: Start) -> Phase:
    """Fill in the flags that follow from the data: the context of conversations, the vocabulary and the split."""
    config, corpus = phase.config, corpora.read(phase.config)
    seq, pretrained = config.model.seq, start.source.pretrained
    if isinstance(corpus, ChatCorpus) and not phase.flags.is_chosen("seq"):
        seq = fitting_seq(
            corpus, seq, pretrained.context if pretrained else NEW_MODEL_CONTEXT, config.tuning.max_new_tokens
        )
    needed = corpus.tokenizer.vocab_size
    vocab_size = config.model.vocab_size or needed
    if vocab_size < needed:
        raise UsageError(
            f"the tokenizer has {needed:,} ids, more than the model's --vocab-size {vocab_size:,}",
            retry(vocab_size=None),
        )
    if vocab_size < (slices := config.step.slices or config.layout.tp):
        raise UsageError(f"--slices {slices} is more than the {vocab_size} tokens of the vocabulary")
    val_tokens = corpus.default_val_tokens(seq) if config.data.val_tokens is None else config.data.val_tokens
    return phase.updated({"seq": seq, "vocab_size": vocab_size, "val_tokens": val_tokens})


def _complete(phase: Phase, history: History, data: RunData) -> Phase:
    """Count the length in steps, and then fill in every other default, since the warm-up follows from it."""
    if phase.config.step.tokens is not None or phase.config.step.epochs is not None:
        phase = phase.updated({"steps": steps_for(history, data), "tokens": None, "epochs": None})
    return phase.updated(resolve(phase.config, lambda text: None).settings())


def _count_ranks(config: TrainConfig, request: Request) -> int:
    assert config.step.micro_batch
    micro_batches = -(-config.step.sequences // config.step.micro_batch)
    device = hardware.device_type(config.kernels.device)
    return count_ranks(config, device, micro_batches, insisted="ranks" in request.flags)


def _mention_displaced(request: Request, config: TrainConfig, warn: Notify) -> None:
    """Name each key of a config file that a flag has displaced without naming it."""
    kept, now = request.given.values, config.settings()
    for name, value in request.base.items():
        if name not in (*kept, *LENGTHS) and now[name] != value:
            warn(
                f"the flags displace the config's {name} = {value}, which becomes {now[name]}; "
                f"add {flag(name)} {value} to keep it"
            )
