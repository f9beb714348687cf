"""What the drop-ins for `transformers` and Lightning share.

A framework keeps its loop, optimizer, schedule and checkpoints. Its loader is replaced by a clock with one
item for each step, and a `Stepper` reads the real data.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import BatchSampler, DataLoader

from samestep.engine import noise
from samestep.errors import RunError, UsageError
from samestep.mesh import hardware
from samestep.mesh.mesh import Mesh
from samestep.stepper.checkpoints import changes_between
from samestep.stepper.feed import length_of
from samestep.stepper.packing import Packer, unpack
from samestep.stepper.stepper import Stepper
from samestep.stepper.tensors import bytes_of, digest, first_difference, type_name

VERSION = 1  # of `LoaderStepper.record`


class LoaderStepper(Stepper):
    """A Stepper that reads what one process would read from `loader` if its batch size were `batch`."""

    def __init__(self, model: nn.Module, loader: Any, **options: Any) -> None:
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

    def peek(self, step: int) -> Any:
        """A copy of one of the step's micro-batches, for callbacks to look at."""
        with noise.undisturbed(self.mesh.device):
            return self._feed.peek(step)

    def rows(self, step: int) -> list[int]:
        """The sizes of this rank's micro-batches in a step, in the order in which they are run."""
        rows = self._order.rows(step)
        return [rows[index] for index in self._feed.mine if rows[index]]

    def record(self) -> dict[str, Any]:
        """What a framework's checkpoint must hold for `require_same_run`."""
        platform = hardware.describe(self.mesh.device)
        return {"version": VERSION, "recipe": self._order.recipe, "platform": platform}

    def require_same_run(self, saved: Mapping[str, Any] | None, where: object) -> None:
        now = self.record()
        if saved is None:
            self._warn(f"{where} has no record of samestep's recipe, so this run may not continue it exactly")
        elif saved["version"] > VERSION:
            raise UsageError(f"{where} was written by a newer samestep. Upgrade samestep")
        elif changes := changes_between(saved["recipe"], now["recipe"]):
            raise UsageError(f"cannot resume {where} with another recipe: {changes}. Undo that")
        elif changes := "; ".join(hardware.platform_changes(saved["platform"], now["platform"])):
            self._warn(f"the platform has changed ({changes}), so the bits may part from a straight run's")

    def require_same_weights(self) -> None:
        """Collective. A callback that changes the model on some ranks only would otherwise go unnoticed."""
        if self.ranks > 1:
            trained = {name: digest([p]) for name, p in self._model.named_parameters() if p.requires_grad}
            if odd := first_difference(self.mesh.world, trained):
                raise RunError(
                    f"{odd[0]} differs between ranks 0 and {odd[1]}. Callbacks and hooks must change the model "
                    "and the optimizer alike on every rank"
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
        mesh.world.broadcast(bytes_of(tensor), source)
    return unpack(packed, tensors, mesh.device)


def marks_of(batch: Any) -> list[tuple[int, int]]:
    """Differs after any tensor in `batch` has been replaced, or changed in place."""
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return [(id(leaf), leaf._version) for leaf in leaves if isinstance(leaf, Tensor)]
