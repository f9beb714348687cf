"""What the drop-ins for `transformers` and Lightning share.

A framework keeps its loop, optimizer, schedule and checkpoints. Its loader is replaced by a clock with one
item for each step, and a `Stepper` reads the real data.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import BatchSampler, DataLoader

from samestep.checkpoint.session import mention_platform_change
from samestep.engine import noise
from samestep.engine.replicas import first_stray, replicas_of_tensors
from samestep.engine.tensors import as_bytes, digest
from samestep.errors import RunError, UsageError
from samestep.mesh import hardware
from samestep.mesh.mesh import Mesh
from samestep.stepper.checkpoints import changed_data, require_same_recipe
from samestep.stepper.feed import length_of
from samestep.stepper.model import frozen_weights, trainable, type_name
from samestep.stepper.packing import Packer, unpack
from samestep.stepper.stepper import Stepper
from samestep.upgrade import stepper as upgrade


class LoaderStepper(Stepper):
    """A Stepper that reads what one process would read from `loader` if its batch size were `batch`.

    `bystanders()` gives the framework's objects in which its step keeps count.
    """

    def __init__(
        self, model: nn.Module, loader: Any, bystanders: Callable[[], list[object]], **options: Any
    ) -> None:
        if not isinstance(loader, DataLoader):
            raise UsageError(
                f"samples are chosen by position, so training needs a DataLoader, not a {type(loader).__name__}"
            )
        length_of(loader.dataset)
        batches = loader.batch_sampler
        if type(batches) is not BatchSampler:
            raise UsageError(
                f"the training loader's batch sampler ({type(batches).__name__}) makes batches of its own, which "
                "cannot be cut into `batch` samples a step. Give the loader a sampler and a batch_size instead"
            )
        super().__init__(
            model,
            loader.dataset,
            collate=loader.collate_fn,
            sampler=batches.sampler,
            last_batch="drop" if batches.drop_last else "short",
            workers=loader.num_workers,
            **options,
        )
        self.mesh, self.steps_per_epoch = self._mesh, self._order.steps_per_epoch
        self.is_idle = self._feed.is_idle
        self._rehearsals.bystanders = bystanders
        self._rehearsals.looks_for_means = False  # a drop-in makes the sum itself

    def peek(self, step: int) -> Any:
        """A copy of one of the step's micro-batches, for callbacks to look at."""
        with noise.undisturbed(self.mesh.device):
            return self._feed.peek(step)

    @property
    def rows(self) -> int:
        """The size of the micro-batch that the function has just been given."""
        assert self._gradients and self._gradients.objective.running
        return self._gradients.objective.running.rows

    def record(self, same_data: bool = True) -> dict[str, Any]:
        """Collective: what a framework's checkpoint must hold for `require_same_run`, but for `frozen`.

        Without `same_data`, it says nothing of the samples, which are meant to change from epoch to epoch.
        """
        recipe = self._order.recipe
        if not same_data:
            recipe = {name: recipe[name] for name in ("batch", "micro_batch", "seed")}
        return {
            "version": upgrade.RECORD_VERSION,
            "recipe": recipe,
            "platform": hardware.describe(self.mesh.device),
            "samples": self._feed.fingerprint(self.mesh.world) if same_data else None,
        }

    def require_same_run(
        self, saved: Mapping[str, Any] | None, now: Mapping[str, Any], where: object, allow_changed_data: bool
    ) -> None:
        """Compare the upgraded record of a checkpoint that the framework has loaded with this run's."""
        if saved is None:
            self._warn(f"{where} has no record of samestep's recipe, so this run may not continue it exactly")
            return
        recipe = saved["recipe"]
        if not now["samples"]:
            recipe = {name: recipe[name] for name in now["recipe"]}
        require_same_recipe(recipe, now["recipe"], where)
        if not allow_changed_data and now["samples"] and saved["samples"] not in (None, now["samples"]):
            raise changed_data(where)
        for name, parameter in self._model.named_parameters():
            if name in saved["frozen"] and digest([parameter]) != saved["frozen"][name]:
                raise UsageError(
                    f"cannot resume {where}: the frozen weight {name} is not what that run had, and the checkpoint "
                    "did not restore it. Build the model with the frozen weights of the saved run"
                )
        mention_platform_change(saved["platform"], self.mesh.device, self._warn)

    def require_same_weights(self) -> None:
        """Collective. A callback that changes the model on some ranks only would otherwise go unnoticed."""
        if self.ranks > 1:
            mine = replicas_of_tensors(trainable(self._model), self.rank)
            if stray := first_stray(self.mesh.world.gather_json(mine)):
                raise RunError(
                    f"{stray[0]} differs between ranks 0 and {stray[1]}. Callbacks and hooks must change the model "
                    "and the optimizer alike on every rank"
                )


def with_frozen(record: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Complete a record as it is saved. A framework may store only the trained weights, as PEFT does."""
    return {**record, "frozen": {name: digest([weight]) for name, weight in frozen_weights(model).items()}}


def require_private_names(package: str, owner: object, *names: str) -> None:
    """Refuse a version of a framework that lacks a name that a drop-in overrides. It would train without us."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise ImportError(
            f"this version of {package} has no {missing[0]}, which samestep needs to take over the step. "
            "Install a version that samestep's extra allows, or upgrade samestep"
        )


def from_rank(mesh: Mesh, source: int, value: Any) -> Any:
    """Collective: the nested tensors that are `value` on rank `source`."""
    if mesh.size == 1:
        return value
    packer = Packer()
    packed = packer.pack(value if mesh.rank == source else None, "")
    kinds = {name: (type_name(each), each.shape) for name, each in packer.tensors.items()}
    packed, kinds = mesh.world.gather_json((packed, kinds))[source]
    tensors = {}
    for name, (dtype, shape) in kinds.items():
        tensor = tensors[name] = torch.empty(shape, dtype=getattr(torch, dtype))
        if mesh.rank == source:
            tensor.copy_(packer.tensors[name])
        mesh.world.broadcast(as_bytes(tensor), source)
    return unpack(packed, tensors, mesh.device)


def marks_of(batch: Any) -> list[tuple[int, int]]:
    """Differs after any tensor in `batch` has been replaced, or changed in place."""
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return [(id(leaf), leaf._version) for leaf in leaves if isinstance(leaf, Tensor)]
