"""A task that a function can check: write one short sentence that uses two given words.

Run it to write sentences.jsonl, for GRPO, and sentence-pairs.jsonl, for DPO. Its functions are the rewards.
"""

import itertools
import json
import random
import re
from pathlib import Path

NOUNS = """apple river stone cloud tiger lemon chair piano house bread garden window doctor island candle rabbit mirror
forest basket pencil bridge castle coffee farmer guitar hammer jacket kitten ladder market needle ocean pillow queen
rocket sailor teacher umbrella village wallet horse train flower bottle letter mountain spider ticket blanket dragon"""


def has_words(completions, words, **kwargs):
    """The share of the wanted words that each reply has. `words` is a column of the records."""
    replies = [messages[0]["content"].lower() for messages in completions]
    return [
        sum(word in reply for word in wanted) / len(wanted)
        for reply, wanted in zip(replies, words, strict=True)
    ]


def is_short(completions, **kwargs):
    """1 for a single finished sentence of four to eight words."""
    sentence = re.compile(r'"?(?:[\w\',]+ ){3,7}\w+[.!]"?')
    return [float(bool(sentence.fullmatch(messages[0]["content"].strip()))) for messages in completions]


def solved(completions, words, **kwargs):
    """1 for both. At first that is too rare to learn from, but it is the one to judge by."""
    return [
        float(a == b == 1) for a, b in zip(has_words(completions, words), is_short(completions), strict=True)
    ]


if __name__ == "__main__":
    draw, prompts, pairs = random.Random(0), [], []
    # No two prompts have the same words, so the held-out ones are new.
    for a, b in draw.sample(list(itertools.combinations(NOUNS.split(), 2)), 1000):
        request = f'Write one sentence of at most eight words with the words "{a}" and "{b}".'
        prompt, place = (
            [{"role": "user", "content": request}],
            draw.choice(["near", "behind", "beside", "under"]),
        )
        prompts.append({"prompt": prompt, "words": [a, b]})
        too_long = f"Here is a sentence with those words: the {a} was {place} the {b} all day long."
        replies = {
            "chosen": f"The {a} was {place} the {b}.",
            "rejected": draw.choice([too_long, f"The {a} was {place} the wall."]),
        }
        pairs.append(
            {"prompt": prompt} | {name: [{"role": "assistant", "content": replies[name]}] for name in replies}
        )
    for name, records in (("sentences.jsonl", prompts), ("sentence-pairs.jsonl", pairs)):
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
