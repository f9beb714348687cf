"""An estimate of a rank's memory, for --dry-run and for refusing what cannot fit."""

from samestep.errors import UsageError
from samestep.mesh import hardware
from samestep.mesh.partition import Partition
from samestep.mesh.tree import buffers_for, maximal_subtrees, split_evenly
from samestep.run import assemble
from samestep.run.spec import RunSpec


def estimate(spec: RunSpec) -> dict[str, int]:
    """Bytes of tensors on the fullest rank. Python, torch and the allocator's slack come on top."""
    config, model = spec.config, spec.model
    tp, size = config.layout.tp, 2 if config.kernels.bf16 else 4
    dp = spec.ranks // tp
    tensors, trained = assemble.tensors_of(model, config.step.slices or 1), model.stored_shapes()
    frozen = sum(tensor.numel for tensor in tensors if tensor.name not in trained)
    partition = Partition(
        [tensor for tensor in tensors if tensor.name in trained], dp, tp, config.layout.zero
    )
    held, updated = partition.numel(0), partition.updated_numel(0)
    runs = split_evenly(spec.micro_batches, dp)
    buffers = max(buffers_for(run, spec.micro_batches) for run in runs)
    if dp > 1 and (spec.device == "cuda" or not config.layout.shared_memory):
        buffers += -(-sum(len(maximal_subtrees(run, spec.micro_batches)) for run in runs) // dp)
    core, embedding = assemble.parameter_counts(model)
    moments = {"muon": 1 + embedding / (core + embedding), "sgd": float(bool(config.update.momentum))}
    return {
        "weights": (held + frozen // (dp if config.layout.zero == 3 else 1)) * size
        + (updated * 4 if config.kernels.bf16 else 0),
        "gradients": (buffers + (dp > 1 and not config.layout.zero)) * held * 4,
        "optimizer": int(moments.get(config.update.optimizer, 2) * updated * 4),
        "activations": model.activations(spec.micro_batch * model.seq, config.settings(), spec.device) * size,
    }


def require_room(spec: RunSpec) -> None:
    """Refuse only what is far beyond the machine, since the estimate is rough."""
    needed, there = sum(estimate(spec).values()), hardware.memory(spec.device)
    if needed > 2 * there:
        raise UsageError(
            f"a rank needs about {needed / 1e9:,.0f} GB of memory, and there are {there / 1e9:,.0f} GB. "
            "Choose a smaller model or --micro-batch, or add --recompute; --dry-run shows where it goes"
        )
