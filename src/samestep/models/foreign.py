"""What it takes to train an `nn.Module` that samestep did not write: a user's, or one of `transformers`."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from samestep.data.micro_batches import IGNORE
from samestep.engine import noise
from samestep.engine.buffers import keep_statistics_in_fp32
from samestep.engine.module import blocks_of, embeddings_of
from samestep.errors import UsageError
from samestep.mesh.hardware import one_thread
from samestep.models.compiling import compile_method
from samestep.models.config import INHERITED, TransformerConfig
from samestep.models.lora import TOKEN_ROWS
from samestep.models.spec import Cache, FirstWeights, ModelSpec, Options, Settings
from samestep.ops.reference import Ops

# The flags that describe samestep's own transformer.
OWN_SHAPE = tuple(
    each.name for each in fields(TransformerConfig) if each.name not in ("vocab_size", "seq", *INHERITED)
)

# Logits that go through the softmax together. On a CPU they stay in cache.
CPU_LOGITS, GPU_LOGITS = 1 << 18, 1 << 27


class ForeignSpec(ModelSpec):
    """A plain module from ids to logits, trained by backpropagation. It gets everything but --tp."""

    unused: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("tp", "slices"), "only samestep's own transformer is sliced; use --zero 3 instead"),
        "flash": "it has its own attention",
    }
    fixed_flags: ClassVar[Settings] = {"tp": 1, "slices": 1, "flash": False}
    foreign = True

    def build(self, options: Options) -> tuple[nn.Module, FirstWeights]:
        model, first = super().build(options)
        keep_statistics_in_fp32(model)
        if options.recompute:
            for block in self._blocks(model, "--recompute"):
                block.forward = functools.partial(self._recomputed, model, block, block.forward)
        return model, first

    def _blocks(self, model: nn.Module, needed_by: str) -> list[Any]:
        """By their names in the skeleton, since a sharded module's parameters no longer show their sizes."""
        if not (blocks := blocks_of(self.skeleton)):
            raise UsageError(f"{needed_by} works block by block; keep the model's layers in an nn.ModuleList")
        return [model.get_submodule(name) for name, each in self.skeleton.named_modules() if each in blocks]

    def _recomputed(
        self, model: nn.Module, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        from torch.utils.checkpoint import checkpoint

        before = {name: buffer.clone() for name, buffer in stored_buffers(block).items()}

        @contextlib.contextmanager
        def second_time() -> Iterator[None]:
            """On copies of the buffers as the first pass found them, so that they move only once."""
            with self.precision(model), _with_buffers(block, before):
                yield

        def contexts() -> tuple[Any, Any]:
            return contextlib.nullcontext(), second_time()

        return checkpoint(
            functools.partial(forward, **kwargs), *args, use_reentrant=False, context_fn=contexts
        )

    def precision(self, model: nn.Module) -> contextlib.AbstractContextManager[Any]:
        """What the forward pass runs inside."""
        return contextlib.nullcontext()

    def compile(self, model: nn.Module, settings: Settings) -> None:
        for block in self._blocks(model, "--compile"):
            compile_method(block, "forward", Ops())

    def loss(self, model: nn.Module, ids: Tensor, targets: Tensor) -> Tensor:
        return summed_cross_entropy(self.logits(model, ids.contiguous()), targets)

    def extend(self, model: nn.Module, ids: Tensor, cache: Cache) -> Tensor:
        """With no cache of keys and values, each token reads the whole context again."""
        cache["ids"] = torch.cat([cache["ids"], ids], 1) if cache else ids
        return self.logits(model, cache["ids"])[:, -1]

    @functools.cached_property
    def _embeddings(self) -> set[str]:
        return embeddings_of(self.skeleton, self.vocab_size)

    def is_embedding(self, name: str) -> bool:
        return name.endswith(TOKEN_ROWS) or name in self._embeddings

    def adaptable_layers(self) -> list[str]:
        """Found by running the model on a few tokens, with weights of zero, and asking what reaches the logits.

        A vision tower is never called on text, some layers are used through their weight alone, and others only choose
        indices. An adapter would never change those, and would break a layer that returns more than its product.
        """
        names = super().adaptable_layers()
        model = self.network(Options())[0].eval()
        # Pages that are only read take no memory.
        zeros = torch.from_numpy(np.zeros(max(each.numel() for each in model.parameters()), np.float32))
        replace_parameters(model, lambda name, old: nn.Parameter(zeros[: old.numel()].view(old.shape), False))

        def kind(name: str) -> str:  # one expert stands for all, since a few tokens do not reach each
            return re.sub(r"\.\d+(?=\.|$)", ".N", name)

        stand_ins = {kind(name): torch.zeros((), requires_grad=True) for name in names}  # for the adapters

        def add_stand_in(name: str, layer: Any, inputs: tuple[Any, ...], output: Any) -> Any:
            sizes = sorted(each.shape[-1] for each in (*inputs[:1], output) if isinstance(each, Tensor))
            return output + stand_ins[kind(name)] if sizes == sorted(layer.weight.shape) else output

        for name in names:
            model.get_submodule(name).register_forward_hook(functools.partial(add_stand_in, name))
        with torch.enable_grad(), one_thread(), seeded(0):
            logits = self.logits(model, torch.zeros((1, self.probe_length), dtype=torch.long))
            if logits.requires_grad:
                self.backward(logits.sum())
        return [name for name in names if stand_ins[kind(name)].grad is not None]

    @property
    def probe_length(self) -> int:
        """A user's module may take no other length than --seq."""
        return self.seq

    def activations(self, tokens: int, settings: Settings, device: str) -> int:
        """A guess: each linear layer keeps its input and its output."""
        parameters = self.dense.skeleton.named_parameters()
        matrices = [each for name, each in parameters if each.ndim == 2 and not self.is_embedding(name)]
        kept = sum(sum(matrix.shape) for matrix in matrices)
        return tokens * (kept // 8 if settings.get("recompute") else kept) + super().activations(
            tokens, settings, device
        )


class _CrossEntropy(torch.autograd.Function):
    """Takes the gradient in the forward pass, a few rows at a time: torch's makes three fp32 copies of all logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        rows = max(1, (CPU_LOGITS if logits.is_cpu else GPU_LOGITS) // logits.shape[1])
        ctx.grad, losses = torch.empty_like(logits), []
        for some, wanted, grad in zip(
            *(each.split(rows) for each in (logits, targets, ctx.grad)), strict=True
        ):
            place, counted = (
                (torch.arange(len(some), device=some.device), wanted.clamp(min=0)),
                wanted != IGNORE,
            )
            logs = some.float().log_softmax(1)
            losses.append(torch.where(counted, -logs[place], 0))
            chances = logs.exp_()
            chances[place] -= 1
            torch.mul(chances, counted[:, None], out=grad)
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None]:
        grad, ctx.grad = ctx.grad, None
        return grad.mul_(scale), None


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Of [rows, length, vocab] logits, over the targets that count."""
    return _CrossEntropy.apply(logits.flatten(0, 1), targets.flatten())


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that a `state_dict` holds."""
    return {
        f"{prefix}.{key}".lstrip("."): buffer
        for prefix, module in model.named_modules(remove_duplicate=False)
        for key, buffer in module._buffers.items()
        if buffer is not None and key not in module._non_persistent_buffers_set
    }


@contextlib.contextmanager
def _with_buffers(model: nn.Module, others: Mapping[str, Tensor]) -> Iterator[None]:
    """Within the block, the model has these tensors in place of its buffers of the same names."""

    def assign(buffers: Mapping[str, Tensor]) -> None:
        for name, buffer in buffers.items():
            owner, _, key = name.rpartition(".")
            model.get_submodule(owner)._buffers[key] = buffer

    own = stored_buffers(model)
    assign(others)
    try:
        yield
    finally:
        assign(own)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """As after `torch.manual_seed(seed)`, with NumPy and `random` seeded too. All three are restored after."""
    with noise.undisturbed(noise.CPU):
        noise.seed(noise.CPU, seed, "init")
        torch.default_generator.manual_seed(seed)
        yield


class _SkipFills(TorchFunctionMode):
    """Filling a meta tensor does nothing, but it imports the compiler, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target: Any = args[0] if args else (kwargs or {}).get("tensor")
        fills = getattr(func, "__name__", "").endswith(("normal_", "uniform_"))
        return target if fills and target.is_meta else func(*args, **kwargs or {})


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Modules made inside get parameters without memory, and real buffers, such as rotary tables."""
    twins = WeakIdKeyDictionary()  # so that a tensor given to two modules stays one

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else twins.setdefault(parameter, meta_twin(parameter))

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), _SkipFills():
        yield


def meta_twin(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty(parameter.shape, device="meta"), parameter.requires_grad)


def replace_parameters(model: nn.Module, make: Callable[[str, nn.Parameter], nn.Parameter]) -> None:
    """Put `make(name, parameter)` in each parameter's place. Tied ones stay tied."""
    made: dict[int, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if id(parameter) not in made:
            made[id(parameter)] = make(name, parameter)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, made[id(parameter)])


def tied_names(model: nn.Module, with_buffers: bool = False) -> dict[str, str]:
    """Each further name of a tied tensor -> the first, under which it is stored."""
    every: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    if with_buffers:
        every |= stored_buffers(model)
    first = {id(tensor): name for name, tensor in reversed(every.items())}
    return {name: first[id(tensor)] for name, tensor in every.items() if name != first[id(tensor)]}
