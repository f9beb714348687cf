import shutil

import pytest
import torch
from helpers import TINY, command, train
from hypothesis import given
from hypothesis import strategies as st

from samestep.data.tokenizer import ByteTokenizer
from samestep.errors import RunError
from samestep.generate import text
from samestep.generate.batch import Token, generate
from samestep.generate.config import SamplingConfig
from samestep.generate.sampling import draw, weights_of
from samestep.generate.text import text_of
from samestep.hf.locate import find_model
from samestep.seeds import seed_of


class Scripted(torch.nn.Linear):
    """Prefers the ids of `script` in turn, and then id 0. Notes how many tokens each call brought and saw."""

    def __init__(self, script, seq=16):
        super().__init__(1, 1)
        self.script, self.seq, self.calls = iter(script), seq, []

    def write(self, prompt, *args, **options):
        return [token.id for token in generate(self, self, [prompt], *args, **options)]  # it is its own spec

    def extend(self, model, ids, cache):
        cache["length"] = cache.get("length", 0) + ids.shape[1]
        self.calls.append((ids.shape[1], cache["length"]))
        return 100.0 * torch.eye(10)[next(self.script, 0)][None]


@pytest.mark.parametrize("which", ["run", "equilibrium_run"])
def test_the_cache_draws_what_whole_passes_would(which, request):
    saved = find_model(str(request.getfixturevalue(which).folder))
    model = saved.build()
    seq, config = model.config.seq, SamplingConfig(tokens=40, temperature=0.05, seed=3)
    context, expected = [5, 9, 7], []
    with torch.no_grad():
        for place in range(config.tokens):
            chances = (model(torch.tensor([context]))[0, -1, :256].double() / 0.05).softmax(0)
            expected.append(int((chances.cumsum(0) <= seed_of(3, "sample", 0, place) / 2**63).sum()))
            context = [*context, expected[-1]]
            context = context[-(seq * 3 // 4) :] if len(context) > seq else context
    assert [token.id for token in generate(saved.spec, model, [[5, 9, 7]], config, 256)] == expected


@pytest.mark.parametrize("seq", [1, 2, 64])
def test_work_a_token_stays_bounded_past_the_context(seq):
    model = Scripted([], seq)
    assert len(list(model.write([1] * 100, SamplingConfig(tokens=500), 10))) == 500
    assert max(seen for _, seen in model.calls) == seq
    assert sum(brought for brought, _ in model.calls) < 4 * 500 + seq


def test_the_end_of_text_stops_it_and_spare_rows_are_never_drawn():
    assert list(Scripted([3, 4, 7, 5]).write([1], SamplingConfig(), 10, stops={2, 7})) == [3, 4, 7]
    assert set(Scripted([9] * 200).write([1], SamplingConfig(tokens=200), 4)) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {0: 0.1, 1: 0.4, 2: 0.2, 3: 0.3}),
        ({"temperature": 0.5}, {0: 1 / 30, 1: 16 / 30, 2: 4 / 30, 3: 9 / 30}),
        ({"temperature": 1e-320}, {1: 1}),
        ({"top_k": 2}, {1: 4 / 7, 3: 3 / 7}),
        ({"top_k": 99, "top_p": 0.75}, {1: 4 / 9, 3: 3 / 9, 2: 2 / 9}),
        ({"top_p": 1e-9}, {1: 1}),
    ],
)
def test_distribution(options, expected):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    config, uniforms = SamplingConfig(**{"temperature": 1} | options), torch.arange(0.5, 6300).double() / 6300
    shares = draw(logits.expand(6300, 4), uniforms, config).bincount(minlength=4) / 6300
    assert shares.tolist() == pytest.approx([expected.get(token, 0) for token in range(4)], abs=2e-4)


@pytest.mark.parametrize("options", [{"top_k": 3}, {"top_p": 0.6}])
def test_ties_go_to_the_lower_id(options):
    weights = weights_of(
        torch.tensor([[0.0, 0, 0, 1, 0], [0, 0, 0, 0, -1]]), SamplingConfig(16, 1, **options)
    )
    assert (weights > 0).int().tolist() == [[1, 1, 0, 1, 0], [1, 1, 1, 0, 0]]


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 2}, {"top_p": 0.5}])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_diverged_model_is_named(options, value):
    model = Scripted([])
    model.extend = lambda *_: torch.tensor([[0, value, 1]])
    with pytest.raises(RunError, match="diverged"):
        model.write([1], SamplingConfig(**options), 3)


@given(st.lists(st.binary(max_size=3) | st.text(max_size=3).map(str.encode)).map(b"".join))
def test_streamed_text_is_the_text_decoded_at_once(data):
    assert "".join(text_of(data, b"\n", ByteTokenizer().decode)) == data.decode(errors="replace")


def test_each_character_comes_as_soon_as_it_is_whole():
    assert list(text_of("a日🙂é".encode(), b"x", ByteTokenizer().decode)) == ["a", "日", "🙂", "é"]


def test_spaces_that_depend_on_the_previous_token_are_kept():
    from tokenizers import decoders

    pieces = ["▁", "▁one", "▁two", "s", "<0xE6>", "<0x97>", "<0xA5>"]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]

    def decode(ids):
        return decoders.Sequence(steps).decode([pieces[i] for i in ids])

    assert "".join(text_of([2, 3, 0, 1, 4, 5, 6, 4, 5, 6, 2], [1], decode)) == " twos  one日日 two"


def test_the_seed_decides_the_text(run):
    first, again, other = (
        command("sample", run.folder, "--prompt Hé --tokens 40 --seed", [seed]) for seed in (1, 1, 2)
    )
    assert first.status == 0 and "step 6" in first.err and first.out.startswith("Hé")
    assert first.out == again.out != other.out


def test_the_equilibrium_model_writes_too(equilibrium_run):
    result = command("sample", equilibrium_run.folder, "--tokens 12 --prompt longer-than-its-context")
    assert result.status == 0 and "sees the last 8" in result.err
    assert len(result.out) > len("longer-than-its-context\n")


def test_the_model_cannot_steer_the_terminal(equilibrium_run):
    def patch():
        text.generate = lambda *_: (Token(0, id, 0, False) for id in "\x1b[2J\r\x9b\u202eok\n".encode())

    assert command("sample", equilibrium_run.folder, patch=patch).out == "\\x1b[2J\\r\\x9b\\u202eok\n\n"


def test_characters_from_one_line_and_a_ckpt_path(tmp_path):
    (tmp_path / "line.txt").write_text("abc " * 200)
    ckpt = tmp_path / "kept.safetensors"
    train(tmp_path / "run", tmp_path / "line.txt", TINY, "--tokenizer char --ranks 1 --ckpt", ckpt)
    written = command("sample", ckpt, "--tokens 30").out
    assert len(written) == 31 and set(written) <= set("abc \n")
    refused = command("sample", ckpt, "--prompt z")
    assert refused.status == 2 and "U+007A" in refused.err and not refused.out


def test_a_damaged_checkpoint_is_refused_and_the_one_before_is_named(run, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "run")
    next((copy / "checkpoints/step-00000006").glob("*.safetensors")).write_bytes(b"")
    result = command("sample", copy, "--tokens 1")
    assert result.status == 2 and "is damaged" in result.err and "step-00000004" in result.err


@pytest.mark.parametrize("flags", ["--top-p 0", "--top-k -1", "--temperature nan", "--tokens -1"])
def test_bad_flags(run, flags):
    result = command("sample", run.folder, flags)
    assert result.status == 2 and flags.split()[0] in result.err and "Traceback" not in result.err
