"""From the command's flags to the equilibrium transformer and its objective."""

from dataclasses import asdict, fields
from typing import Any

from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.objective import Rule
from samestep.eqprop.transformer.model import EquilibriumConfig, EquilibriumTransformer
from samestep.eqprop.transformer.objective import TransformerObjective


def model_config(config: EqpropConfig, **sizes: Any) -> EquilibriumConfig:
    flags = asdict(config) | sizes
    return EquilibriumConfig(**{each.name: flags[each.name] for each in fields(EquilibriumConfig)})


def make_rule(
    name: Rule, model: EquilibriumTransformer, config: EqpropConfig, seed: int
) -> TransformerObjective:
    return TransformerObjective(model, name, config, seed)
