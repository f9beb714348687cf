"""Every part of a record is used, or is metadata, or is refused."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from data.chat.support import bot, call, result, user

from samestep.data.chat.conversation import Message, ToolCall
from samestep.data.chat.files import conversations_in
from samestep.data.chat.records import parse_record
from samestep.data.formats import Source
from samestep.errors import UsageError

QUESTION, ANSWER = user("Add\n\n1 2"), bot("3")
MEANT = (Message("user", "Add\n\n1 2"), Message("assistant", "3", counts=True))
PAIR = {"prompt": "Add\n\n1 2", "completion": "3"}
KINDS = {".csv": "table", ".jsonl": "json lines", ".parquet": "parquet"}


def read(path, text=None, fields=""):
    if text is not None:
        path.write_text(text)
    return [
        conversation for _, conversation in conversations_in(Source(path, KINDS[path.suffix]), fields.split())
    ]


@pytest.mark.parametrize(
    "record",
    [
        {
            "conversations": [
                {"from": "human", "value": "Add\r\n\r\n1 2", "weight": 0.0},
                {"from": "gpt", "value": "3"},
            ]
        },
        {"instruction": "Add", "Input": "1 2", "output": "3"},
        {"instruction": "Add", "context": "1 2", "response": "3", "category": "sums"},
        {"instruction": "Add\n\n1 2", "input": None, "output": "3", "system": ""},
        PAIR | {"label": True, "images": []},
        {"prompt": [QUESTION], "completion": [ANSWER | {"tool_calls": None}]},
        {"messages": [QUESTION, ANSWER], "prompt": "Add\n\n1 2", "text": "User: Add"},
        {"messages": json.dumps([QUESTION, bot([{"type": "text", "text": "3"}])])},
        {"messages": [QUESTION, bot([{"type": "text", "value": "3", "text": None}])]},
    ],
)
def test_every_shape_of_record_is_the_same_conversation(record):
    assert parse_record(record).messages == MEANT


@pytest.mark.parametrize(
    "message",
    [
        call("tide", '{"port": "Oban"}'),
        bot("", function_call={"name": "tide", "arguments": '{"port": "Oban"}'}),
        bot(None, tool_calls=[{"name": "tide", "arguments": {"port": "Oban"}}]),
        {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Oban"}}'},
    ],
)
def test_every_spelling_of_a_tool_call(message):
    reply = parse_record({"messages": [QUESTION, message]}).messages[1]
    assert (reply.role, reply.content) == ("assistant", "")
    assert [(each.name, each.arguments) for each in reply.calls] == [("tide", {"port": "Oban"})]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss_weight": 0.0}, {"train": False}, {"loss": False}])
def test_what_is_not_to_be_learnt(mark):
    assert parse_record({"messages": [QUESTION, ANSWER | mark, QUESTION, ANSWER]}).replies == [3]
    assert parse_record(PAIR | mark).replies == []


def test_only_the_completion_of_a_good_example_counts():
    assert parse_record({"prompt": [QUESTION, ANSWER, QUESTION], "completion": [ANSWER]}).replies == [3]
    for label in (False, "False"):
        assert parse_record(PAIR | {"label": label}).replies == []
    assert parse_record(PAIR | {"label": "sums", "id": 7}).metadata == {"label", "id"}


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"messages": [QUESTION]}, "no message from the assistant"),
        ({"messages": [QUESTION, {"role": "bot!", "content": "3"}]}, "the role of message 2"),
        ({"messages": [QUESTION, bot(3)]}, "the content of message 2"),
        ({"messages": "hello"}, "not a list"),
        ({"messages": [QUESTION, ANSWER | {"weight": 0.5}]}, "the weight of message 2 is 0.5"),
        ({"messages": [QUESTION | {"train": True}, ANSWER]}, "message 1 has a weight of 1"),
        ({"messages": [user([{"type": "image"}]), ANSWER]}, 'a part of type "image"'),
        ({"messages": [QUESTION, call("tide", "{port")]}, "the arguments in message 2"),
        (
            {"messages": [QUESTION, ANSWER], "chosen": ANSWER, "rejected": ANSWER},
            "objective dpo.*prompt=messages completion=chosen",
        ),
        ({"messages": [QUESTION, ANSWER], "images": ["a.png"]}, "has images"),
        (PAIR | {"context": "In base ten"}, "context would not reach the model.*--fields metadata=context"),
        (PAIR | {"label": 0}, "--fields weight=label"),
        (PAIR | {"Completion": "4"}, "two fields or columns are named 'completion'"),
        ({"question": "Add", "answer": "3"}, "--fields prompt=question completion=answer"),
    ],
)
def test_a_bad_record_is_named(tmp_path, record, named):
    with pytest.raises(UsageError, match=f"a.jsonl, line 3: .*{named}"):
        read(tmp_path / "a.jsonl", f"{json.dumps(PAIR)}\n\n{json.dumps(record)}\n")


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        (
            {"Question": "Add\n\n1 2", "a": {"text": "3"}, "prompt": "old"},
            "prompt=question completion=a.text",
        ),
        ({"do": "Add", "with": "1 2", "gives": "3"}, "instruction=do input=with output=gives"),
        (
            {"messages": [QUESTION], "chosen": ANSWER, "rejected": bot("4")},
            "prompt=messages completion=chosen metadata=rejected",
        ),
        (PAIR | {"context": "In base ten", "label": 0}, "metadata=context metadata=label"),
    ],
)
def test_fields_maps_columns(tmp_path, record, fields):
    assert read(tmp_path / "a.jsonl", json.dumps(record), fields)[0].messages == MEANT


def test_fields_must_name_columns_that_exist(tmp_path):
    with pytest.raises(UsageError, match="names the column 'sytem'"):
        read(tmp_path / "a.jsonl", json.dumps(PAIR), "system=sytem")
    with pytest.raises(UsageError, match="takes NAME=COLUMN"):
        read(tmp_path / "a.jsonl", None, "question=prompt")


@pytest.mark.parametrize("above", ["", "Sums for children,\n", "Sums for children\n,\n"])
def test_a_tables_header_in_any_case_and_under_a_title(tmp_path, above):
    assert read(tmp_path / "a.csv", f'{above}Prompt,COMPLETION\n"Add\n\n1 2",3\n')[0].messages == MEANT


def test_two_columns_of_one_name_are_refused(tmp_path):
    columns = pyarrow.table([["q"], ["a"], ["b"]], names=["prompt", "completion", "completion"])
    pyarrow.parquet.write_table(columns, tmp_path / "a.parquet")
    repeated = '{"prompt": "q", "completion": "a", "completion": "b"}'
    for name, text in [
        ("a.csv", "prompt,completion,completion\nq,a,b\n"),
        ("a.jsonl", repeated),
        ("a.parquet", None),
    ]:
        with pytest.raises(UsageError, match=f"{name}.*named 'completion'"):
            read(tmp_path / name, text)


def test_parquet_gives_a_call_only_its_own_arguments(tmp_path):
    arguments = [{"port": "Oban"}, {"day": "Friday"}]
    rows = [{"messages": [QUESTION, call("tide", each, "")]} for each in arguments]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    calls = [each.messages[1].calls for each in read(tmp_path / "a.parquet")]
    assert calls == [(ToolCall("tide", each, "call00001"),) for each in arguments]


def test_json_columns_as_datasets_writes_them(tmp_path):
    import datasets

    record = {"messages": [QUESTION, call("tide", {"day": None}), result("6"), ANSWER]}
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list([record], features=features).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [parse_record(record)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("trainable", False), ("mask", True), ("sample_weight", 0), ("labels", [True, False])],
        *[("rejected_response", "4"), ("Complex_CoT", "1 and 2"), ("reasoning_details", [{"text": "Sum."}])],
        *[("toolCalls", [{"name": "add"}]), ("image_path", "sum.png"), ("enable_thinking", False)],
    ],
)
def test_another_spelling_of_a_part_is_no_metadata(name, value):
    for record in (
        {"messages": [QUESTION, ANSWER], name: value},
        {"messages": [QUESTION, ANSWER | {name: value}]},
    ):
        with pytest.raises(UsageError, match=f"--fields metadata={name.lower()}"):
            parse_record(record)
        assert parse_record(record, [("metadata", name.lower())]).replies == [1]


def test_a_reply_that_is_labelled_false_is_not_passed_over():
    with pytest.raises(UsageError, match="the label of message 2"):
        parse_record({"messages": [QUESTION, ANSWER | {"label": False}]})


def test_fields_that_only_sound_like_parts_are_metadata():
    fields = {
        "image_id": "7",
        "chosen_model": "x",
        "reasoning_tokens": 9,
        "labels": ["sums"],
        "sample_weight": 1,
    }
    assert parse_record(PAIR | fields | {"is_reasoning": True}).metadata == {*fields, "is_reasoning"}
