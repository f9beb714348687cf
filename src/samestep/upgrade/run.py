"""What runs of the command stored in format 1, which releases 7a89e27 and 30bf384 both wrote.

The second added keys without raising the number, so each function fills in whatever is absent.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

Stored = dict[str, Any]

# The equilibrium rules' block and solver in 7a89e27, which had no flags for them.
_FIRST_EQPROP = {"rotary": False, "gated": False, "qk_gain": 1.0, "embed_std": 1.0}
_FIRST_EQPROP |= {"damping": 0.5, "memory": 5, "warm_start": False, "tf32": False}
CORRECTED = "an earlier samestep stored this run, and the reading of files has been corrected since"


def may_read_otherwise(stored_format: int) -> bool:
    """Whether the same files may give other ids today: the rules for conversations, folders and encodings differ."""
    return stored_format < 2


def config(document: Stored) -> Stored:
    """Upgrade the TOML of a config that a run wrote. A user's own file stays as it is."""
    tables = {name: dict(table) for name, table in document.items() if isinstance(table, dict)}
    flags = document | {name: value for table in tables.values() for name, value in table.items()}
    if document.get("format") != 1 or not {"micro_batch", "vocab_size", "val_tokens"} <= flags.keys():
        return document
    tables.get("data", {}).pop("reading", None)
    absent: Stored = {}
    if "kernels" in tables:
        absent["ops"] = "tuned"
    if "init" in flags:  # --init of an adapter merged it then
        absent["lora"] = 0
    if "eqprop" in tables:
        absent |= _FIRST_EQPROP
    # No origin was stored, so take the values that have their defaults for derived, as those releases did.
    derived = []
    if math.isclose(flags.get("min_lr", -1) * 10, flags.get("max_lr", 0)):
        derived.append("min_lr")
    if flags.get("kv_heads") == flags.get("heads"):
        derived.append("kv_heads")
    record = tables.setdefault("record", {})
    record["derived"] = derived
    for entry in record.get("earlier", ()):
        entry.pop("reading", None)
    return document | tables | {name: value for name, value in absent.items() if name not in flags}


def facts(stored: Mapping[str, Any]) -> Stored:
    """Upgrade the recipe and the platform in a manifest, a model file's header or a summary."""
    upgraded = dict(stored)
    if isinstance(platform := stored.get("platform"), dict):
        upgraded["platform"] = {"arithmetic": 1, **platform}
    if isinstance(recipe := stored.get("recipe"), dict) and "corpus" in recipe:  # Stepper's has no corpus
        upgraded["recipe"] = _recipe(recipe)
    return upgraded


def _recipe(stored: Stored) -> Stored:
    absent: Stored = {"ops": "tuned", "weights": [], "skip_steps": [], "earlier": []}
    if "solver" in stored:
        absent |= _FIRST_EQPROP
    recipe = stored | {name: value for name, value in absent.items() if name not in stored}
    # A corpus was listed again if only its weights or its validation tokens changed.
    listed = [*str(recipe.pop("earlier_corpus", "")).split(), recipe["corpus"]]
    *earlier, _ = (fingerprint for fingerprint, _ in itertools.groupby(listed))
    if earlier:
        recipe["earlier_corpus"] = " ".join(earlier)
    return recipe
