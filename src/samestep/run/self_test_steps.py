"""A GPU's self-test: a few steps of a small model, against `reference` and against themselves.

`python -m samestep.run.self_test_steps FLAGS DEVICE` prints what failed and exits 1, or exits 0. FLAGS is JSON.
"""

import json
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from samestep.config.flags import Settings
from samestep.config.request import Request
from samestep.mesh import hardware
from samestep.mesh.mesh import Mesh
from samestep.ops.portable import PortableOps
from samestep.run.job import prepare_process
from samestep.run.plan import resolve_run
from samestep.run.self_test import OUT_OF_MEMORY
from samestep.run.trainer import Trainer

# Five micro-batches take every stream and one more turn. Rows are longer than a tile of attention.
RECIPE: Settings = {
    "heads": 2,
    "kv_heads": 1,
    "layers": 1,
    "ffn": 128,
    "seq": 128,
    "batch": 10,
    "micro_batch": 2,
}
RECIPE |= {"dropout": 0.1, "warmup": 0, "steps": 10, "ranks": 1, "val_tokens": 0}
STEPS = 3  # the update's graph runs as it is, is captured, and is replayed
# How far a tensor's gradient, and the weights' whole change, may be from the reference's in fp32, by --bf16.
GRADIENT_TOLERANCE, UPDATE_TOLERANCE = {True: 0.1, False: 0.002}, {True: 0.3, False: 0.05}


class Outcome(NamedTuple):
    gradients: dict[str, Tensor]  # of the first step
    change: Tensor  # of the flat weights over all steps
    figures: list[tuple[float, float]]  # each step's loss and gradient norm

    def has_bits_of(self, other: "Outcome") -> bool:
        same_gradients = all(map(torch.equal, self.gradients.values(), other.gradients.values()))
        return same_gradients and torch.equal(self.change, other.change) and self.figures == other.figures


def take_steps(flags: Settings, device: torch.device) -> Outcome:
    trainer = Trainer(resolve_run(Request(RECIPE | flags | {"device": device.type})), Mesh(device))
    trainer.start()
    first, flat = trainer.engine.weights.master.clone(), trainer.engine.gradient(1).gradient
    gradients = {
        part.shard.name: part.values(flat).to("cpu", copy=True)
        for part in trainer.engine.partition.updated(0)
    }
    rows = [result.row for result in trainer.replay(STEPS)]
    figures = [(row["loss"], row["grad_norm"]) for row in rows]
    return Outcome(gradients, (trainer.engine.weights.master - first).cpu(), figures)


def find_fault(path: Settings, device: torch.device) -> str | None:
    if path["ops"] == "portable":
        return _portable_fault(path, device)
    plain = take_steps(path | {"graphs": False}, device)
    if not plain.change.isfinite().all():
        return "the steps were not finite"
    if not take_steps(path | {"graphs": False}, device).has_bits_of(plain):
        return "the same steps gave other bits the second time"
    if path["graphs"] and not take_steps(path, device).has_bits_of(plain):
        return "steps gave other bits in a CUDA graph and on streams"
    expected = take_steps(
        path | {"ops": "reference", "compile": False, "bf16": False, "flash": False}, device
    )
    for name, gradient in expected.gradients.items():
        if not _near(plain.gradients[name], gradient, GRADIENT_TOLERANCE[path["bf16"]]):
            return f"the gradient of {name} is not the reference's"
    if not _near(plain.change, expected.change, UPDATE_TOLERANCE[path["bf16"]]):
        return "the update is not the reference's"
    return None


def _portable_fault(path: Settings, device: torch.device) -> str | None:
    """Portable's bits are the CPU's. Compiling a whole step would take minutes, so three operations stand for it."""
    eager = path | {"compile": False}
    if not take_steps(eager, device).has_bits_of(take_steps(eager, torch.device("cpu"))):
        return "--ops portable gave other bits than on the CPU"
    x, gain, weight = torch.randn(70, 96), torch.randn(96), torch.randn(80, 96)

    def layer(ops: PortableOps, where: torch.device | str) -> Tensor:
        return ops.swiglu(ops.linear(ops.rms_norm(x.to(where), gain.to(where), 1e-6), weight.to(where))).cpu()

    if path["compile"] and not torch.equal(layer(PortableOps(True), device), layer(PortableOps(), "cpu")):
        return "--ops portable, compiled, gave other bits than on the CPU"
    return None


def _near(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((found - expected).norm() <= tolerance * expected.norm())


def main(path: Settings, device: torch.device) -> int:
    try:
        prepare_process(device.type)
        hardware.pin(device, threads=1)
        fault = find_fault(path, device)
    except Exception as error:  # Triton, the compiler and CUDA each have kinds of their own
        if "out of memory" in str(error):
            return OUT_OF_MEMORY
        fault = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    print(fault or "")  # noqa: T201  (for the parent process)
    return int(fault is not None)


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1]), torch.device(sys.argv[2])))
