"""Turns any module's parameters into views of flat buffers, in buckets that follow its blocks."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from samestep.engine.weights import Weights
from samestep.engine.zero3 import BlockGatherer
from samestep.errors import UsageError
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import Partition
from samestep.mesh.shard import Shard

# Below ZeRO-3, blocks are merged until a bucket has this many weights, which repays a collective's latency.
BUCKET_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 25}


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The repeated layers: the members of the `ModuleList` or `Sequential` that holds the most weights."""
    lists = [each for each in module.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    largest = max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=nn.ModuleList())
    # A member that is never called, such as a list, or that is called twice, cannot be gathered in its turn.
    members = list(largest)
    return [
        block
        for block in members
        if type(block).forward is not nn.Module.forward and sum(other is block for other in members) == 1
    ]


def _name_and_slice(path: str, names: set[str]) -> tuple[str, int]:
    """Under tensor parallelism, slice k of the tensor `a.b` is the parameter `a.slices.k.b`."""
    sliced = None if path in names else re.search(r"\.slices\.(\d+)", path)
    return (path.replace(sliced[0], ""), int(sliced[1])) if sliced else (path, 0)


def assign_buckets(module: nn.Module, tensors: Sequence[Shard], least: float) -> dict[str, int]:
    """Each tensor's bucket, in the order of the blocks, merging them until a bucket has `least` weights.

    Bucket 0 has whatever lies outside the blocks, or in more than one, and is the last to get its gradients.
    """
    blocks, names = blocks_of(module), {tensor.name for tensor in tensors}
    block_of = {id(inner): index for index, block in enumerate(blocks, 1) for inner in block.modules()}
    shared = {
        id(inner)
        for index, block in enumerate(blocks, 1)
        for inner in block.modules()
        if block_of[id(inner)] != index
    }
    users: dict[int, set[int]] = {}
    for path, parameter in module.named_parameters(remove_duplicate=False):
        owner = id(module.get_submodule(path.rpartition(".")[0]))
        users.setdefault(id(parameter), set()).add(0 if owner in shared else block_of.get(owner, 0))
    home = {
        _name_and_slice(path, names)[0]: min(users[id(parameter)]) if len(users[id(parameter)]) == 1 else 0
        for path, parameter in module.named_parameters()
    }
    sizes = [0] * (len(blocks) + 1)
    for tensor in tensors:
        sizes[home[tensor.name]] += math.prod(tensor.full_shape)
    starts, gathered = [], 0  # the first block of each bucket, from the last
    for index in range(len(blocks), 0, -1):
        gathered += sizes[index]
        if gathered >= least:
            starts.append(index)
            gathered = 0
    return {name: sum(start <= index for start in starts) for name, index in home.items()}


class ShardedModule:
    """Replaces the parameters of `module`, which may be on the meta device, with unfilled ones on `mesh`.

    `tensors` describes the full tensors, if the module holds only slices of them. Making one is collective.
    """

    def __init__(
        self, module: nn.Module, mesh: Mesh, dtype: torch.dtype, zero: int = 0, tensors: Sequence[Shard] = ()
    ) -> None:
        tensors = tensors or [Shard(name, tuple(p.shape)) for name, p in module.named_parameters()]
        names = {tensor.name for tensor in tensors}
        old = {_name_and_slice(path, names): parameter for path, parameter in module.named_parameters()}
        trained = {name for (name, _), parameter in old.items() if parameter.requires_grad}
        if not trained:
            raise UsageError("every parameter of the model is frozen; set requires_grad on those to train")

        zero = zero if mesh.dp.size > 1 else min(zero, 1)
        least: float = 0 if zero == 3 else BUCKET_ELEMENTS["cpu" if mesh.device.type == "cpu" else "cuda"]
        if zero < 2 and (mesh.dp.size == 1 or (mesh.dp.shares_memory and mesh.device.type == "cpu")):
            least = math.inf  # nothing is sent, so there is nothing to overlap
        # The blocks are found now, since under ZeRO-3 their parameters are about to be empty.
        blocks, buckets = blocks_of(module), assign_buckets(module, tensors, least)

        def lay_out(chosen: set[str], dtype: torch.dtype, trainable: bool = False) -> Weights:
            own = [tensor for tensor in tensors if tensor.name in chosen and 0 not in tensor.full_shape]
            bucket_of = [buckets[tensor.name] for tensor in own] if trainable or zero == 3 else []
            return Weights(
                mesh, Partition(own, mesh.dp.size, mesh.tp.size, zero, bucket_of), dtype, trainable
            )

        self.module, self.mesh = module, mesh
        packed = {name for (name, _), parameter in old.items() if parameter.dtype == torch.uint8}
        self.weights, self.frozen = lay_out(trained, dtype, True), lay_out(names - trained - packed, dtype)
        self.packed = lay_out(packed, torch.uint8)  # the frozen matrices that are in 4 bits
        every = (self.weights, self.frozen, self.packed)
        new = {
            id(old[part.shard.name, part.shard.slice]): parameter
            for weights in every
            for part, parameter in zip(weights.partition.computed(mesh.rank), weights.parameters, strict=True)
        }
        for owner in module.modules():  # by identity, so that tied parameters stay tied
            for name, parameter in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
                if id(parameter) not in new:
                    new[id(parameter)] = nn.Parameter(self.weights.working.new_empty(parameter.shape), False)
                setattr(owner, name, new[id(parameter)])
        self._gatherer = BlockGatherer(blocks, every) if zero == 3 else None
        self.reference: Weights | None = None

    @property
    def gathers_blocks(self) -> bool:
        return self._gatherer is not None

    def add_reference(self) -> None:
        """Collective: make room for a second set of the trained weights, sharded alike. The frozen ones serve both."""
        self.reference = Weights(self.mesh, self.weights.partition, self.weights.working.dtype)

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        """Within the block the module computes with that second set, which must get no gradients."""
        assert self.reference
        self._swap(self.weights, self.reference)
        try:
            yield
        finally:
            self._swap(self.reference, self.weights)

    def _swap(self, old: Weights, new: Weights) -> None:
        replacements = dict(zip(map(id, old.parameters), new.parameters, strict=True))
        for owner in self.module.modules():
            for name, parameter in owner._parameters.items():
                owner._parameters[name] = replacements.get(id(parameter), parameter)
        if self._gatherer:
            self._gatherer.weights = [new if each is old else each for each in self._gatherer.weights]

    def fill(self, full: Callable[[Shard], Tensor]) -> None:
        """Collective: set all weights, frozen ones too, from whole tensors that are made one at a time."""
        self.weights.fill(full)
        self.fill_frozen(full)

    def fill_frozen(self, full: Callable[[Shard], Tensor]) -> None:
        """Collective: set only the frozen ones."""
        self.frozen.fill(full)
        self.packed.fill(full)

    def one_pass(
        self, close_buckets: Callable[[int], None] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Collective: must surround each use of the module. See `BlockGatherer.one_pass`."""
        return self._gatherer.one_pass(close_buckets) if self._gatherer else contextlib.nullcontext()


def embeddings_of(module: nn.Module, vocab_size: int | None = None) -> set[str]:
    """The names of a module's embedding tables and of its output head, which Muon leaves to AdamW.

    The head is the last linear layer that has an output for each token, unless it widens the input of the next.
    The default `vocab_size` is the largest table's.
    """
    tables = [each for each in module.modules() if isinstance(each, nn.Embedding)]
    layers = [each for each in module.modules() if isinstance(each, nn.Linear)]
    tokens = vocab_size or max((table.num_embeddings for table in tables), default=0)
    hidden = {
        layer
        for layer, after in itertools.pairwise(layers)
        if after.in_features == tokens != layer.in_features
    }
    heads = [layer for layer in layers if layer.out_features == tokens and layer not in hidden]
    weights = {id(owner._parameters.get("weight")) for owner in (*tables, *heads[-1:])}
    return {name for name, each in module.named_parameters(remove_duplicate=False) if id(each) in weights}
