"""CUDA's streams, graphs and generators, acted out on CPU tensors. They fail where the real ones would.

- A graph replays its operations on the addresses that it captured, so it misses new tensors and faults on freed ones.
- A capture may neither read a value back nor upload one, and must end with all its streams joined.
- A stream may touch memory that another has written, or write what another has read, only after waiting for it.
"""

import contextlib
import weakref
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from samestep.engine import engine
from samestep.mesh import hardware

READS_BACK = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__", "nonzero"}
RealGenerator = torch.Generator


class CudaError(RuntimeError):
    pass


class Address(NamedTuple):
    """Where a tensor lay. It does not keep the memory alive."""

    storage: weakref.ref
    dtype: torch.dtype
    geometry: tuple

    def tensor(self):
        if (storage := self.storage()) is None:
            raise CudaError("a graph used memory that has been freed")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.geometry)


def address_of(tensor):
    geometry = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return Address(weakref.ref(tensor.untyped_storage()), tensor.dtype, geometry)


def with_each(kind, function, tree):
    """`tree_map_only`, which would take an `Address` apart."""
    return tree_map_only(kind, function, tree, is_leaf=lambda node: isinstance(node, Address))


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.numel()]


class Stream:
    """`clock` says how many operations of each stream are known to precede this one's next."""

    def __init__(self):
        self.clock = Counter()

    def wait_stream(self, other):
        self.clock |= other.clock


class Generator:
    """A handle to a state, which several handles may share."""

    def __init__(self, state=None):
        self.state = state or RealGenerator()
        self.initial_seed = lambda: self.state.initial_seed()

    def manual_seed(self, seed):
        self.state.manual_seed(seed)

    def get_offset(self):
        return int(
            not torch.equal(
                self.state.get_state(), RealGenerator().manual_seed(self.initial_seed()).get_state()
            )
        )

    def graphsafe_get_state(self):
        return Generator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state


class Graph:
    def __init__(self, gpu):
        self.gpu, self.generators = gpu, [gpu.generator.state]
        self.tape, self.pool, self.streams, self.before = [], [], set(), {}

    def register_generator_state(self, generator):
        self.generators.append(generator.state)

    def replay(self):
        self.gpu.replays += 1
        for launch, *recorded in self.tape:
            with _disable_current_modes():
                inputs, outputs, written = with_each(Address, Address.tensor, recorded)
                self.gpu.touch(tensors_in(inputs), tensors_in((outputs, written)))
                for kept, new in zip(
                    tensors_in(outputs), tensors_in(launch(*inputs[0], **inputs[1])), strict=True
                ):
                    kept.copy_(new)


class Gpu(TorchDispatchMode):
    """While it is entered, every operation counts as the GPU's."""

    def __init__(self):
        super().__init__()
        self.stream, self.generator, self.capture = Stream(), Generator(), None
        self.accesses = weakref.WeakKeyDictionary()  # storage -> {(stream, bytes, is a write): its time}
        self.replays, self.streams_used = 0, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, launch = kwargs or {}, op
        if self.capture and op is torch.ops.aten.lift_fresh.default:
            raise CudaError("a capture uploaded a tensor from the host")
        if self.capture and op.overloadpacket in (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero):
            raise CudaError("a capture read a value back to the host")
        if op.is_view or op.overloadpacket is torch.ops.aten.set_:
            return op(*args, **kwargs)
        if op is torch.ops.aten.rand.default:
            state = self.generator.state
            if self.capture and state not in self.capture.generators:
                raise CudaError("a capture drew from a generator that is not registered")

            def launch(*args, **kwargs):
                return torch.ops.aten.rand.generator(*args, generator=state, **kwargs)

            if self.capture:
                self.capture.before.setdefault(state, state.get_state())
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        written = [
            given.get(each.name)
            for each in op._schema.arguments
            if each.alias_info and each.alias_info.is_write
        ]
        return self.launch(launch, args, kwargs, tensors_in(written))

    def launch(self, function, args, kwargs, written=None):
        """Run one kernel. Without `written`, it is found out from what changes."""
        inputs = tensors_in((args, kwargs))
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            earlier = {
                id(each): bytes_in(each.untyped_storage()).clone()
                for each in (inputs if written is None else written)
            }
            # A custom operator's own launches are part of this one.
            capture, self.capture = self.capture, None
            result = function(*args, **kwargs)
            self.capture = capture
            if written is None:
                written = [
                    each
                    for each in inputs
                    if not torch.equal(bytes_in(each.untyped_storage()), earlier[id(each)])
                ]
            self.touch(inputs, written + tensors_in(result))
            if capture:
                capture.streams.add(self.stream)
                capture.pool += [
                    each.untyped_storage()
                    for each in tensors_in(result)
                    if all(each is not x for x in written)
                ]
                for each in written:
                    capture.before.setdefault(each.untyped_storage(), earlier[id(each)])
                capture.tape.append(
                    (function, *with_each(Tensor, address_of, ((args, kwargs), result, written)))
                )
        return result

    def touch(self, read, written):
        stream = self.stream
        stream.clock[stream] += 1
        self.streams_used.add(stream)
        for tensor, writes in [(each, False) for each in read] + [(each, True) for each in written]:
            start, span = (
                tensor.data_ptr(),
                1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)),
            )
            stop, accesses = (
                start + span * tensor.element_size(),
                self.accesses.setdefault(tensor.untyped_storage(), {}),
            )
            for (other, first, last, wrote), time in accesses.items():
                if (writes or wrote) and first < stop and start < last and stream.clock[other] < time:
                    raise CudaError("two streams race for a tensor: a wait is missing")
            accesses[stream, start, stop, writes] = stream.clock[stream]

    @contextlib.contextmanager
    def on_stream(self, stream):
        earlier, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = earlier

    @contextlib.contextmanager
    def capturing(self, graph, stream, capture_error_mode):
        for each in self.streams_used:  # torch synchronizes the device first
            self.stream.wait_stream(each)
            stream.wait_stream(each)
        stream.clock[stream] += 1
        self.capture, began = graph, stream.clock[stream]
        try:
            with self.on_stream(stream), NoReadingBack():
                yield
        finally:
            self.capture = None
        if any(each.clock[stream] < began or stream.clock[each] < each.clock[each] for each in graph.streams):
            raise CudaError("a capture used a stream that did not fork from it, or was not joined")
        self.stream.wait_stream(stream)
        with _disable_current_modes():  # a capture computes nothing
            for changed, earlier in graph.before.items():
                if isinstance(changed, RealGenerator):
                    changed.set_state(earlier)
                else:
                    bytes_in(changed).copy_(earlier)
        graph.before.clear()


class NoReadingBack(TorchFunctionMode):
    """For the reads that a CPU tensor makes without an operator."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in READS_BACK:
            raise CudaError("a capture read a value back to the host")
        return function(*args, **kwargs or {})


def bytes_in(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


@contextlib.contextmanager
def standing_in(monkeypatch):
    """Give the CPU graphs and streams, and yield the `Gpu` that plays them."""
    from triton.runtime.interpreter import InterpretedFunction

    gpu, interpret = Gpu(), InterpretedFunction.run
    stand_ins = {
        "Stream": Stream,
        "stream": gpu.on_stream,
        "current_stream": lambda: gpu.stream,
        "CUDAGraph": lambda: Graph(gpu),
        "graph": gpu.capturing,
    }
    with monkeypatch.context() as patch, gpu:
        for name, stand_in in stand_ins.items():
            patch.setattr(torch.cuda, name, stand_in)
        patch.setattr(InterpretedFunction, "run", lambda *args, **kwargs: gpu.launch(interpret, args, kwargs))
        patch.setattr(hardware, "generator", lambda device: gpu.generator)
        patch.setattr(hardware, "new_generator", lambda device: Generator())
        patch.setattr(engine, "can_capture", lambda device: True)
        yield gpu
