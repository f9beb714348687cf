"""A GPU's default step, in graphs and on streams, against stand-ins that fail as CUDA would."""

import pytest
import torch
from gpu_stand_ins import CudaError, Stream, standing_in
from gpus import cuda_ops

from samestep.config.request import Request
from samestep.engine.graphs import Graph, GraphedMicroBatches
from samestep.mesh.mesh import Mesh
from samestep.ops.reference import Ops
from samestep.run import assemble
from samestep.run.plan import resolve_run
from samestep.run.trainer import Trainer

# Five micro-batches fill the four streams, and leave one over.
RECIPE = {
    "dim": 16,
    "heads": 1,
    "layers": 1,
    "ffn": 16,
    "seq": 4,
    "batch": 5,
    "micro_batch": 1,
    "dropout": 0.1,
}
RECIPE |= {"bf16": False, "compile": False, "warmup": 0, "steps": 3, "tokenizer": "char"}


@pytest.fixture
def take_steps(monkeypatch, tmp_path):
    (tmp_path / "text").write_text("abcacbbca" * 20)

    def take_steps(quick=True, **flags):
        """The weights after three steps, and the stand-in GPU. `quick` spares the slow interpreter the network."""
        ops = cuda_ops()
        monkeypatch.setattr(ops, "compile", lambda function, **options: function)
        for name in ("embedding", "attention", "cross_entropy") if quick else ():
            monkeypatch.setattr(ops, name, getattr(Ops(), name))
        monkeypatch.setattr(assemble, "ops_of", lambda spec: ops)
        spec = resolve_run(Request({"corpus": (str(tmp_path / "text"),), **RECIPE, **flags}))
        # These tables are made on the host, which the stand-ins could not tell from a stream.
        ops.rotary(0, RECIPE["seq"], RECIPE["dim"], 1e4, torch.zeros(1))
        with standing_in(monkeypatch) as gpu:
            trainer = Trainer(spec, Mesh())
            trainer.start()
            losses = [trainer.step().row["loss"] for _ in range(3)]
        return (losses, trainer.engine.weights.master.tolist()), gpu

    return take_steps


@pytest.mark.parametrize(
    "flags",
    [{"quick": False, "batch": 2}, {"optimizer": "muon", "recompute": True}, {"optimizer": "lamb"}],
    ids=str,
)
def test_graphs_and_streams_change_no_bit(take_steps, flags):
    graphed, gpu = take_steps(**flags)
    assert gpu.replays == 4  # two graphs, twice
    # The main stream, each graph's, and one for each micro-batch that runs side by side.
    assert len(gpu.streams_used) == 3 + min(4, (RECIPE | flags)["batch"])
    assert graphed == take_steps(graphs=False, **flags)[0]


def test_a_batch_at_a_new_address_is_found(take_steps, monkeypatch):
    load = GraphedMicroBatches.load

    def load_anew(self, index, batch, seed):
        self._batches.pop(index, None)
        return load(self, index, batch, seed)

    monkeypatch.setattr(GraphedMicroBatches, "load", load_anew)
    with pytest.raises(CudaError, match="freed"):
        take_steps()


def test_a_read_back_is_found(take_steps, monkeypatch):
    monkeypatch.setattr(type(cuda_ops()), "root_of_sum", Ops.root_of_sum)
    with pytest.raises(CudaError, match="read a value back"):
        take_steps()


@pytest.mark.parametrize("missing", [0, 1, 5, 9], ids=["graph", "fork", "join", "after the graph"])
def test_each_missing_wait_is_found(take_steps, monkeypatch, missing):
    wait, calls = Stream.wait_stream, iter(range(10**6))
    monkeypatch.setattr(Stream, "wait_stream", lambda *streams: next(calls) == missing or wait(*streams))
    with pytest.raises(CudaError, match="a wait is missing"):
        take_steps()


def test_a_replay_runs_no_python_and_misses_a_new_tensor(monkeypatch):
    with standing_in(monkeypatch):
        inputs = [torch.ones(2)]
        double = Graph(lambda: inputs[-1] * 2)
        double(), double()
        inputs[0].fill_(2)
        inputs.append(torch.zeros(2))
        assert double().tolist() == [4, 4]
