"""The recipe: everything that may change the bits, apart from the platform. Equal recipes mean the same run."""

import json
from collections.abc import Mapping
from typing import Any

from samestep.config.file import Record
from samestep.config.flags import Settings, TrainConfig, with_role
from samestep.config.objective import identity_of
from samestep.config.resolve import unused_in
from samestep.errors import flag
from samestep.ops import portable
from samestep.report.metrics import FINGERPRINTS

# In a recipe only where they are set.
OPTIONAL = ("objective", "kind", "model_args", "lora", "lora_alpha", "lora_targets", "quantize")
FROM_SEED = "seed"  # the `init` of a run that has no --init
Changes = dict[str, tuple[Any, Any]]  # a field's name -> its value before and after


def recipe_of(config: TrainConfig, record: Record) -> Settings:
    """Make the recipe of a resolved config, as JSON values. A `RunSpec` adds the tokenizer's and the code's hashes."""
    settings = config.settings()
    # Files count by their fingerprints, wherever they lie. A batch and a length count however they were spelled.
    left_out = {"tokenizer", "init", "model", "accum_steps", "tokens", "epochs", *unused_in(config)}
    left_out |= {name for name in OPTIONAL if not settings[name]}
    recipe = {name: settings[name] for name in with_role("fixed", "recipe") if name not in left_out}
    recipe |= {"batch": config.step.sequences, "skip_steps": sorted(set(config.step.skip_steps))}
    if "reward" in recipe:
        recipe["reward"] = [identity_of(each) for each in config.tuning.reward]
    if config.kernels.portable:
        del recipe["compile"]
        recipe["portable_version"] = portable.VERSION
    corpora = record.corpus_sha256
    fingerprints = {
        "corpus": corpora[-1] if corpora else None,
        "earlier_corpus": " ".join(corpora[:-1]),
        "init": record.init_sha256 if config.model.init else FROM_SEED,
    }
    recipe |= {name: value for name, value in fingerprints.items() if value}
    return json.loads(json.dumps(recipe | {"earlier": record.earlier}))


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Changes:
    """Compare two recipes or platforms. A field that only one has is not known to differ, unless it is optional."""
    before, after = ({**dict.fromkeys(OPTIONAL), **each} for each in (before, after))
    return {name: (value, after[name]) for name, value in before.items() if after.get(name, value) != value}


def other_run(before: Mapping[str, Any], after: Mapping[str, Any]) -> Changes:
    """Find what makes `after` the recipe of another run. A resume may have changed the length, or mended a reward."""
    found = changes(before, after)
    return {name: pair for name, pair in found.items() if name not in ("steps", "earlier", "reward")}


def describe(found: Changes) -> str:
    phrases = [
        f"the {name.replace('_', ' ')} has changed"
        if name in FINGERPRINTS
        else f"{flag(name)} was {was}, now {now}"
        for name, (was, now) in found.items()
    ]
    return "; ".join(phrases)
