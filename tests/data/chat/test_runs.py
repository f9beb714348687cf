"""Conversations from a file to a run: the plan, the defaults, and the targets as `transformers` marks them."""

import json
import re

import pytest
import transformers
from data.chat.support import bot, user
from helpers import TINY, command, on_two_then_three_ranks, train
from models.support import CHATML, END, PIRATE, START, chat_tokenizer, conversations, publish_chat

from samestep.checkpoint import hf_files
from samestep.config.request import Request
from samestep.data.chat.records import parse_record
from samestep.data.chat.rendering import rows_of, target_mask
from samestep.data.chat.template import ChatTemplate
from samestep.errors import UsageError
from samestep.run.plan import resolve_run

# In the manner of several families. « and » stand where transformers is told that a reply begins and ends.
TEMPLATES = {
    "a default system prompt": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}«{{ m.content }}<|im_end|>»"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "headers, trimmed text and the date": (
        "<s>{{ strftime_now('%Y')[:2] }}{% for m in messages %}<|header|>{{ m.role }}<|header|>\n\n"
        "{% if m.role == 'assistant' %}«{{ m.content | trim }}<|im_end|>»{% else %}{{ m.content | trim }}<|im_end|>"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<|header|>assistant<|header|>\n\n{% endif %}"
    ),
    "no generation prompt": (
        "{% for m in messages %}{% if m.role != 'assistant' %}[INST] {{ m.content }} [/INST]{% else %}"
        "«{{ m.content }} <|im_end|>»{% endif %}{% endfor %}"
    ),
    "thinking only in the last reply, and a token after the whole": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}«"
        "{% if loop.last %}<think></think>{% endif %}{{ m.content }}<|im_end|>»{% else %}{{ m.content }}<|im_end|>"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% else %}<|endoftext|>{% endif %}"
    ),
}
AWKWARD = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "yes"},
    {"role": "assistant", "content": " 日本語  assistant\n"},
]
ANSWER = bot("3")
PAIR = {"prompt": "Add 1 and 2", "completion": "3"}


def write(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def plan(path, warn=lambda text: None, **flags):
    flags = {name: str(value) if name == "init" else value for name, value in flags.items()}
    return resolve_run(Request({"corpus": (str(path),), **flags}), warn=warn)


def sample(spec):
    return spec.data.phases[0].sources[0].sample(spec.corpus.tokenizer)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return publish_chat(tmp_path_factory.mktemp("source"))


@pytest.mark.parametrize("marks", [("", ""), ("{% generation %}", "{% endgeneration %}")])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_targets_are_those_that_transformers_marks(source, name, marks):
    text = TEMPLATES[name].replace("«", marks[0] + "{{ '' }}").replace("»", marks[1] + "{{ '' }}")
    marked = (
        TEMPLATES[name].replace("«", "{% generation %}{{ '' }}").replace("»", "{% endgeneration %}{{ '' }}")
    )
    template = ChatTemplate({**hf_files.read(source), hf_files.TEMPLATE: text.encode()})
    for messages in [AWKWARD, *conversations()[4:16]]:
        theirs = chat_tokenizer().apply_chat_template(
            messages, chat_template=marked, return_assistant_tokens_mask=True
        )
        (row,) = rows_of(template, parse_record({"messages": messages}))
        (ours,) = template.encode([row.text])
        assert (
            ours.ids == theirs["input_ids"] and target_mask(row, ours).tolist() == theirs["assistant_masks"]
        )


def test_the_plan_counts_what_is_cut_and_shows_the_targets(source):
    rows = [chat_tokenizer().apply_chat_template(chat)["input_ids"] for chat in conversations()]
    shown = command("train", PIRATE, "--dry-run --seq 40 --val-tokens 0 --init", source).out
    assert 0 < (cut := sum(len(row) > 41 for row in rows)) < len(rows) and f"{cut} cut at --seq 40" in shown
    shown = command("train", PIRATE, "--dry-run --init", source).out
    assert "11 steps" in shown  # three epochs of 27, eight at a time
    assert re.findall("⟦(.*)⟧", shown) == [conversations()[0][1]["content"] + "<|im_end|>"]
    assert "no conversation to train on" in command("train", PIRATE, "--dry-run --seq 4 --init", source).err


def test_the_plan_counts_bad_examples_and_names_metadata(source, tmp_path):
    good, bad = PAIR | {"label": True, "id": 1}, PAIR | {"completion": "4", "label": False, "source": "web"}
    shown = command("train", write(tmp_path / "a.jsonl", bad, good, bad), "--dry-run --init", source).out
    assert "1 conversation of" in shown and "⟦3<|im_end|>⟧" in shown
    assert "labelled false or of weight 0: 2" in shown and "fields not used: id, source" in shown


def test_an_unknown_shape_gets_the_line_that_reads_it(source, tmp_path):
    (tmp_path / "a.csv").write_text("Grade school sums,\nquestion,answer\nAdd 1 and 2,3\n")
    line = re.search("--fields .*", command("train", tmp_path / "a.csv", "--dry-run --init", source).err)[0]
    assert "⟦3<|im_end|>⟧" in command("train", tmp_path / "a.csv", line, "--dry-run --init", source).out


def test_a_repeated_column_is_named_unless_it_is_beside_a_text(source, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion,completion\nq,a,b\n")
    with pytest.raises(UsageError, match="two fields or columns are named 'completion'"):
        plan(tmp_path / "a.csv", init=source)
    (tmp_path / "b.jsonl").write_text('{"id": 1, "id": 2, "text": "Arr, matey"}')
    assert len(plan(tmp_path / "b.jsonl", seq=4, val_tokens=0).corpus.tokens) == 10


def test_text_beside_messages_is_a_conversation_for_a_chat_model(source, tmp_path):
    path = write(tmp_path / "a.jsonl", *[{"instruction": "Add", "output": "3", "text": "Add: 3. " * 9}] * 20)
    assert plan(path, init=source).config.data.chat
    assert not plan(path, init=source, text_field="text", seq=8).config.data.chat
    assert not plan(path, seq=8).config.data.chat


def test_the_default_context_fits_the_data(tmp_path):
    spec = plan(PIRATE, chat_template="plain")
    assert spec.config.model.seq > 64 and not spec.data.phases[0].sources[0].cut
    assert hf_files.parse(spec.hf_files, "tokenizer_config.json")["model_max_length"] == spec.config.model.seq

    short, warnings = publish_chat(tmp_path / "short", max_position_embeddings=64), []
    long = PAIR | {"prompt": "Add 1 and 2. " * 30}
    few = plan(write(tmp_path / "few.jsonl", long, *[PAIR] * 8), init=short)
    assert few.config.model.seq == 64 and few.data.phases[0].sources[0].dropped == 1
    most = write(tmp_path / "most.jsonl", PAIR, *[long] * 8)
    with pytest.raises(UsageError, match=r"8 of 9 conversations are longer.*--seq 64"):
        plan(most, init=short)
    assert plan(most, warnings.append, init=short, seq=64).config.model.seq == 64 and not warnings
    assert plan(most, warnings.append, init=short, seq=400).config.model.seq == 400
    assert "--seq 400 is more than the context of 64" in warnings[0]


def test_a_base_model_learns_raw_completions_and_text_after_its_start_token(source, tmp_path):
    base = publish_chat(tmp_path / "base", eos_token_id=0)
    (base / "chat_template.jinja").unlink()
    path = write(tmp_path / "a.jsonl", PAIR)
    assert sample(plan(path, init=base)) == "<s>Add 1 and 2⟦3<|endoftext|>⟧"
    raw = plan(path, init=source, chat_template="none")
    assert sample(raw) == "<s>Add 1 and 2⟦3<|im_end|>⟧" and not hf_files.template_text(raw.hf_files)

    texts = write(tmp_path / "b.jsonl", {"text": "Arr matey"}, {"text": "<s>Ahoy"})
    ids = plan(texts, init=base, seq=2, val_tokens=0).corpus.tokens.tolist()
    assert ids == [*chat_tokenizer()("Arr matey").input_ids, 0, *chat_tokenizer()("Ahoy").input_ids]
    assert ids[0] == START


def test_the_rows_of_one_conversation_stay_together_and_give_one_hash(source, tmp_path):
    thought = "{{ m.reasoning if loop.last }}{{ m.content }}"
    (tmp_path / "t.jinja").write_text(CHATML.replace("{{ m.content }}", thought))
    chats = ({"messages": [user(f"Say {n}"), bot(str(n), reasoning="Hm")] * 3} for n in range(10))
    flags = (write(tmp_path / "a.jsonl", *chats), "--batch 3 --steps 3 --chat-template", tmp_path / "t.jinja")
    alone = train(tmp_path / "alone", *flags, "--ranks 1 --init", source)
    assert re.findall(r"(\d+) conversations? of .*, as (\d+) rows", alone.result.out) == [
        ("9", "27"),
        ("1", "3"),
    ]
    assert on_two_then_three_ranks(tmp_path / "moved", *flags, "--init", source).bits == alone.bits


def test_a_model_without_a_template_is_given_one_and_keeps_it(tmp_path):
    source = publish_chat(tmp_path / "source", eos_token_id=0)
    (source / "chat_template.jinja").unlink()
    flags = (PIRATE, "--batch 2 --steps 2 --ranks 1 --init", source)
    result = command("train", *flags, "--dry-run")
    assert result.status == 2 and "--chat-template takes chatml" in result.err
    train(tmp_path / "run", *flags, "--chat-template chatml --stop-after 1")
    command("export", train(tmp_path / "run", "--resume").folder, tmp_path / "hf")
    text = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").apply_chat_template(
        [ANSWER], tokenize=False
    )
    assert text == "<|im_start|>assistant\n3<|im_end|>\n"
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "hf").eos_token_id == [END, 0]


def test_a_new_model_learns_its_tokenizer_from_conversations(tmp_path):
    flags = "--tokenizer bpe:400 --chat-template plain --seq 64 --val-tokens 100 --ranks 1"
    run = train(tmp_path / "run", PIRATE, TINY, flags)
    assert "matey.<|endoftext|>⟧" in run.result.out
    assert json.loads(command("eval", run.folder, "--json").out)["loss"] == run.summary["val_loss"]


def test_a_branch_may_change_the_template_of_an_adapter(source, tmp_path):
    flags = "--lora 2 --batch 2 --steps 2 --stop-after 1 --ranks 1 --init"
    first = train(tmp_path / "first", PIRATE, flags, source)
    branch = train(tmp_path / "branch", "--from", first.folder, "--chat-template plain --ranks 1")
    assert "<|im_start|>" in first.result.out and "<|im_start|>" not in branch.result.out
    assert command("audit", branch.folder, "--ranks 1").status == 0
