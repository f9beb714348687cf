"""The recipe: everything that may change the bits, apart from the platform."""

import json
from collections.abc import Mapping
from typing import Any

from samestep.config.flags import Settings, TrainConfig
from samestep.config.resolve import unused_by
from samestep.errors import UsageError, flag
from samestep.models.kinds import OWN_SECTIONS
from samestep.ops import portable
from samestep.report.metrics import FINGERPRINTS

OPTIONAL = ("kind", "model_args", "lora", "lora_alpha", "lora_targets")  # in a recipe only where they are set
FROM_SEED = "seed"  # the `init` of a run that has no --init


def recipe_of(config: TrainConfig) -> Settings:
    """Of a resolved config, as JSON values. A RunSpec adds the fingerprints of the corpus and the tokenizer."""
    recipe = config.settings("model", "step", "update", *OWN_SECTIONS)
    recipe |= {name: getattr(config.kernels, name) for name in ("ops", "bf16", "flash", "compile")}
    recipe["ops"] = recipe["ops"] or "tuned"
    if config.kernels.portable:
        del recipe["compile"]
        recipe["portable_version"] = portable.VERSION
    recipe |= {"batch": config.step.sequences, "val_tokens": config.data.val_tokens}
    recipe |= {"weights": config.data.weights, "skip_steps": sorted(set(config.step.skip_steps))}
    recipe["earlier"] = config.record.earlier
    # The first weights count by their fingerprint, as the corpus does, wherever they were stored.
    recipe["init"] = config.record.init_sha256 if config.model.init else FROM_SEED
    left_out = unused_by(config.kind) | {name for name in OPTIONAL if not recipe[name]}
    left_out |= {"model", "accum_steps", "tokens", "epochs"}
    left_out |= {name for section in OWN_SECTIONS.values() for name in section.NOT_IN_RECIPE}
    if not recipe["init"]:  # a run that began before fingerprints were kept
        left_out |= {"init"}
    return json.loads(json.dumps({name: value for name, value in recipe.items() if name not in left_out}))


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """A phrase for each field that both have and that differs."""
    before = {"weights": [], "skip_steps": [], **before}  # as in runs from before there were such flags
    for section in OWN_SECTIONS.values():
        before = {**getattr(section, "IF_ABSENT", {}), **before}
    before, after = ({**dict.fromkeys(OPTIONAL), **each} for each in (before, after))
    return [
        f"the {name} has changed"
        if name in FINGERPRINTS
        else f"{flag(name)} was {before[name]}, now {after[name]}"
        for name in before
        if name in after and before[name] != after[name]
    ]


def check_continuation(before: Mapping[str, Any], after: Mapping[str, Any], where: object) -> None:
    """Only `steps` may change, and only upwards. `earlier` is where that is recorded."""
    after = {**after, "steps": min(before["steps"], after["steps"]), "earlier": before.get("earlier")}
    if changes := differences({"ops": "tuned", **before}, after):
        raise UsageError(
            f"cannot resume {where} with another recipe: {'; '.join(changes)}. "
            f"Undo that, or start a new run from its weights with --init {where} and another --out"
        )
