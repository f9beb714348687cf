import itertools
import json

import pytest
from models.support import conversations, publish_chat

REWARDS = '''
def letters(completions, letter, **kwargs):
    return [each[0]["content"].count(wanted) / 2 for each, wanted in zip(completions, letter)]


async def odd(completion_ids, letter, **kwargs):
    """It does not apply to every prompt."""
    return [None if wanted == "e" else sum(id % 2 for id in ids) for ids, wanted in zip(completion_ids, letter)]
'''


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Tiny models, of which Llama runs on our own kernels, with pairs, prompts and rewards for them."""
    folder, chats = tmp_path_factory.mktemp("objectives"), conversations()[:7]
    for family in ("Llama", "GPT2", "Mistral"):
        publish_chat(folder / family, family)
    pairs = [
        {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": other[-1:]}
        for chat, other in itertools.pairwise(chats)
    ]
    prompts = [{"prompt": chat[:-1], "letter": letter} for chat, letter in zip(chats, "etaoin", strict=False)]
    for name, records in (("dpo", pairs), ("grpo", prompts)):
        lines = [json.dumps(record) + "\n" for record in records]
        (folder / f"{name}.jsonl").write_text("".join(lines[:4]))
        (folder / f"{name}-val.jsonl").write_text("".join(lines[4:]))
    (folder / "rewards.py").write_text(REWARDS)
    return folder
