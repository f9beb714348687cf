import json

import pytest

from samestep.data.chat.preferences import parse_pair
from samestep.errors import UsageError

SYSTEM, ASK = {"role": "system", "content": "Be exact."}, {"role": "user", "content": "2 + 2?"}
GOOD, BAD = ({"role": "assistant", "content": said} for said in ("Four.", "Five."))
TEXTS = {"system": "Be exact.", "chosen": "Four.", "rejected": "Five."}
WHOLE = {"chosen": [SYSTEM, ASK, GOOD], "rejected": [SYSTEM, ASK, BAD]}


def said(conversation):
    return [(each.role, each.content, each.counts) for each in conversation.messages]


@pytest.mark.parametrize(
    ("record", "mapping"),
    [
        ({"prompt": [SYSTEM, ASK], "chosen": [GOOD], "rejected": [BAD]}, []),
        ({"prompt": "2 + 2?", **TEXTS}, []),
        (WHOLE, []),
        ({name: json.dumps(side) for name, side in WHOLE.items()}, []),  # as a CSV file has them
        (
            {
                "prompt": "2 + 2?",
                **WHOLE,
                "messages": WHOLE["chosen"],
                "score_chosen": "8.5",
                "prompt_id": "a",
            },
            [],
        ),
        ({"instruction": "2 + 2?", "input": "", **TEXTS}, []),
        (
            {
                "conversations": [
                    {"from": "system", "value": "Be exact."},
                    {"from": "human", "value": "2 + 2?"},
                ],
                "chosen": {"from": "gpt", "value": "Four."},
                "rejected": {"from": "gpt", "value": "Five."},
            },
            [],
        ),
        (
            {"input": {"messages": [SYSTEM, ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
            [
                ("prompt", "input.messages"),
                ("chosen", "preferred_output"),
                ("rejected", "non_preferred_output"),
            ],
        ),
    ],
)
def test_every_shape_is_the_same_pair(record, mapping):
    pair, prompt = parse_pair(record, mapping), [("system", "Be exact.", False), ("user", "2 + 2?", False)]
    assert said(pair.chosen) == [*prompt, ("assistant", "Four.", True)]
    assert said(pair.rejected) == [*prompt, ("assistant", "Five.", True)]


def test_earlier_replies_are_only_context():
    pair = parse_pair({"chosen": [ASK, BAD, ASK, GOOD], "rejected": [ASK, BAD, ASK, BAD]})
    assert pair.chosen.replies == pair.rejected.replies == [3]


def test_two_whole_texts_part_where_trl_parts_them():
    from trl import extract_prompt

    record = {"chosen": "The sky is blue.", "rejected": "The sky is green."}
    pair, theirs = parse_pair(record), extract_prompt(record)
    assert [each.content for each in pair.rejected.messages] == [theirs["prompt"], theirs["rejected"]]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": "Hi", "completion": "Ho"}, "has no chosen"),
        ({"question": "Hi", "chosen": "I do", "rejected": "I do not"}, "--fields prompt=question"),
        ({"prompt": None, "chosen": "I do", "rejected": "I do not"}, "has no prompt"),
        ({"prompt": "Something else", **WHOLE}, "prompt would not reach the model"),
        (
            {"prompt": [ASK], "chosen": [GOOD], "rejected": [ASK]},
            "rejected has no message from the assistant",
        ),
        ({"prompt": "Hi", "chosen": "a", "rejected": "b", "images": ["a.png"]}, "text alone"),
        ({"prompt": "Hi", "chosen": 1, "rejected": "b"}, "chosen is 1, not text"),
    ],
)
def test_what_cannot_be_learnt_is_refused(record, words):
    with pytest.raises(UsageError, match=words):
        parse_pair(record)
