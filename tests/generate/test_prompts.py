"""`samestep sample --prompts` and `samestep.sample`."""

import json

import pytest
import torch
from helpers import TINY, command, train

import samestep
from samestep.generate import batch
from samestep.hf.locate import find_model
from samestep.ops.cpu import CpuOps

ASKED = [{"role": "user", "content": "Tea?"}]
RECORDS = [{"id": 7, "prompt": "Hé\x1b"}, {"prompt": ""}, {"prompt": "Eta oin"}, {"prompt": "Eta oin"}]


def saved_as_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_the_command_and_the_function_give_each_record_its_completion(run, tmp_path):
    file = saved_as_lines(tmp_path / "prompts.jsonl", RECORDS)
    result = command("sample", run.folder, "--prompts", file, "--json --tokens 6 --seed 4")
    lines = [json.loads(line) for line in result.out.splitlines()]
    assert result.status == 0 and result.out.isascii() and "\x1b" not in result.out
    assert lines == samestep.sample(run.folder, RECORDS, tokens=6, seed=4)
    assert lines == samestep.sample(run.folder, file, tokens=6, seed=4)
    assert [
        {key: line[key] for key in record} for line, record in zip(lines, RECORDS, strict=True)
    ] == RECORDS
    assert lines[2]["completion"] != lines[3]["completion"]
    tokenizer = find_model(str(run.folder)).tokenizer
    for line in lines:
        assert line["completion"] == tokenizer.decode(
            [each for each in line["token_ids"] if each != tokenizer.eos_id]
        )
        assert len(line["logprobs"]) == len(line["token_ids"])
        assert (line["finish_reason"] == "stop") == (line["token_ids"][-1] == tokenizer.eos_id)

    # The first row is the one that --prompt draws, and the others change nothing in it.
    (alone,) = samestep.sample(run.folder, "Eta", tokens=6, seed=4)
    assert command("sample", run.folder, "--prompt Eta --tokens 6 --seed 4").out.startswith("Eta")
    assert json.loads(command("sample", run.folder, "--prompt Eta --tokens 6 --seed 4 --json").out) == alone
    assert samestep.sample(run.folder, ["Eta", "a longer one", "x"], tokens=6, seed=4)[0] == alone
    shown = command("sample", run.folder, "--prompts", file, "--tokens 6 --seed 4").out
    assert shown.count("--- ") == 4 and "line 1\nHé\\x1b" in shown


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_the_log_probs_of_an_adapted_model_are_those_of_training(run, corpus, tmp_path, temperature):
    flags = "--lora 2 --steps 2 --max-lr 0.1 --warmup 0 --ranks 1 --val-tokens 100 --init"
    adapted = train(tmp_path / "adapted", corpus, flags, run.folder).folder
    saved = find_model(str(adapted))
    (line,) = samestep.sample(adapted, "Eta", tokens=8, temperature=temperature)
    ids, count = torch.tensor([saved.tokenizer.encode("Eta") + line["token_ids"]]), len(line["token_ids"])
    trained = saved.build(CpuOps()).train().log_probs(ids[:, :-1], ids[:, 1:], temperature)
    assert trained.requires_grad and trained[0, -count:].tolist() == line["logprobs"]
    plain = (samestep.load(adapted)[0](ids[:, :-1])[0] / (temperature or 1)).log_softmax(1)
    assert plain.gather(1, ids[0, 1:, None])[-count:, 0].tolist() == pytest.approx(line["logprobs"], abs=1e-4)


def test_messages_go_through_the_template_and_end_with_its_turn(corpus, tmp_path, monkeypatch):
    folder = train(tmp_path / "run", corpus, TINY, "--seq 64 --steps 1 --ranks 1").folder
    (tmp_path / "turns.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }} END\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    options = {"chat_template": str(tmp_path / "turns.jinja"), "tokens": 12, "temperature": 0}
    prompts = [ASKED, {"system": "Be.", "prompt": "Tea?"}, "user: Tea? END\nassistant: "]
    asked, briefed, spelled, both = samestep.sample(
        folder, [*prompts, f"system: Be. END\n{prompts[2]}"], **options
    )
    assert asked["logprobs"] == spelled["logprobs"] != briefed["logprobs"] == both["logprobs"]

    script = iter(b"Yes END and so on")
    monkeypatch.setattr(batch, "draw", lambda logits, *_: torch.full((len(logits),), next(script)))
    reply, text = samestep.sample(folder, prompts[::2], **options)
    assert (reply["completion"], len(reply["logprobs"]), reply["finish_reason"]) == ("Yes ", 7, "stop")
    assert (text["completion"], text["finish_reason"]) == ("Yes END and ", "length")


def test_a_table_is_read_too_and_a_long_prompt_is_named(run, tmp_path):
    (tmp_path / "a.csv").write_bytes("\ufeffid;Prompt\r\n1;Hé\r\n2;{}\r\n".format("x y " * 20).encode())
    with pytest.warns(UserWarning, match=r"a.csv, \w+ \d: the prompt has \d+ tokens.*last 16"):
        lines = samestep.sample(run.folder, tmp_path / "a.csv", tokens=3)
    assert lines[0]["logprobs"] == samestep.sample(run.folder, "Hé", tokens=3)[0]["logprobs"]


def test_a_model_of_another_kind_takes_its_rows_in_turn(equilibrium_run):
    first, second = samestep.sample(equilibrium_run.folder, ["a", "a"], tokens=3, temperature=0)
    assert first == second and len(first["logprobs"]) == 3
    with pytest.raises(samestep.UsageError, match="--ops portable is for our transformer"):
        samestep.sample(equilibrium_run.folder, ops="portable")


def test_each_set_of_kernels_can_be_named(run):
    names = (None, "tuned", "reference", "portable")
    usual, tuned, *others = (
        samestep.sample(run.folder, tokens=9, temperature=0, ops=name)[0] for name in names
    )
    assert usual == tuned != others[1]
    for other in others:
        assert other["logprobs"] == pytest.approx(tuned["logprobs"], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "contents", "flags", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"question": "b"}', "", "line 2: the record needs a field `prompt`"),
        ("a.jsonl", '{"prompt": 3}', "", "line 1: prompt is 3, not text"),
        ("a.jsonl", '{"prompt": []}', "", "must end with one for the assistant"),
        ("a.jsonl", '{"prompt": [{"role": "assistant", "content": "a"}]}', "", "must end with one"),
        ("a.jsonl", json.dumps({"prompt": ASKED}), "", "no chat template"),
        ("a.jsonl", '{"prompt": "a"}', "--chat-template chatml", "these are all text"),
        ("a.jsonl", '{"prompt": "a"}', "--prompt b", "not both"),
        ("a.jsonl", '{"prompt": "a"', "", "not valid JSON"),
        ("a.jsonl", "\n", "", "has no records"),
        ("a.txt", "Once", "", "no file of records"),
        ("missing.jsonl", None, "", "cannot read"),
        (".", None, "", "a folder or a pipe"),
    ],
)
def test_bad_prompts(run, tmp_path, name, contents, flags, message):
    if contents:
        (tmp_path / name).write_text(contents)
    result = command("sample", run.folder, "--json --prompts", tmp_path / name, flags)
    assert (result.status, result.out) == (2, "") and message in result.err
