"""For a user who hands over the optimizer: the engine holds the weights, shards them and updates them."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep.engine.buffers import keep_statistics_in_fp32
from samestep.engine.engine import Engine
from samestep.engine.module import ShardedModule, embeddings_of
from samestep.engine.tensors import digest
from samestep.engine.weights import full_tensors
from samestep.errors import UsageError
from samestep.mesh.mesh import Mesh
from samestep.objectives.function import FunctionObjective, require_gradients
from samestep.ops.choose import choose_ops, usable_ops
from samestep.optim.config import OptimConfig
from samestep.optim.update import OPTIMIZERS
from samestep.stepper.feed import Feed
from samestep.stepper.model import frozen_weights, shapes_of

OPTIONS = ("wd", "clip", "betas", "adam_eps", "momentum", "bias_correction")


def optimizer_config(name: Any, options: Mapping[str, Any]) -> OptimConfig:
    if not isinstance(name, str) or name not in OPTIMIZERS:
        raise UsageError(
            f"optimizer must be one of {', '.join(OPTIMIZERS)}, not {name if isinstance(name, str) else type(name)}. "
            "To use a torch optimizer, leave it out and call backward()"
        )
    if unknown := [key for key in options if key not in OPTIONS]:
        raise UsageError(
            f"optimizer_options takes {', '.join(OPTIONS)}, not {unknown[0]}. step() takes the rate"
        )
    if options.get("bias_correction", "none") not in ("moments", "lr", "none"):
        raise UsageError('bias_correction must be "moments", "lr" or "none"')
    config: Any = {"optimizer": name, **options}
    return OptimConfig(**config).resolved(steps=1, dim=1)  # of which the rates are not used


class Sharding:
    """Replaces the model's parameters with the engine's. Making one, and each method, is collective."""

    def __init__(
        self, mesh: Mesh, model: nn.Module, feed: Feed, config: OptimConfig, zero: int, bf16: bool
    ) -> None:
        old, dtype = dict(model.named_parameters()), torch.bfloat16 if bf16 else torch.float32
        if odd := [name for name, p in old.items() if p.dtype not in (dtype, torch.float32)]:
            raise UsageError(
                f"{odd[0]} is {old[odd[0]].dtype}, but the Stepper's optimizers take fp32 weights, "
                "or with bf16=True also bf16 ones"
            )
        self.mesh, self.model, self.shapes = mesh, model, shapes_of(model)
        self.recipe: dict[str, Any] = {"optimizer": config.optimizer, "bf16": bf16}
        self.recipe |= {name: repr(getattr(config, name)) for name in OPTIONS}
        self.recipe["the hash of the frozen weights"] = digest(frozen_weights(model).values())[:16]
        embeddings = embeddings_of(model)

        self.sharded = ShardedModule(model, mesh, dtype, zero)
        self.sharded.fill(lambda tensor: old[tensor.name].detach())
        if bf16:
            keep_statistics_in_fp32(model)
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.objective = FunctionObjective(model, trained, single_backward=zero >= 2)
        self.engine = Engine(
            self.sharded,
            self.objective,
            feed,
            ops=choose_ops(usable_ops("tuned", mesh.device.type), mesh.device.type),
            optimizer=config,
            seed=feed.source.seed,
            is_embedding=embeddings.__contains__,
        )
        self.accumulator = self.engine.accumulator
        feed.mine = self.accumulator.reducer.mine
        self._marks, self._in_use = self._mark(), False
        if zero == 3:
            for module in model.modules():
                module.register_state_dict_pre_hook(self._refuse_state_dict)

    def _mark(self) -> dict[str, tuple[int, int, bool]]:
        return {name: (id(p), p._version, p.requires_grad) for name, p in self.model.named_parameters()}

    def _refuse_state_dict(self, *_: Any) -> None:
        if not self._in_use:
            raise UsageError(
                "under zero=3 the model lacks most of its weights. Use the Stepper's state_dict()"
            )

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Around each of the Stepper's calls. Between them the parameters must be left alone."""
        now = self._mark()
        if changed := [name for name in now | self._marks if now.get(name) != self._marks.get(name)]:
            raise UsageError(
                f"{changed[0]} was changed, frozen or thawed outside the Stepper, which holds the master weights. "
                "Do that before making the Stepper, or keep the optimizer and call backward()"
            )
        self._in_use = True
        try:
            yield
        finally:
            self._marks, self._in_use = self._mark(), False

    def step(self, step: int, lr: float) -> tuple[float, dict[str, float], float]:
        """Take a step. Returns the mean loss (NaN if it was skipped), the metrics, and the gradient's norm."""
        self.engine.accumulate(step)
        result = self.engine.step(step, lr, [self.objective.has_metrics])
        require_gradients(result.targets, result.touched)
        has_metrics = any(vote for (vote,) in result.votes)
        metrics = self.objective.finish(self.mesh.world, step) if has_metrics else {}
        return math.nan if result.skipped else result.row["loss"], metrics, result.row["grad_norm"]

    def whole_parameters(self) -> dict[str, Tensor]:
        """On rank 0, copies of the master weights and the frozen ones, on the CPU."""
        frozen = self.sharded.frozen
        held = [
            (part.shard, part.values(frozen.master))
            for part in frozen.partition.unique_shards(self.mesh.rank)
        ]
        return dict(self.engine.full_weights()) | dict(full_tensors(self.mesh, frozen.partition, held))
