"""Whatever loads weights checks them, and says how far their run had come."""

import shutil
import weakref

import pytest
import torch
from helpers import TINY, command, train
from safetensors.torch import load_file, save_file

from samestep.checkpoint import manifest, store
from samestep.checkpoint.model_file import weights_sha256, write_weights
from samestep.checkpoint.saved import open_model
from samestep.checkpoint.tensor_file import DTYPES, TensorFile, bytes_of
from samestep.hf.export import Form, export


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place(data)] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("place", [lambda data: -5, lambda data: data.index(b"10000.0") + 1])
def test_a_damaged_model_is_refused_by_whatever_loads_it(tmp_path, run, corpus, place):
    best = shutil.copytree(run.folder / "best", tmp_path / "best")
    flip(best / "model.safetensors", place)
    for arguments in (
        ["sample", best],
        ["export", best, "hf"],
        ["eval", best, corpus],
        ["train", "--init", best],
    ):
        result = command(arguments, cwd=tmp_path)
        assert result.status == 2 and "is damaged" in result.err
    assert list(tmp_path.iterdir()) == [best]


def test_a_damaged_export_is_refused(tmp_path, run):
    export(open_model(run.folder), tmp_path, Form())
    flip(tmp_path / "model.safetensors", lambda data: -5)
    result = command("sample", tmp_path)
    assert result.status == 2 and "is damaged" in result.err


def test_an_unfinished_run_is_called_so(tmp_path, corpus, run):
    train(tmp_path / "run", corpus, TINY, "--ranks 1 --stop-after 2")
    for result in (command("export run hf", cwd=tmp_path), command("sample run", cwd=tmp_path)):
        assert result.status == 0 and "step 2 of 6" in result.err and "unfinished" in result.err
    assert "unfinished" not in command("sample", run.folder).err


def test_the_library_reads_what_we_write_and_we_what_it_writes(tmp_path):
    tensors = {name: (torch.arange(15) % 3).view(3, 5).to(dtype) for name, dtype in DTYPES.items()}
    tensors |= {"empty": torch.zeros(0, 2), "scalar": torch.tensor(2.0), "é": torch.eye(3).T[:2]}
    store.write_tensors(tensors, tmp_path / "ours")
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, tmp_path / "theirs")
    theirs, ours = TensorFile(tmp_path / "theirs"), load_file(tmp_path / "ours")
    for name, tensor in tensors.items():
        for read in (ours[name], theirs.tensor(name)):
            assert (read.dtype, read.shape, bytes_of(read)) == (tensor.dtype, tensor.shape, bytes_of(tensor))
    (tmp_path / "ours").replace(tmp_path / "theirs")
    with pytest.raises(OSError, match="changed while"):
        theirs.tensor("F32")


def test_weights_are_written_one_tensor_at_a_time(tmp_path):
    made = []

    def tensors():
        for name in "abcde":
            assert sum(each() is not None for each in made) <= 1
            tensor = torch.full((4,), float(len(made)))
            made.append(weakref.ref(tensor))
            yield name, tensor

    sha256 = write_weights(
        tmp_path / "m", dict.fromkeys("abcde", (4,)), tensors(), lambda sha256: {"h": sha256}
    )
    assert sha256 == weights_sha256(sorted(load_file(tmp_path / "m").items()))
    assert TensorFile(tmp_path / "m").metadata == {"h": sha256}


def test_an_export_reads_each_header_once(tmp_path, run, monkeypatch):
    saved, opened = open_model(run.folder), []
    monkeypatch.setattr(manifest, "TensorFile", lambda path: opened.append(path) or TensorFile(path))
    export(saved, tmp_path, Form())
    assert len(opened) == 1 and saved.manifest.index() is saved.manifest.index()
