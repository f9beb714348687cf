"""A user's model, optimizers and schedulers in the checkpoint store."""

import json
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn

from samestep import files
from samestep.checkpoint import store
from samestep.checkpoint.manifest import MANIFEST, Manifest, complete
from samestep.checkpoint.session import CheckpointSession, Health, Warn, load_engine
from samestep.engine import noise
from samestep.engine.replicas import Replica, replicas_of_tensors, replicas_of_weights
from samestep.engine.tensors import digest
from samestep.errors import UsageError
from samestep.mesh.axis import Axis
from samestep.mesh.mesh import Mesh
from samestep.mesh.shard import Shard
from samestep.seeds import seed_of
from samestep.stepper.feed import Feed
from samestep.stepper.folder import FrozenWeights, lock_folder
from samestep.stepper.model import shapes_of, state_of, type_name
from samestep.stepper.packing import Packer, unpack
from samestep.stepper.sharding import Sharding
from samestep.upgrade import stepper as upgrade


def kinds_of(objects: Sequence[Any], model: nn.Module) -> list[str]:
    """The class names of things that can be saved beside this model."""
    own = set(map(id, model.parameters()))
    for each in objects:
        name = type(each).__name__
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise UsageError(
                f"a checkpoint holds objects with state_dict() and load_state_dict(), which {name} lacks. "
                "Give the optimizer and the scheduler themselves"
            )
        if isinstance(each, torch.optim.Optimizer) and any(
            id(parameter) not in own and parameter.grad is not None for parameter in _parameters(each)
        ):
            raise UsageError(
                f"{name} trains a parameter that is not in the Stepper's model. "
                "Put all that is trained in one module, such as a ModuleList"
            )
    return [type(each).__name__ for each in objects]


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Checkpoints:
    """Saves and resumes one run. Every rank must call each method.

    With `sharding`, each rank writes its own shards of the parameters and the optimizer. Rank 0 writes the rest.
    """

    def __init__(
        self, mesh: Mesh, model: nn.Module, feed: Feed, first: str, warn: Warn, sharding: Sharding | None
    ) -> None:
        """`first` is the hash of the first micro-batch."""
        self.mesh, self.model, self.feed, self.first, self.warn = mesh, model, feed, first, warn
        self.sharding, self.recipe = sharding, feed.order.recipe | (sharding.recipe if sharding else {})
        self._samples: str | None = None
        # These two matter on rank 0 only.
        self._last: dict[Path, tuple[int, str] | None] = {}  # what this run last resumed from or saved
        self._held: dict[Path, tuple[FileLock, FrozenWeights]] = {}

    def _session(self, folder: Path, keep: int = 1) -> CheckpointSession:
        self._samples = self._samples or self.feed.fingerprint(self.mesh.world)
        return CheckpointSession(
            store.Saver(folder, self.mesh.world, keep, retry="save again"),
            self.mesh,
            self.warn,
            if_strayed="Outside the Stepper's calls, every rank must change the model and the optimizer alike",
            if_diverged="Resume from one, with a lower learning rate",
        )

    def _shapes(self) -> dict[str, str]:
        return self.sharding.shapes if self.sharding else shapes_of(self.model)

    def save(self, folder: Path, step: int, objects: Sequence[Any], keep: int) -> None:
        world, packer, kinds = self.mesh.world, Packer(), kinds_of(objects, self.model)
        world.on_first(lambda: self._claim(folder, step))
        own = self.model.state_dict(keep_vars=True)
        if self.sharding:
            own = {name: value for name, value in own.items() if not isinstance(value, nn.Parameter)}
        states = {"weights": packer.pack(own, "")}
        for index, each in enumerate(objects):
            label = f"{index}:{kinds[index]}"
            states[label] = packer.pack(_whole_state(each, world), label)
        frozen = {
            name: packer.tensors.pop(name)
            for name, tensor in state_of(own).items()
            if isinstance(tensor, nn.Parameter) and not tensor.requires_grad and tensor.numel()
            if name in packer.tensors and not tensor.is_complex()
        }
        hashes = {name: digest([tensor]) for name, tensor in frozen.items()}
        place, session = folder.resolve(), self._session(folder, keep)
        world.on_first(lambda: self._held[place][1].write({hashes[name]: frozen[name] for name in frozen}))

        health = self._health(states, packer.tensors, hashes)
        library = {"version": upgrade.LIBRARY_VERSION, "data": self.first, "samples": self._samples}
        library |= {
            "shapes": self._shapes(),
            "objects": kinds,
            "states": [*states.values()],
            "frozen": hashes,
        }
        library["generators"] = packer.pack(noise.get_state(self.mesh.device), "generators")
        library["dtypes"] = {name: type_name(tensor) for name, tensor in packer.tensors.items()}
        shards = [Shard(name, tuple(tensor.shape)) for name, tensor in packer.tensors.items()]
        state: Any = {"weights": store.as_shards(packer.tensors) if world.index == 0 else []}
        if self.sharding:
            engine = self.sharding.engine
            sharded = engine.state(engine.partition.unique_shards(world.index))
            state = sharded | {"weights": state["weights"] + sharded["weights"]}
            shards, library["updates"] = shards + engine.partition.tensors, engine.update.counts
        session.save(
            step, state, shards, session.provenance(self.recipe) | {"library": library}, {}, lambda: health
        )
        if world.index == 0:
            self._last[place] = _identity(complete(folder)[0])
            self._held[place][1].remove_unused()

    def _health(self, states: dict[str, Any], tensors: dict[str, Tensor], hashes: dict[str, str]) -> Health:
        """`states` are packed, with `tensors` taken out of them. Of the frozen weights there are only `hashes`."""
        rank, replicas = self.mesh.rank, []
        if self.mesh.size > 1:
            plain = hashes | {f"the state of {label}": json.dumps(state) for label, state in states.items()}
            replicas = replicas_of_tensors(tensors, rank)
            replicas += [Replica(name, "whole", rank, seed_of(text)) for name, text in plain.items()]
            if self.sharding:
                replicas += replicas_of_weights(self.sharding.engine.weights)
        # bitsandbytes may keep 4-bit codes in a tensor of floats, where any pattern of bits occurs.
        numbers = [pair for pair in self.model.named_parameters() if not hasattr(pair[1], "quant_state")]
        spoilt = next((name for name, each in numbers if each.isnan().any()), None)
        return Health(replicas, spoilt)

    def _claim(self, folder: Path, step: int) -> None:
        """Lock the folder, and refuse it if it has checkpoints that this run does not descend from."""
        place, held = folder.resolve(), lock_folder(folder)
        if found := complete(folder):
            newest, ours = _identity(found[0]), self._last.get(place)
            # One that is older than ours is ours too: the user has removed the newest.
            if ours is None or newest[0] > step or (newest != ours and newest[0] >= ours[0]):
                raise UsageError(
                    f"{folder} holds another run's checkpoint, of step {newest[0]}. "
                    "Call resume() first to continue that run, or save in another folder"
                )
        if place not in self._held or self._held[place][0] is not held:
            self._held[place] = held, FrozenWeights(folder)

    def resume(self, folder: Path, objects: Sequence[Any], allow_changed_data: bool) -> int | None:
        """Load the newest intact checkpoint, if there is one, and return its step."""
        kinds = kinds_of(objects, self.model)
        manifest = self._session(folder).resume(
            lambda found: self._require_same_run(found, kinds, allow_changed_data)
        )
        if manifest:
            self.mesh.world.together(lambda: self._load(manifest, objects))
            if self.sharding:
                names = [tensor.name for tensor in self.sharding.engine.partition.tensors]
                updates = dict(zip(names, manifest["library"]["updates"], strict=True))
                load_engine(self.sharding.engine, manifest, updates)
        self._last[folder.resolve()] = _identity(manifest.path) if manifest else None
        return manifest["step"] if manifest else None

    def _require_same_run(self, manifest: Manifest, kinds: list[str], allow_changed_data: bool) -> None:
        if "library" not in manifest.contents:
            raise UsageError(f"{manifest.path} was written by `samestep train`; continue it with --resume")
        saved = upgrade.library(manifest["library"], manifest.path)
        before = {**manifest["recipe"], "what is saved beside the model": saved["objects"], **saved["shapes"]}
        now = {**self.recipe, "what is saved beside the model": kinds, **self._shapes()}
        require_same_recipe(before, now, manifest.path)
        if not allow_changed_data and (
            saved["data"] != self.first or saved["samples"] not in (None, self._samples)
        ):
            raise changed_data(manifest.path)

    def _load(self, manifest: Manifest, objects: Sequence[Any]) -> None:
        saved, device = upgrade.library(manifest["library"], manifest.path), self.mesh.device
        tensors = store.load_whole(
            manifest, {name: getattr(torch, dtype) for name, dtype in saved["dtypes"].items()}
        )
        current, stored = state_of(self.model), FrozenWeights(manifest.path.parent)
        for name, sha256 in saved["frozen"].items():
            tensors[name] = stored.read(name, sha256, current[name])
        weights: Any = OrderedDict(unpack(saved["states"][0], tensors, noise.CPU))
        # Without their versions, modules would take the state for that of an old torch, and convert it.
        weights._metadata = getattr(self.model.state_dict(), "_metadata", None)
        self._load_model(weights, manifest.path)
        for each, packed in zip(objects, saved["states"][1:], strict=True):
            state = unpack(packed, tensors, device)
            try:
                each.load_state_dict(state)
            except (ValueError, KeyError, RuntimeError) as error:
                raise UsageError(
                    f"the {type(each).__name__} in {manifest.path} does not fit this one ({error}). "
                    "Build it as the saved run did"
                ) from error
            if isinstance(each, torch.optim.Optimizer) and not hasattr(each, "consolidate_state_dict"):
                _undo_casts(each, state)
        noise.set_state(device, unpack(saved["generators"], tensors, device))

    def _load_model(self, weights: Mapping[str, Any], where: Path) -> None:
        """A module may save what it does not load, as a 4-bit layer does its scales. It must have that already."""
        missing, left = self.model.load_state_dict(weights, strict=False)
        if self.sharding:  # whose parameters are loaded apart
            missing = []
        now = self.model.state_dict() if left else {}
        if odd := [*missing, *(name for name in left if not _is_same(weights[name], now.get(name)))]:
            raise UsageError(
                f"cannot resume {where}: {odd[0]} is not what that run had, and the model cannot load it. "
                "Build the model as the saved run did, from the same frozen weights"
            )


def _is_same(saved: Any, now: Any) -> bool:
    if isinstance(saved, Tensor) and isinstance(now, Tensor):
        return digest([saved]) == digest([now])
    return type(saved) is type(now) and saved == now


def _identity(checkpoint: Path) -> tuple[int, str]:
    """A checkpoint's step, and the hash of its manifest."""
    manifest = checkpoint / MANIFEST
    return int(checkpoint.name.removeprefix("step-")), files.sha256_of(manifest) if manifest.exists() else ""


def _whole_state(stateful: Any, world: Axis) -> Any:
    """`state_dict()`, which torch's ZeroRedundancyOptimizer gives only where its shards were last collected."""
    if not hasattr(stateful, "consolidate_state_dict"):
        return stateful.state_dict()
    for rank in range(world.size):
        stateful.consolidate_state_dict(rank)
        if rank == world.index:
            state = stateful.state_dict()
    return state


def require_same_recipe(before: Mapping[str, Any], now: Mapping[str, Any], where: object) -> None:
    names = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    changes = [
        f"{name} was {before.get(name, 'absent')}, now {now.get(name, 'absent')}" for name in names[:5]
    ]
    if len(names) > 5:
        changes.append(f"and {len(names) - 5} more")
    if changes:
        raise UsageError(
            f"cannot resume {where} with another recipe: {'; '.join(changes)}. Undo that, or start a new run"
        )


def changed_data(where: object) -> UsageError:
    return UsageError(
        f"the data has changed since {where} was saved, so the run would part from a straight one. "
        "Restore the data, or pass allow_changed_data=True"
    )


def _undo_casts(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """torch loads all state in each parameter's type, which rounds such things as NAdam's fp32 product."""
    keys = chain.from_iterable(group["params"] for group in saved.get("param_groups", ()))
    for key, parameter in zip(keys, _parameters(optimizer), strict=False):
        for name, value in saved.get("state", {}).get(key, {}).items():
            loaded = optimizer.state[parameter].get(name)
            if isinstance(value, Tensor) and isinstance(loaded, Tensor):
                on_host = value.is_cpu and not value.dim() and name != "step"
                optimizer.state[parameter][name] = value if on_host else value.to(loaded.device)
