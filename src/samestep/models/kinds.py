"""The table of kinds of model. It names classes without importing them, so `--help` does not wait for torch."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Kind:
    spec: str  # its ModelSpec, as module:Class
    rules: tuple[str, ...] = ("backprop",)  # the values of --rule that train it
    # Flags of its own: name -> module:Dataclass, with roles as in config/flags.py.
    sections: Mapping[str, str] = field(default_factory=dict)


KINDS = {
    "transformer": Kind("samestep.models.builtin:BuiltinSpec"),
    "huggingface": Kind("samestep.models.huggingface:HuggingFaceSpec"),
    "custom": Kind("samestep.models.custom:CustomSpec"),
    "equilibrium": Kind(
        "samestep.eqprop.spec:EquilibriumSpec",
        rules=("eqprop", "adjoint", "bptt"),
        sections={"eqprop": "samestep.eqprop.config:EqpropConfig"},
    ),
}
RULES = tuple(dict.fromkeys(rule for kind in KINDS.values() for rule in kind.rules))
OWN_SECTIONS = {
    name: pkgutil.resolve_name(cls) for kind in KINDS.values() for name, cls in kind.sections.items()
}


def spec_class(kind: str) -> Any:
    """Import the kind's subclass of `ModelSpec`."""
    return pkgutil.resolve_name(KINDS[kind].spec)


def implied_kind(settings: Mapping[str, Any]) -> str:
    """The kind that these flags mean when --kind is not among them."""
    rule = settings.get("rule", RULES[0])
    return "custom" if settings.get("model") else next(name for name in KINDS if rule in KINDS[name].rules)
