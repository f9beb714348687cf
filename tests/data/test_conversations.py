import json
import re

import pytest
import transformers
from helpers import TINY, command, train
from models.support import CHATML, END, PIRATE, chat_tokenizer, conversations, publish_chat

from samestep.data.chat_records import conversation_of
from samestep.data.chat_template import ChatTemplate
from samestep.models import hf_files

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
    "no generation prompt, and the system prompt in the last turn": (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] "
        "{% if loop.revindex < 3 and messages[0].role == 'system' %}"
        "{{ messages[0].content }}\n{% endif %}{{ m.content }} [/INST]{% elif m.role == 'assistant' %}"
        "«{{ m.content }} <|im_end|>»{% endif %}{% endfor %}"
    ),
    "thinking only in the last reply, and a token after the whole": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}«"
        "{% if loop.last %}<think></think>{% endif %}{{ m.content }}<|im_end|>»{% else %}{{ m.content }}<|im_end|>"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% else %}<|endoftext|>{% endif %}"
    ),
    "no special tokens": (
        "{% for m in messages %}### {{ m.role }}\n{% if m.role == 'assistant' %}«{{ m.content }}\nEND»"
        "{% else %}{{ m.content }}{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}### assistant\n{% endif %}"
    ),
}
AWKWARD = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "yes"},
    {"role": "assistant", "content": " 日本語  assistant\n"},
]
QUESTION, ANSWER = {"role": "user", "content": "Add\n\n1 2"}, {"role": "assistant", "content": "3"}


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
        ids, targets = template.encode(conversation_of({"messages": messages}))
        assert ids.tolist() == theirs["input_ids"] and targets.tolist() == theirs["assistant_masks"]


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "Add\r\n\r\n1 2"}, {"from": "gpt", "value": "3"}]},
        {"instruction": "Add", "input": "1 2", "output": "3"},
        {"instruction": "Add\n\n1 2", "input": None, "output": "3", "system": ""},
        {"prompt": "Add\n\n1 2", "completion": "3"},
        {"prompt": [QUESTION], "completion": [ANSWER | {"tool_calls": None}]},
        {"messages": json.dumps([QUESTION, ANSWER | {"content": [{"type": "text", "text": "3"}]}])},
    ],
)
def test_every_shape_of_record_is_the_same_conversation(record):
    assert conversation_of(record).messages == [QUESTION, ANSWER]


def test_a_template_cannot_read_the_clock(source):
    text = "{{ strftime_now('%d %b %Y') }}{% for m in messages %} {{ m.content }}{% endfor %}"
    template = ChatTemplate({**hf_files.read(source), hf_files.TEMPLATE: text.encode()})
    assert template.render([ANSWER]) == "26 Jul 2024 3"


def test_replies_within_a_prompt_do_not_count(source):
    record = {"prompt": AWKWARD[:-1], "completion": [ANSWER]}
    ids, targets = ChatTemplate(hf_files.read(source)).encode(conversation_of(record))
    assert chat_tokenizer().decode(ids[targets]) == "3<|im_end|>"


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"text": "plain"}, "the record has text"),
        ({"messages": [QUESTION]}, "no message from the assistant"),
        ({"messages": [QUESTION, {"role": "bot!", "content": "3"}]}, "the role of message 2"),
        ({"messages": [QUESTION, {"role": "assistant", "content": 3}]}, "the content of message 2"),
        ({"messages": "hello"}, "not a list"),
    ],
)
def test_a_bad_record_is_named(source, tmp_path, record, named):
    (tmp_path / "a.jsonl").write_text(
        f"{json.dumps({'messages': [QUESTION, ANSWER]})}\n\n{json.dumps(record)}\n"
    )
    result = command("train", tmp_path / "a.jsonl", "--dry-run --init", source)
    assert result.status == 2 and "a.jsonl, line 3: " in result.err and named in result.err


def test_the_plan_counts_what_is_cut_and_shows_the_targets(source):
    rows = [chat_tokenizer().apply_chat_template(chat)["input_ids"] for chat in conversations()]
    plan = command("train", PIRATE, "--dry-run --seq 40 --val-tokens 0 --init", source).out
    assert 0 < (cut := sum(len(row) > 41 for row in rows)) < len(rows) and f"{cut} cut at --seq 40" in plan
    plan = command("train", PIRATE, "--dry-run --init", source).out
    assert "11 steps" in plan  # three epochs of 27, eight at a time
    assert re.findall("⟦(.*)⟧", plan) == [conversations()[0][1]["content"] + "<|im_end|>"]
    assert "no conversation to train on" in command("train", PIRATE, "--dry-run --seq 4 --init", source).err


def test_a_tool_call_reaches_the_template_as_it_was_written(source, tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "add", "arguments": [1, 2.5]}]}
    (tmp_path / "a.jsonl").write_text(
        json.dumps({"messages": [QUESTION, call, {"role": "tool", "content": "3.5"}, ANSWER]})
    )
    calls = "{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls[0] | tojson }}{% endif %}"
    (tmp_path / "tools.jinja").write_text(CHATML.replace("{{ m.content }}", calls))
    plan = command("train a.jsonl --dry-run --chat-template tools.jinja --init", source, cwd=tmp_path).out
    assert re.findall("⟦(.*)⟧", plan) == ['{"name": "add", "arguments": [1, 2.5]}<|im_end|>', "3<|im_end|>"]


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
