"""A user's model, optimizers and schedulers in the checkpoint store."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samestep import files
from samestep.checkpoint import store
from samestep.checkpoint.manifest import MANIFEST, Manifest, complete
from samestep.engine import noise
from samestep.errors import RunError, UsageError
from samestep.mesh import hardware
from samestep.mesh.axis import Axis
from samestep.mesh.mesh import Mesh
from samestep.mesh.shard import Shard
from samestep.stepper.folder import FrozenWeights, Lock, lock
from samestep.stepper.packing import Packer, unpack
from samestep.stepper.sharding import Sharding
from samestep.stepper.tensors import bytes_of, digest, first_difference, shapes_of, state_of, type_name
from samestep.version import __version__

# Of the manifest's "library". Version 1, which has no number, keeps frozen weights with the rest.
VERSION = 2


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
        self,
        mesh: Mesh,
        model: nn.Module,
        recipe: dict[str, Any],
        data: str,
        warn: Callable[[str], None],
        sharding: Sharding | None,
    ) -> None:
        self.mesh, self.model, self.recipe, self.data, self.warn = mesh, model, recipe, data, warn
        self.sharding = sharding
        # These two matter on rank 0 only.
        self._last: dict[Path, tuple[int, str] | None] = {}  # what this run last resumed from or saved
        self._held: dict[Path, tuple[Lock, FrozenWeights]] = {}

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
        self._require_alike(states, packer.tensors, hashes, step)
        place = folder.resolve()
        world.on_first(lambda: self._held[place][1].write({hashes[name]: frozen[name] for name in frozen}))

        library = {"version": VERSION, "data": self.data, "shapes": self._shapes(), "objects": kinds}
        library["generators"] = packer.pack(noise.get_state(self.mesh.device), "generators")
        self._write(
            folder, step, packer.tensors, library | {"states": [*states.values()], "frozen": hashes}, keep
        )
        if world.index == 0:
            self._last[place] = _identity(complete(folder)[0])
            self._held[place][1].remove_unused()

    def _write(
        self, folder: Path, step: int, tensors: dict[str, Tensor], library: dict[str, Any], keep: int
    ) -> None:
        library["dtypes"] = {name: type_name(tensor) for name, tensor in tensors.items()}
        shards = [Shard(name, tuple(tensor.shape)) for name, tensor in tensors.items()]
        mine = [shard for shard in shards if shard.numel and self.mesh.rank == 0]
        state: Any = {
            "weights": [(each, bytes_of(tensors[each.name]).view(tensors[each.name].dtype)) for each in mine]
        }
        if self.sharding:
            engine, sharded = self.sharding.engine, self.sharding.state()
            state = {**sharded, "weights": [*state["weights"], *sharded["weights"]]}
            shards, library["updates"] = shards + engine.partition.tensors, engine.update.counts
        facts = {"samestep": __version__, "recipe": self.recipe, "library": library}
        facts["platform"] = hardware.describe(self.mesh.device)
        try:
            store.Saver(folder, self.mesh.world, keep).begin(step, state, shards, facts, {}, background=False)
        except RunError as error:
            raise type(error)(str(error).replace("--resume", "resume()")) from error

    def _claim(self, folder: Path, step: int) -> None:
        """Lock the folder, and refuse it if it has checkpoints that this run does not descend from."""
        place, held = folder.resolve(), lock(folder)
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

    def _require_alike(
        self, states: dict[str, Any], tensors: dict[str, Tensor], known: dict[str, str], step: int
    ) -> None:
        """A checkpoint holds one copy of each number, so the copies must agree; and no weight may be NaN."""
        if self.mesh.size > 1:
            hashes = known | {name: digest([tensor]) for name, tensor in tensors.items()}
            for label, state in states.items():
                hashes[f"the state of {label}"] = hashlib.sha256(json.dumps(state).encode()).hexdigest()
            if odd := first_difference(self.mesh.world, hashes):
                raise RunError(
                    f"after {step} steps {odd[0]} differs between ranks 0 and {odd[1]}, so nothing was saved. "
                    "Outside the Stepper's calls, every rank must change the model and the optimizer alike"
                )
        for name, parameter in self.model.named_parameters():
            if parameter.isnan().any():
                raise RunError(
                    f"after {step} steps {name} holds NaN, so nothing was saved. Earlier checkpoints are intact"
                )

    def resume(self, folder: Path, objects: Sequence[Any]) -> int | None:
        """The step of the checkpoint that was loaded, if there was one."""
        kinds = kinds_of(objects, self.model)
        manifest = store.newest_intact(folder, self.mesh.world, self.warn)
        if manifest is not None:
            self._require_same_run(manifest, kinds)
            self.mesh.world.together(lambda: self._load(manifest, objects))
            if self.sharding:
                self.sharding.load(manifest)
        self._last[folder.resolve()] = _identity(manifest.path) if manifest else None
        return None if manifest is None else manifest["step"]

    def _require_same_run(self, manifest: Manifest, kinds: list[str]) -> None:
        if "library" not in manifest.contents:
            raise UsageError(f"{manifest.path} was written by `samestep train`; continue it with --resume")
        saved = manifest["library"]
        if saved.get("version", 1) > VERSION:
            raise UsageError(f"{manifest.path} was written by a newer samestep. Upgrade samestep")
        before = {**manifest["recipe"], "what is saved beside the model": saved["objects"], **saved["shapes"]}
        now = {**self.recipe, "what is saved beside the model": kinds, **self._shapes()}
        if changes := changes_between(before, now):
            raise UsageError(
                f"cannot resume {manifest.path} with another recipe: {changes}. Undo that, or use another folder"
            )
        if changes := "; ".join(
            hardware.platform_changes(manifest["platform"], hardware.describe(self.mesh.device))
        ):
            self.warn(f"the platform has changed ({changes}), so the bits may part from a straight run's")
        elif saved["data"] != self.data:
            self.warn(
                "the data has changed since the checkpoint, so the bits will part from a straight run's"
            )

    def _load(self, manifest: Manifest, objects: Sequence[Any]) -> None:
        saved, device = manifest["library"], self.mesh.device
        shards = {name: Shard(name, tuple(manifest["tensors"][name]["shape"])) for name in saved["dtypes"]}
        flats = {
            name: torch.empty(shard.numel, dtype=getattr(torch, saved["dtypes"][name]))
            for name, shard in shards.items()
        }
        store.load(manifest, {"weights": [(shards[name], flat) for name, flat in flats.items()]})
        tensors = {name: flat.view(shards[name].full_shape) for name, flat in flats.items()}
        current, stored = state_of(self.model), FrozenWeights(manifest.path.parent)
        for name, sha256 in saved.get("frozen", {}).items():
            tensors[name] = stored.read(name, sha256, current[name])
        weights: Any = OrderedDict(unpack(saved["states"][0], tensors, noise.CPU))
        # Without their versions, modules would take the state for that of an old torch, and convert it.
        weights._metadata = getattr(self.model.state_dict(), "_metadata", None)
        self.model.load_state_dict(weights, strict=not self.sharding)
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


def changes_between(before: dict[str, Any], now: dict[str, Any]) -> str:
    names = [name for name in before | now if before.get(name) != now.get(name)]
    listed = [f"{name} was {before.get(name, 'absent')}, now {now.get(name, 'absent')}" for name in names[:5]]
    return "; ".join(listed + [f"and {len(names) - 5} more"] * (len(names) > 5))


def _undo_casts(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """torch loads all state in each parameter's type, which rounds such things as NAdam's fp32 product."""
    keys = chain.from_iterable(group["params"] for group in saved.get("param_groups", ()))
    for key, parameter in zip(keys, _parameters(optimizer), strict=False):
        for name, value in saved.get("state", {}).get(key, {}).items():
            loaded = optimizer.state[parameter].get(name)
            if isinstance(value, Tensor) and isinstance(loaded, Tensor):
                on_host = value.is_cpu and not value.dim() and name != "step"
                optimizer.state[parameter][name] = value if on_host else value.to(loaded.device)
