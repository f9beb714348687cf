"""Small chat templates and conversations, with a tokenizer of one id a byte, so that targets can be read off."""

import functools
import itertools
import json

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from samestep.data.chat.records import parse_record
from samestep.data.chat.rendering import rows_of, target_mask
from samestep.data.chat.template import ChatTemplate

SPECIALS = [f"<|{name}|>" for name in ("eos", "open", "close", "ask", "user", "bot", "seen")]
PROMPT = "{% if add_generation_prompt %}<|open|>assistant:{% endif %}"
CALLS = (
    "{% for c in m.tool_calls or [] %}{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
)


def turns(body="{{ m.content }}", head="", prompt=PROMPT):
    """A template in which each message is `body`, between its role and <|close|>."""
    return head + "{% for m in messages %}<|open|>{{ m.role }}:" + body + "<|close|>{% endfor %}" + prompt


def user(content, **more):
    return {"role": "user", "content": content, **more}


def bot(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, arguments, content=None, **more):
    function = {"name": name, "arguments": arguments}
    return bot(content, tool_calls=[{"id": "call00001", "type": "function", "function": function}], **more)


def result(content):
    return {"role": "tool", "tool_call_id": "call00001", "content": content}


@functools.cache
def template_of(source, stops=("<|close|>",), specials=tuple(SPECIALS)):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens(list(specials))
    made.add_tokens([tag for tag in ("<think>", "</think>") if tag in source])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|eos|>",
        "chat_template": source or None,
    }
    files = {"tokenizer.json": made.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}
    return ChatTemplate(files, list(map(made.token_to_id, stops)))


def encoded(template, record):
    """Each row's tokens, as (text, whether it is a target)."""
    record = record if isinstance(record, dict) else {"messages": record}
    rows = rows_of(template, parse_record(record))
    return [
        [
            (template.tokenizer.decode(index), bool(counts))
            for index, counts in zip(ids.ids, target_mask(row, ids), strict=True)
        ]
        for row, ids in zip(rows, template.encode([row.text for row in rows]), strict=True)
    ]


def shown(source, record, **options):
    """Each row's text, with its targets in ⟦ and ⟧."""
    return [
        "".join(
            ("⟦{}⟧" if counts else "{}").format("".join(token for token, _ in run))
            for counts, run in itertools.groupby(row, lambda token: token[1])
        )
        for row in encoded(template_of(source, **options), record)
    ]
