"""The names by which the rest of samestep reaches the equilibrium transformer."""

from samestep.eqprop.transformer.model import EquilibriumConfig, EquilibriumTransformer

__all__ = ["EquilibriumConfig", "EquilibriumTransformer"]
