"""From a plan to this rank's model, rule and weights."""

import torch
from torch import Tensor

from samestep.engine.module import ShardedModule
from samestep.engine.objective import Objective
from samestep.eqprop.model import EquilibriumTransformer
from samestep.mesh.mesh import Mesh
from samestep.mesh.shard import Shard
from samestep.mesh.slices import Slices
from samestep.models.backprop import Backprop
from samestep.models.base import LanguageModel
from samestep.models.compiling import compile_blocks
from samestep.models.config import TransformerConfig
from samestep.models.sliced import keep_slices, tensors_of
from samestep.models.transformer import Transformer
from samestep.ops.choose import choose_ops
from samestep.ops.reference import Ops
from samestep.run.spec import RunSpec
from samestep.seeds import seed_of


def ops_of(spec: RunSpec) -> Ops:
    kernels = spec.config.kernels
    return choose_ops(kernels.ops or "tuned", spec.device, bool(kernels.flash), bool(kernels.compile))


def skeleton(spec: RunSpec, ops: Ops | None = None) -> LanguageModel:
    """The whole model on the meta device, where it takes no memory. By default it has the reference's arithmetic."""
    with torch.device("meta"):
        if isinstance(spec.model, TransformerConfig):
            return Transformer(spec.model, ops, recompute=spec.config.layout.recompute)
        return EquilibriumTransformer(spec.model)


def lay_out(
    model: LanguageModel, mesh: Mesh, slices: int, dtype: torch.dtype, zero: int = 0
) -> ShardedModule:
    """Cut a skeleton down to this rank's slices, and make its parameters views of new, unfilled weights."""
    tensors = tensors_of(model, slices)
    if isinstance(model, Transformer) and slices > 1:
        keep_slices(model, Slices(slices, mesh.tp))
    return ShardedModule(model, mesh, dtype, zero, tensors)


def initial(spec: RunSpec, model: LanguageModel, tensor: Shard) -> Tensor:
    """A whole tensor before the first step. It depends on the seed and its name alone."""
    if spec.pretrained:
        return spec.pretrained.tensor(tensor.name)
    generator = torch.Generator().manual_seed(seed_of(spec.config.step.seed, "init", tensor.name))
    return model.initial(tensor.name, tensor.full_shape, generator)


def make_rule(spec: RunSpec, model: LanguageModel) -> Objective:
    step = spec.config.step
    if isinstance(model, Transformer):
        if (
            spec.config.kernels.compile and not spec.config.kernels.portable
        ):  # which compiles its own operations
            compile_blocks(model, sliced=step.slices != 1)
        return Backprop(model)
    from samestep.eqprop import rule

    assert isinstance(model, EquilibriumTransformer) and step.rule != "backprop"
    return rule.make_rule(step.rule, model, spec.config.eqprop, step.seed)


def parameter_counts(model: LanguageModel) -> tuple[int, int]:
    """Core and embedding parameters of a whole model."""
    sizes = [(model.is_embedding(name), parameter.numel()) for name, parameter in model.named_parameters()]
    return sum(size for table, size in sizes if not table), sum(size for table, size in sizes if table)
