"""The C++ kernels at every width of vector, under AddressSanitizer, on threads, and how they are built."""

import multiprocessing
import os
import shutil
import subprocess
import sys

import cpu_cases
import pytest
import torch
from helpers import TINY, command, on_two_then_three_ranks, train

from samestep.errors import UsageError
from samestep.mesh.axis import Axis
from samestep.mesh.slices import Slices
from samestep.mesh.tree import split_evenly
from samestep.ops import head
from samestep.ops.attention import Cache, Heads
from samestep.ops.cpu import CpuOps, library
from samestep.ops.portable import PortableOps
from samestep.ops.reference import Ops

# AVX-512's logic runs on any processor, in the compiler's own lowering of its vectors. -O1 builds sooner.
BUILDS = {
    "native": library.native_flags(),
    "generic": ("-DLANES=4", "-O1"),
    "16 lanes": ("-DLANES=16", "-O1"),
}


@pytest.fixture
def unloaded():
    library.kernels.cache_clear()
    yield
    library.kernels.cache_clear()


@pytest.mark.parametrize("build", BUILDS)
def test_each_kernel_is_right_and_ignores_its_neighbours(build, monkeypatch, unloaded):
    monkeypatch.setattr(library, "native_flags", lambda: BUILDS[build])
    for kernel in cpu_cases.KERNELS:
        assert len(cpu_cases.sweep(kernel)) == 24


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs GCC's sanitizer")
def test_under_address_sanitizer_and_with_the_same_bits_on_three_threads():
    runtime = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("libasan is not installed")
    variables = {
        "CXX": "g++",
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",  # or the sanitizer fails at an exception within torch
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    argv = [sys.executable, cpu_cases.__file__, "3", *library.native_flags(), "-O1", "-fsanitize=address"]
    done = subprocess.run(argv, env=os.environ | variables, capture_output=True, text=True)
    assert done.stdout == "passed\n", done.stderr[:3000]


@pytest.mark.parametrize("slices", [1, 3])
@pytest.mark.parametrize(("ops", "tolerance"), [(Ops(), 1e-5), (CpuOps(), 1e-5), (PortableOps(), 3e-3)])
def test_log_probs_in_chunks_and_slices_are_torchs(ops, tolerance, slices, monkeypatch):
    monkeypatch.setitem(head.CHUNK_ELEMENTS, "cpu", 500)
    torch.manual_seed(0)
    x, table = torch.randn(19, 8, requires_grad=True), torch.randn(101, 8, requires_grad=True)
    targets, direction = torch.tensor([0, -100, 100, *range(20, 100, 5)]), torch.randn(19)
    weights = [table[start:stop] for start, stop in split_evenly(101, slices)]
    ours = head.Head(ops, weights, 101, Slices(slices, Axis())).log_probs(x, targets, 0.7)
    exact = -torch.nn.functional.cross_entropy(x.double() @ table.double().T / 0.7, targets, reduction="none")
    found, wanted = ([each, *torch.autograd.grad(each, (x, table), direction)] for each in (ours, exact))
    for got, want in zip(found, wanted, strict=True):
        assert (got - want).norm() < tolerance * want.norm()


def test_what_is_not_finite_stays_so_and_what_is_ruled_out_has_no_chance():
    ops, x = CpuOps(), torch.ones(2, 3000)
    x[0, 2500] = torch.nan
    for dtype in (torch.float32, torch.bfloat16):
        rows, ones = x.to(dtype), torch.ones(3000, dtype=dtype)
        results = ops.rms_norm(rows, ones, 1e-6), ops.swiglu(rows), ops.linear(rows, ones[None])
        for result in (*results, ops.log_probs(rows, torch.tensor([0, 0]))[:, None]):
            assert result.isnan().any(1).tolist() == [True, False]
    x[0] = -torch.inf
    x[0, -2:] = 5
    assert ops.log_probs(x[:1], torch.tensor([2999])).exp().item() == pytest.approx(0.5)


def test_shapes_that_do_not_fit_are_errors_and_no_crash():
    ops, x, heads = CpuOps(), torch.ones(2, 12), Heads(1, 1, 4, 1e-6)
    for weight in (
        torch.ones(3, 13),
        torch.ones(0),
        torch.ones(3, 12).bfloat16(),
        torch.ones(3, 12, device="meta"),
    ):
        with pytest.raises(RuntimeError, match="expected"):
            ops.linear(x, weight)
    with pytest.raises(RuntimeError, match="expected"):
        ops.rms_norm(x, torch.ones(11), 1e-6)
    with pytest.raises(IndexError, match="outside a vocabulary"):
        ops.log_probs(x, torch.tensor([0, 12]))
    for slot, start in ((1, 0), (-1, 0), (0, 63), (0, -1)):
        cache = Cache(*torch.zeros(2, 1, 1, 64, 4), torch.tensor([slot]), torch.tensor([start]))
        with pytest.raises(IndexError, match="outside the key-value cache"):
            ops.attention(x, (), ops.rotary(0, 64, 4, 1e4, x), heads, cache)


@pytest.fixture
def counted_builds(tmp_path, monkeypatch):
    """Sources in a folder that takes no library, and a compiler that copies the real one and leaves a mark."""
    built = library.kernels()._name
    monkeypatch.setattr(library, "SOURCES", shutil.copytree(library.SOURCES, tmp_path / "csrc"))
    (tmp_path / "__pycache__").touch()
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f'#!/bin/sh\nfor out; do :; done\necho >> "$0.calls"; sleep 0.2; cp "{built}" "$out"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    return lambda: (tmp_path / "compiler.calls").read_text().count("\n")


def load_in_ranks(count):
    ranks = [
        multiprocessing.get_context("fork").Process(target=library.load, args=[()]) for _ in range(count)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * count


def test_ranks_that_start_together_build_once_and_only_a_change_builds_again(counted_builds, tmp_path):
    load_in_ranks(3)
    load_in_ranks(1)
    assert counted_builds() == 1
    (stored,) = (tmp_path / "cache" / "compiled").glob("*.so")
    stored.write_bytes(stored.read_bytes()[:9000])  # as an interrupted copy of the cache would leave it
    load_in_ranks(2)
    assert counted_builds() == 2
    with (library.SOURCES / "rows.h").open("a") as source:
        source.write("\n")
    load_in_ranks(1)
    assert counted_builds() == 3


def test_a_cache_that_cannot_be_written_is_no_obstacle(counted_builds, tmp_path):
    (tmp_path / "cache").touch()
    load_in_ranks(1)
    assert counted_builds() == 1


def test_a_compiler_that_fails_is_quoted(counted_builds, tmp_path):
    (tmp_path / "compiler").write_text("#!/bin/sh\necho In file >&2; echo 'error: no cmath' >&2; exit 1\n")
    with pytest.raises(UsageError, match=r"error: no cmath.*\$CXX"):
        library.load(())


def test_without_a_compiler_a_new_run_says_so_and_takes_the_reference(run, corpus, tmp_path):
    without, flags = {"CXX": "no-such-compiler"}, (corpus, TINY, "--ranks 1 --steps 1")
    fallen = train(tmp_path / "fallen", *flags, env=without)
    assert "no-such-compiler was not found" in fallen.result.err
    assert fallen.bits == train(tmp_path / "reference", *flags, "--ops reference").bits
    refused = command("train", *flags, "--ops tuned --out", tmp_path / "refused", env=without)
    assert refused.status == 2 and "or use --ops reference" in refused.err
    sampled = command("sample", run.folder, "--tokens 2", env=without)
    assert sampled.status == 0 and "no-such-compiler was not found" in sampled.err


def test_compile_and_flash_change_no_bit_of_the_tuned_kernels(corpus, tmp_path):
    flags = (corpus, TINY, "--ranks 1 --steps 2")
    compiled = train(tmp_path / "compiled", *flags, "--compile --flash")
    assert "--compile has nothing to do" in compiled.result.err
    assert compiled.bits[:2] == train(tmp_path / "plain", *flags).bits[:2]


@pytest.mark.parametrize("precision", ["--no-bf16", "--bf16"])
def test_fused_blocks_have_the_bits_of_their_parts_on_any_layout(corpus, tmp_path, precision):
    recipe = (corpus, TINY, precision, "--dim 36 --heads 6 --kv-heads 2 --ffn 45 --steps 4")
    apart = train(
        tmp_path / "apart", *recipe, "--ranks 1", patch=lambda: setattr(CpuOps, "fuses_blocks", False)
    )
    assert on_two_then_three_ranks(tmp_path / "moved", *recipe, "--zero 3 --recompute").bits == apart.bits
