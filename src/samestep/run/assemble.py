"""From a `RunSpec` to this rank's module, the weights that fill it, and its objective."""

from typing import Any

import torch
from torch import nn

from samestep.data.micro_batches import TokenBatches
from samestep.engine.module import ShardedModule
from samestep.engine.objective import Objective
from samestep.mesh.mesh import Mesh
from samestep.mesh.shard import Shard
from samestep.mesh.slices import Slices
from samestep.models.spec import FirstWeights, ModelSpec, Options
from samestep.objectives.choose import choose_objective
from samestep.objectives.dpo import Dpo
from samestep.objectives.grpo import Grpo
from samestep.objectives.policy import Policy
from samestep.objectives.rewards import Rewards
from samestep.objectives.rollouts import Rollouts
from samestep.ops.choose import choose_ops
from samestep.ops.reference import Ops
from samestep.run.spec import RunSpec


def ops_of(spec: RunSpec) -> Ops:
    kernels = spec.config.kernels
    ops = choose_ops(kernels.ops or "tuned", spec.device, bool(kernels.flash), bool(kernels.compile))
    return ops.invariant() if spec.config.tuning.objective == "grpo" else ops


def build(spec: RunSpec, ops: Ops, plain: bool = False) -> tuple[nn.Module, FirstWeights]:
    """The whole module on the meta device, and each parameter's value before the first step.

    A `plain` one ignores the layout.
    """
    layout = spec.config.layout
    recompute, sharded = layout.recompute and not plain, layout.zero == 3 and spec.ranks > layout.tp
    module, first = spec.model.build(Options(ops, spec.config.step.seed, recompute, sharded))
    return module, spec.pretrained.weights(first) if spec.pretrained else first


def tensors_of(model: ModelSpec, slices: int) -> list[Shard]:
    """The full tensors, frozen ones included, and how `slices` cuts them."""
    tensors = []
    for name, parameter in model.skeleton.named_parameters():
        dim, shape = model.sliced_dim(name) if slices > 1 else None, tuple(parameter.shape)
        tensors.append(Shard(name, shape) if dim is None else Shard(name, shape, dim, slices))
    return tensors


def lay_out(
    model: ModelSpec, module: nn.Module, mesh: Mesh, slices: int, dtype: torch.dtype, zero: int = 0
) -> ShardedModule:
    """Cut a module down to this rank's slices, and make its parameters views of new, unfilled weights."""
    if slices > 1:
        model.keep_slices(module, Slices(slices, mesh.tp))
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(owner, name, buffer.to(mesh.device))
    return ShardedModule(module, mesh, dtype, zero, tensors_of(model, slices))


def objective_of(spec: RunSpec, sharded: ShardedModule, batches: TokenBatches) -> Objective[Any]:
    """Collective: the objective that --objective and --rule name."""
    config, policy = spec.config, Policy(spec.model, sharded, sharded.mesh)
    if config.tuning.needs_reference:
        sharded.add_reference()
    if config.tuning.objective == "dpo":
        return Dpo(policy, batches, config.tuning.dpo_beta)
    if config.tuning.objective == "grpo":
        # Half, so that the ranks that wait for a reward hear of it before they give up.
        rewards = Rewards(spec.reward_code, config.layout.timeout / 2, config.step.steps)
        return Grpo(
            Rollouts(policy, rewards, spec.corpus.tokenizer), batches, config.tuning, config.step.seed
        )
    return choose_objective(spec.model, sharded.module, config.settings())


def parameter_counts(model: ModelSpec) -> tuple[int, int]:
    """Core and embedding parameters, frozen ones included."""
    parameters = model.dense.skeleton.named_parameters()
    sizes = [(model.is_embedding(name), each.numel()) for name, each in parameters]
    return sum(size for table, size in sizes if not table), sum(size for table, size in sizes if table)
