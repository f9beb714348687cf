"""What can be shown about the GPU's step without a GPU."""

import pytest
import torch
from gpus import DEVICE, cuda_ops

from samestep.config.request import Request
from samestep.mesh.mesh import Mesh
from samestep.ops.reference import Ops
from samestep.run import assemble
from samestep.run.plan import resolve_run
from samestep.run.trainer import Trainer

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="tests/test_cuda.py runs the real thing")
SHAPE = {
    "dim": 16,
    "heads": 2,
    "layers": 1,
    "ffn": 16,
    "seq": 8,
    "batch": 5,
    "micro_batch": 2,
    "dropout": 0.1,
}
OPTIMIZERS = [{"optimizer": name, "momentum": 0.5} for name in ("adamw", "lamb", "muon", "sgd")]


def trainer_with(monkeypatch, ops, corpus, device, **flags):
    monkeypatch.setattr(ops, "compile", lambda function, **options: function)
    monkeypatch.setattr(assemble, "ops_of", lambda spec: ops)
    spec = resolve_run(Request({"corpus": (str(corpus),), "tokenizer": "char", **SHAPE, **flags}))
    trainer = Trainer(spec, Mesh(torch.device(device)))
    trainer.start()
    return trainer


@pytest.mark.parametrize("flags", [*OPTIMIZERS, {"slices": 2, "recompute": True}])
def test_a_step_reads_nothing_back(monkeypatch, corpus, flags):
    # Tensors on the meta device have no values, so any read raises.
    ops = cuda_ops()
    from triton.runtime.interpreter import InterpretedFunction

    monkeypatch.setattr(InterpretedFunction, "run", lambda *args, **options: None)
    assert trainer_with(monkeypatch, ops, corpus, "meta", bf16=True, **flags).engine.launch(1, 0.1).is_meta
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        trainer_with(monkeypatch, Ops(), corpus, "meta", bf16=True, **flags).engine.launch(1, 0.1)


@pytest.mark.parametrize("flags", OPTIMIZERS)
def test_steps_follow_the_reference_and_skip_on_the_device(monkeypatch, corpus, flags):
    ends = []
    for ops in (cuda_ops(), Ops()):
        trainer = trainer_with(
            monkeypatch, ops, corpus, "cpu", bf16=False, clip=0.5, batch=2, warmup=0, **flags
        )
        first = trainer.engine.weights.master.clone()
        poison = trainer.model.model.norm.weight.register_hook(lambda grad: grad * torch.nan)
        assert trainer.step().skipped and torch.equal(trainer.engine.weights.master, first)
        poison.remove()
        norms = [trainer.step().row["grad_norm"] for _ in range(2)]
        ends.append((norms, trainer.engine.weights.master - first))
    (norms, moved), (expected_norms, expected) = ends
    assert norms == pytest.approx(expected_norms, rel=1e-4)
    assert (moved - expected).norm() < 2e-3 * expected.norm()
