"""Every flag of `samestep train`, and its role.

A flag has the `ROLE` of its section, unless its field names another:

    fixed     in the recipe for good: the model's shape, its tokens, the objective and the optimizer's kind
    recipe    changes the bits, so only a branch may change it
    files     says where the corpus is and how to read it; the recipe has a fingerprint of the ids instead
    platform  may change the bits, and is recorded, but may change at a resume
    layout    who does the work; never changes a bit
    output    what is shown and saved; never changes a bit
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from samestep.config.length import parse_tokens
from samestep.config.objective import ObjectiveConfig
from samestep.data.config import DataConfig
from samestep.errors import UsageError, require
from samestep.models.config import ModelConfig
from samestep.models.kinds import OWN_SECTIONS, RULES, implied_kind
from samestep.optim.config import OptimConfig

Settings = dict[str, Any]  # flags by their underscore names, which are unique across sections


@dataclass(frozen=True)
class StepConfig:
    """How a step is cut. Part of the recipe."""

    ROLE = "recipe"

    steps: int = 1000
    """Optimizer steps in the whole run. Default: 1000; for conversations, DPO and GRPO, as many as make 3
    epochs."""
    tokens: str | None = None
    """In place of --steps: train on this many tokens, such as 2.5B or 1e9."""
    epochs: float | None = None
    """In place of --steps: go through the training data this many times."""
    skip_steps: tuple[int, ...] = ()
    """Leave these steps out. Every other step keeps its rows and its learning rate."""
    batch: int = 32
    """Sequences, pairs or prompts in a step over all ranks, before --accum-steps. Default: 32; 8 for
    conversations, DPO and GRPO."""
    accum_steps: int = 1
    """Multiplies --batch. Only the product matters."""
    micro_batch: int | None = None
    """Sequences computed together; ranks share out the micro-batches. Default: from the batch and the model; 1 for
    conversations on a CPU."""
    slices: int | None = None
    """Pieces that heads, feed-forward columns and the vocabulary are computed in. Default: --tp."""
    seed: int = 0
    """Decides the initial weights, the order of the data and all noise."""
    rule: Literal[RULES] = RULES[0]  # type: ignore[valid-type]
    """How gradients are made. Every rule but the first brings its own kind of model."""

    def __post_init__(self) -> None:
        counts = ("steps", "batch", "accum_steps", "micro_batch", "slices")
        require(self, counts, lambda value: 1 <= value < 1 << 40, "at least 1 and below 2**40")
        if self.sequences > 1 << 24:
            raise UsageError(f"--batch × --accum-steps must be at most 2**24, not {self.sequences}")
        require(self, ("epochs",), lambda value: 0 < value <= 1e9, "above 0 and at most 1e9")
        require(self, ("skip_steps",), lambda steps: min(steps, default=1) >= 1, "steps from 1 on")
        if self.tokens is not None:
            parse_tokens(self.tokens)
        require(self, ("seed",), lambda value: abs(value) < 1 << 63, "a 64-bit number")

    @property
    def sequences(self) -> int:
        return self.batch * self.accum_steps


@dataclass(frozen=True)
class KernelConfig:
    """The arithmetic. Each of these may change the bits, except under --ops portable."""

    ROLE = "recipe"

    ops: Literal["tuned", "reference", "portable"] | None = None
    """tuned is fast, reference is plain PyTorch, and portable has the same bits on any hardware. Default: tuned."""
    bf16: bool | None = None
    """Compute in bf16, with fp32 master weights. Default: where the hardware has it."""
    flash: bool | None = None
    """Fused attention. Default: where it is faster for the device and the shape."""
    compile: bool | None = None
    """Compile the blocks with torch.compile. Default: on a GPU, but not for conversations."""
    threads: int = field(default=1, metadata={"role": "platform"})
    """Threads in each rank. Use cores by adding ranks instead."""
    device: Literal["auto", "cpu", "cuda"] = field(default="auto", metadata={"role": "platform"})
    """auto takes the GPUs if there are any."""

    def __post_init__(self) -> None:
        require(self, ("threads",), lambda value: 1 <= value <= 1024, "from 1 to 1024")

    @property
    def portable(self) -> bool:
        return self.ops == "portable"


@dataclass(frozen=True)
class LayoutConfig:
    """Who does the work. None of these changes the bits."""

    ROLE = "layout"

    ranks: int | None = None
    """Processes in all. Default: one for each GPU or core that the step can keep busy."""
    tp: int = 1
    """Ranks that share out the slices of one model."""
    zero: Literal[0, 1, 2, 3] = 1
    """What the data-parallel ranks shard: 1 the optimizer's state, 2 also the gradients, 3 also the weights."""
    recompute: bool = False
    """Recompute each block in the backward pass, to save memory."""
    shared_memory: bool = True
    """On one host, exchange through shared memory instead of Gloo."""
    graphs: bool = True
    """On a GPU, replay the step as a CUDA graph, with small micro-batches side by side."""
    timeout: float = 600
    """Seconds to wait for a silent rank."""
    max_restarts: int = 0
    """Times to continue from the last checkpoint after a rank dies or hangs."""

    def __post_init__(self) -> None:
        require(self, ("ranks", "tp"), lambda value: 1 <= value <= 1 << 16, "at least 1 and at most 65,536")
        require(self, ("timeout",), lambda value: 0 < value <= 1e7, "above 0 and at most 1e7")
        require(self, ("max_restarts",), lambda value: value >= 0, "at least 0")


@dataclass(frozen=True)
class OutputConfig:
    """What is shown and saved. None of these changes the bits."""

    ROLE = "output"

    log_every: int | None = None
    """Steps between printed lines. metrics.jsonl has every step. Default: a twentieth of --steps."""
    eval_every: int = 250
    """Steps between validations; 0 for only the last."""
    eval_batches: int = 20
    """Batches in each validation, spread over the split; 0 for all of it. The last always takes all."""
    save_every: int | None = None
    """Steps between checkpoints; 0 for only the last. Default: every five minutes."""
    keep: int = 3
    """Checkpoints to keep."""
    keep_every: int = 0
    """Also save every this many steps, and keep those checkpoints for good."""
    ckpt: str | None = None
    """Folder or .safetensors file for the best model. Default: best/ in the run folder."""
    tensorboard: bool = False
    """Also log to TensorBoard, in the run folder."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""

    def __post_init__(self) -> None:
        cadences = ("log_every", "eval_every", "eval_batches", "save_every", "keep_every")
        require(self, cadences, lambda value: value >= 0, "at least 0")
        require(self, ("keep",), lambda value: value >= 1, "at least 1")


@dataclass(frozen=True)
class TrainConfig:
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    step: StepConfig = field(default_factory=StepConfig)
    tuning: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    update: OptimConfig = field(default_factory=OptimConfig)
    kernels: KernelConfig = field(default_factory=KernelConfig)
    layout: LayoutConfig = field(default_factory=LayoutConfig)
    output: OutputConfig = field(default_factory=OutputConfig)
    own: Mapping[str, Any] = field(default_factory=dict)  # the sections that kinds of model add, by name

    @staticmethod
    def of(settings: Mapping[str, Any]) -> "TrainConfig":
        sections = {
            section: cls(**{name: settings[name] for name in names_in(section) if name in settings})
            for section, cls in SECTIONS.items()
        }
        own = {section: sections.pop(section) for section in OWN_SECTIONS}
        return TrainConfig(**sections, own=own)

    @property
    def kind(self) -> str:
        return self.model.kind or implied_kind({"rule": self.step.rule, "model": self.model.model})

    def settings(self, *sections: str) -> Settings:
        """The flags of these sections, or of all."""
        return {
            name: getattr(self.own[section] if section in OWN_SECTIONS else getattr(self, section), name)
            for section in sections or SECTIONS
            for name in names_in(section)
        }


SECTIONS: dict[str, Any] = {each.name: each.type for each in fields(TrainConfig) if each.name != "own"}
SECTIONS |= OWN_SECTIONS
ROLES: dict[str, str] = {
    each.name: each.metadata.get("role", section.ROLE)
    for section in SECTIONS.values()
    for each in fields(section)
}


def with_role(*roles: str) -> list[str]:
    return [name for name, role in ROLES.items() if role in roles]


def names_in(section: str) -> list[str]:
    return [each.name for each in fields(SECTIONS[section])]
