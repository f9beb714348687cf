"""A task that a function can check: add two numbers, and say nothing else.

python examples/sums.py    # writes sums.jsonl for GRPO, and sum-pairs.jsonl for DPO
samestep train sums.jsonl --init MODEL --lora 16 --objective grpo --reward examples/sums.py:right examples/sums.py:brief
"""

import itertools
import json
import random
import re
from pathlib import Path


def right(completions, answer, **kwargs):
    """1 if the last number in the reply is the sum. `answer` is a column of the records."""
    numbers = [re.findall(r"\d+", messages[0]["content"]) for messages in completions]
    return [float(found[-1:] == [wanted]) for found, wanted in zip(numbers, answer, strict=True)]


def brief(completions, **kwargs):
    """Up to 1 for the share of the reply that is its last number."""
    replies = [messages[0]["content"].strip() for messages in completions]
    return [len("".join(re.findall(r"\d+", reply)[-1:])) / max(1, len(reply)) for reply in replies]


def solved(completions, answer, **kwargs):
    """1 if the reply is the sum and nothing else. It is too rare at first to learn from, but good to judge by."""
    return [
        float(each[0]["content"].strip() == wanted) for each, wanted in zip(completions, answer, strict=True)
    ]


if __name__ == "__main__":
    draw, prompts, pairs = random.Random(0), [], []
    problems = list(itertools.combinations(range(1, 50), 2))  # no two are alike, so the held-out ones are new
    for problem in draw.sample(problems, 1000):
        a, b = draw.sample(problem, 2)
        prompt = [{"role": "user", "content": f"What is {a} + {b}? Answer with the number only."}]
        prompts.append({"prompt": prompt, "answer": str(a + b)})
        worse = draw.choice([f"{a} + {b} = {a + b}", f"The sum of {a} and {b} is {a + b}.", str(a + b + 10)])
        replies = {"chosen": str(a + b), "rejected": worse}
        pairs.append(
            {"prompt": prompt} | {name: [{"role": "assistant", "content": replies[name]}] for name in replies}
        )
    for name, records in (("sums.jsonl", prompts), ("sum-pairs.jsonl", pairs)):
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
