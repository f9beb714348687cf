"""Tell training frameworks which devices this run really has. None is imported unless the script does so."""

import functools
from types import ModuleType
from typing import Any

from samestep.check.inside.patch import Call, after_import, around
from samestep.check.record import Job

_LIGHTNING = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
}
_LAUNCHERS = ("auto", "ddp_spawn", "ddp_fork", "ddp_notebook")


def install(job: Job, flags: set[str]) -> None:
    for module, connector in _LIGHTNING.items():
        after_import(module, functools.partial(_lightning, job, flags, connector))
    for module in ("lightning.fabric.fabric", "lightning_fabric.fabric"):
        after_import(module, _launch_fabric)
    if "gpu" not in flags:
        after_import("transformers.training_args", _trainer_on_cpu)


def _lightning(job: Job, flags: set[str], connector: str, module: ModuleType) -> None:
    """Lightning refuses a `devices=` that is not the world size, and the single process's is 1."""

    @around("__init__", getattr(module, connector))
    def _(init: Call, self: object, **given: Any) -> None:
        if given.get("devices") != 1:  # a script that asks for one device is not distributed
            given.update(devices=job.ranks, num_nodes=1)
            flags.add("lightning")
        if given.get("strategy") in _LAUNCHERS and "lightning" in flags:
            given["strategy"] = (
                "ddp"  # the ranks exist already, and the single process must call the model alike
            )
        if "gpu" not in flags:
            given["accelerator"] = "cpu"
            if given.get("precision") in (16, "16", "16-mixed"):
                given["precision"] = "bf16-mixed"
        init(self, **given)


def _launch_fabric(module: ModuleType) -> None:
    """A script for `fabric run` leaves it to that command to launch."""

    @around("_validate_launched", module.Fabric)
    def _(validate: Call, fabric: Any) -> None:
        if not fabric._launched:
            fabric.launch()


def _trainer_on_cpu(module: ModuleType) -> None:
    @around("__post_init__", module.TrainingArguments)
    def _(validate: Call, arguments: Any) -> None:
        arguments.use_cpu, arguments.fp16, arguments.tf32, arguments.ddp_backend = True, False, None, None
        validate(arguments)
