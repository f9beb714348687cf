"""From the flags given to a complete config: the defaults that depend on others, and the checks between flags."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from samestep.config.flags import Settings, TrainConfig, names_in
from samestep.config.objective import FLAGS
from samestep.config.synonyms import TRL_BETA
from samestep.errors import UsageError, flag, flag_words, retry
from samestep.mesh import hardware
from samestep.mesh.rendezvous import current_job
from samestep.models.config import divisors, nearest_divisor
from samestep.models.kinds import KINDS, OWN_SECTIONS, RULES, spec_class
from samestep.ops.choose import missing_compiler, missing_kernels

# Tokens in a default micro-batch: at most, and at least while more ranks could use one; and how many ranks.
MICRO_BATCH = {"cpu": (1024, 512, 4), "cuda": (16384, 4096, 8), "portable": (4096, 512, 4)}


def unused_by(kind: str) -> frozenset[str]:
    """The flags that mean nothing to this kind of model, among them those of other kinds."""
    theirs = (
        name for section in OWN_SECTIONS.keys() - KINDS[kind].sections.keys() for name in names_in(section)
    )
    return frozenset([*theirs, *spec_class(kind).unused])


def unused_in(config: TrainConfig) -> frozenset[str]:
    """The flags that a run neither stores nor compares. Supervised runs have none of the objectives' at all."""
    tuning = config.tuning
    return unused_by(config.kind).union(names_in("tuning") if tuning.is_supervised else tuning.unused)


def refuse_other_objectives(given: Settings, config: TrainConfig) -> None:
    """Refuse the `given` flags that the run's objective has no use for."""
    objective = config.tuning.objective
    for name in sorted(given.keys() & set(config.tuning.unused)):
        owner = next(each for each, names in FLAGS.items() if name in names)
        raise UsageError(
            f"{flag(name)} has no effect without --objective {owner}; add that, or leave it out",
            retry(objective=owner) if config.tuning.is_supervised else retry(**{name: None}),
        )
    if config.tuning.is_supervised:
        return
    for name, is_given, why in [
        ("rule", config.step.rule != RULES[0], "it needs backpropagation"),
        ("ops", config.kernels.portable, "portable defines only the cross-entropy"),
        ("compile", config.kernels.compile, "the rows vary in length"),
        ("dropout", given.get("dropout"), "it compares log-probs, so the model runs without noise"),
        ("chat", config.data.chat is False, "it reads records with a prompt"),
    ]:
        if is_given:
            words = " ".join(flag_words(name, config.settings()[name]))
            raise UsageError(f"--objective {objective} cannot take {words}: {why}", retry(**{name: None}))


def refuse_unused(given: Settings, kind: str) -> None:
    spec = spec_class(kind)
    unused = sorted(unused_by(kind) & given.keys())
    without = retry(**dict.fromkeys(unused))
    for name in unused:
        if name not in spec.unused:
            if name == "beta" and (ours := TRL_BETA.get(given.get("objective", ""))):
                mend = retry(**{"beta": None, ours: given["beta"]})
                raise UsageError(f"--beta is for --rule eqprop; did you mean {flag(ours)}?", mend)
            rule = next(
                each.rules[0] for each in KINDS.values() if any(name in names_in(s) for s in each.sections)
            )
            raise UsageError(
                f"{flag(name)} has no effect under --rule {KINDS[kind].rules[0]}; add --rule {rule} or leave it out",
                without,
                retry(rule=rule),
            )
        if name not in spec.fixed_flags or given[name] != spec.fixed_flags[name]:
            raise UsageError(f"a model of kind {kind} cannot take {flag(name)}: {spec.unused[name]}", without)


def default_micro_batch(sequences: int, seq: int, activations: int, device: str) -> int:
    """A power of two of micro-batches where possible, so that usual rank counts share them evenly.

    `activations` is width × layers, which bounds the tokens that fit on a GPU. Under --ops portable the
    recipe may not depend on the device, so `device` is "portable".
    """
    most, least, few = MICRO_BATCH[device]
    rows = max(1, min(most, (1 << 28) // activations) // seq)
    pieces = 1 if device == "cuda" else 2
    while pieces * rows < sequences or (pieces < few and sequences * seq >= 2 * pieces * least):
        pieces *= 2
    return -(-sequences // pieces)


def _kernels(config: TrainConfig, device: str, warn: Callable[[str], None]) -> tuple[Any, bool]:
    """--ops and --compile. What was asked for by name is never swapped for something that rounds differently."""
    ops, compiled, missing = config.kernels.ops, config.kernels.compile, missing_compiler(device)
    if missing and compiled:
        raise UsageError(
            f"--compile needs a compiler, and {missing}, or leave --compile out", retry(compile=False)
        )
    own_network = spec_class(config.kind).tuned
    if ops in (None, "tuned") and (needed := missing_kernels(device, own_network)):
        if ops == "tuned":
            raise UsageError(f"--ops tuned needs {needed}, or use --ops reference", retry(ops="reference"))
        warn(f"running on torch's own kernels, which are slower: ours need {needed}")
        ops = "reference"
    if compiled and own_network and device == "cpu" and ops in (None, "tuned"):
        warn("--compile has nothing to do here: on a CPU the kernels of --ops tuned are fused already")
    # The equilibrium solvers' CUDA graphs have not run on a GPU, so they are taken only when asked for.
    ops = ops or ("reference" if device == "cuda" and not spec_class(config.kind).backpropagates else "tuned")
    usual = device == "cuda" and ops != "reference" and own_network and not missing
    return ops, usual if compiled is None else compiled


def _refuse_unportable(config: TrainConfig) -> None:
    own = "it has its own arithmetic, in fp32 and integers"
    for what, given, why in [
        (
            f"a model of kind {config.kind}",
            not spec_class(config.kind).tuned,
            "it defines only our transformer",
        ),
        ("--bf16", config.kernels.bf16, own),
        ("--flash", config.kernels.flash, own),
    ]:
        if given:
            raise UsageError(
                f"--ops portable cannot take {what}: {why}",
                retry(**{what[2:] if what.startswith("--") else "ops": None}),
            )


def _caution(config: TrainConfig) -> float:
    """How many times lower the default learning rate is than for pretraining."""
    if not config.model.init:
        return 1
    return (1 if config.model.lora else 10) * {"dpo": 10, "grpo": 3}.get(config.tuning.objective, 1)


def resolve(config: TrainConfig, warn: Callable[[str], None]) -> TrainConfig:
    """Fill in every default of the recipe. None may depend on the layout, but for `slices`."""
    config = TrainConfig.of(config.settings() | dict(spec_class(config.kind).fixed_flags))
    model, step, kernels = config.model, config.step, config.kernels
    if kernels.portable:
        _refuse_unportable(config)
        kernels = replace(kernels, bf16=False, flash=False)
    model = model.resolved(warn)
    assert model.dim and model.kv_heads and model.ffn
    device = hardware.device_type(kernels.device)
    bf16 = hardware.has_bf16(device) if kernels.bf16 is None else kernels.bf16
    if bf16 and not hardware.has_bf16(device):
        warn("this hardware has no bf16 instructions, so --bf16 will be slower than --no-bf16")
    # On CPU the fused kernel is the slower one for short contexts. Its bf16 backward is slow at any
    # length, but past 2,048 memory matters more.
    fused = device == "cuda" or model.seq > (2048 if bf16 else 512)
    flash = fused if kernels.flash is None else kernels.flash

    ops, compiled = _kernels(config, device, warn)

    slices, tp = step.slices or config.layout.tp, config.layout.tp
    if model.kv_heads % slices or slices > model.ffn:
        raise UsageError(
            f"{'--slices' if step.slices else '--tp'} {slices} must divide the {model.kv_heads} key and value "
            f"heads and be at most --ffn {model.ffn}; choose from {divisors(model.kv_heads)}",
            retry(
                **{"slices" if step.slices else "tp": nearest_divisor(model.kv_heads, min(slices, model.ffn))}
            ),
        )
    if model.lora and slices > 1:
        raise UsageError(
            "--lora cannot take --tp or --slices; --zero 3 shards the frozen weights instead",
            retry(tp=1, slices=1, zero=3),
        )
    if slices % tp:
        raise UsageError(
            f"--tp {tp} must divide the recipe's --slices {slices}; choose from {divisors(slices)}",
            retry(tp=nearest_divisor(slices, tp)),
        )
    micro_batch = step.micro_batch or default_micro_batch(
        step.sequences,
        model.seq * config.tuning.rows,
        model.dim * model.layers,
        "portable" if kernels.portable else device,
    )
    return replace(
        config,
        model=model,
        step=replace(step, slices=slices, micro_batch=min(micro_batch, step.sequences)),
        update=config.update.resolved(step.steps, model.dim, _caution(config)),
        kernels=replace(kernels, ops=ops, bf16=bf16, flash=flash, compile=compiled),
    )


def count_ranks(config: TrainConfig, device: str, micro_batches: int, insisted: bool) -> int:
    """`insisted` is whether --ranks was on the command line."""
    ranks, tp, job = config.layout.ranks, config.layout.tp, current_job()
    available = hardware.workers(device, config.kernels.threads)
    if job:
        if insisted and ranks != job.size:
            raise UsageError(
                f"--ranks {ranks} contradicts torchrun's {job.size} processes; leave --ranks out",
                retry(ranks=None),
            )
        ranks = job.size
    ranks = ranks or max(1, min(available // tp, micro_batches)) * tp
    if ranks % tp:
        raise UsageError(
            f"--tp {tp} must divide the {ranks} ranks; choose --tp from "
            f"{divisors(math.gcd(ranks, config.step.slices or 1))}, or --ranks from {tp}, {2 * tp}, {3 * tp}, …",
            retry(ranks=max(1, ranks // tp) * tp),
        )
    return ranks
