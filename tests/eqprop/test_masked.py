"""The solvers as they run on a GPU: fixed shapes, masks and graphs. Without a GPU, the CPU stands in."""

import pytest
import torch
from eqprop.support import MODERN, error, flat_gradient, make_batch, make_model, run
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from samestep.config.flags import TrainConfig
from samestep.config.resolve import resolve
from samestep.eqprop import loop
from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.spec import EquilibriumSpec
from samestep.eqprop.transformer.objective import TransformerObjective
from samestep.mesh import hardware
from samestep.objectives.choose import choose_objective

CASES = [
    {},
    {"warm_start": False},
    {"holo": 4},
    {"free_iters": 12, "nudge_iters": 6},
    {"solver": "euler", "t1": 20},
]


class Recorded(TorchDispatchMode):
    """Like a CUDA graph: after the first call no Python runs, only the same operations on the same buffers."""

    def __init__(self, function):
        super().__init__()
        self.function, self.tape = function, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not any(name in str(op) for name in ("item", "_local_scalar", "nonzero")), (
            "the host would wait"
        )
        result = op(*args, **kwargs or {})
        self.tape.append((op, args, kwargs or {}, result))
        return result

    def __call__(self):
        if not self.tape:
            with self:
                return self.function()
        fresh = {}
        for op, args, kwargs, recorded in self.tape:
            args, kwargs = tree_map(lambda each: fresh.get(id(each), each), (args, kwargs))
            tree_map(lambda old, new: fresh.update({id(old): new}), recorded, op(*args, **kwargs))


@pytest.fixture
def masked(monkeypatch):
    monkeypatch.setattr(loop, "masks", lambda tensor: True)
    monkeypatch.setattr(loop, "Graph", Recorded)


@pytest.mark.parametrize("knobs", CASES, ids=str)
def test_masking_rows_is_dropping_them(request, knobs):
    model, batch = make_model(), make_batch()
    dropped, dropped_sums = run(model, batch, **knobs)
    request.getfixturevalue("masked")
    found, sums = run(model, batch, **knobs)
    assert error(found, dropped) < 1e-10
    assert sums == pytest.approx(dropped_sums, rel=1e-8)


@pytest.mark.parametrize("rule", ["eqprop", "adjoint"])
def test_neither_old_graphs_nor_when_the_host_looks_change_a_bit(masked, monkeypatch, rule):
    model = make_model(dtype=torch.float32, strength=5.0, **MODERN)
    kept = TransformerObjective(model, rule, EqpropConfig(jacreg=0.0), 0)
    for step, rows in enumerate([4, 4, 3, 4], 1):
        batch = make_batch(rows, step=step)
        monkeypatch.setattr(loop, "LOOK_EVERY", 7)
        model.zero_grad()
        kept.gradients(batch)
        replayed = flat_gradient(model)
        monkeypatch.setattr(loop, "LOOK_EVERY", 1)
        assert torch.equal(run(model, batch, rule)[0], replayed)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.sub_(parameter.grad.sign(), alpha=0.01)


@pytest.mark.parametrize(
    ("flags", "captured"), [({}, False), ({"ops": "tuned"}, True), ({"ops": "tuned", "graphs": False}, False)]
)
def test_a_gpu_takes_graphs_only_when_asked(masked, monkeypatch, flags, captured):
    monkeypatch.setattr(hardware, "device_type", lambda wanted: "cuda")
    monkeypatch.setattr("samestep.config.resolve.missing_compiler", lambda device: None)
    monkeypatch.setattr(hardware, "has_bf16", lambda device: True)
    graphs = []
    monkeypatch.setattr(loop, "Graph", lambda function: graphs.append(function) or function)
    settings = resolve(TrainConfig.of({"rule": "eqprop", **flags}), pytest.fail).settings()
    model = make_model()
    choose_objective(EquilibriumSpec(model.config), model, settings).gradients(make_batch())
    assert bool(graphs) == captured
