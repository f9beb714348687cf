"""The tokenizer.json format: ours written in it, and others' stripped of what would alter a stream."""

import json
from collections.abc import Callable, Sequence
from typing import Any

Spec = dict[str, Any]

# Best first. A chat model's configured end token closes a turn; these close a document.
_EOS_NAMES = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "[EOS]", "<EOS>", "[SEP]")
_EOS_SLOT = "end_of_text"


def dump(spec: Spec) -> str:
    """One spelling for one tokenizer, whatever the spacing and key order of its file."""
    return json.dumps(spec, sort_keys=True, separators=(",", ":"))


def _without_merges(tokens: list[str], pre_tokenizer: Spec | None, decoder: Spec) -> Spec:
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": None,
        "decoder": decoder,
        "model": {
            "type": "BPE",
            "dropout": None,
            "unk_token": None,
            "continuing_subword_prefix": None,
            "end_of_word_suffix": None,
            "fuse_unk": False,
            "byte_fallback": False,
            "ignore_merges": False,
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [],
        },
    }


def for_bytes() -> Spec:
    # ByteLevel spells a visible Latin-1 byte as itself, and the others as U+0100 onwards.
    spare = iter(range(256, 512))
    tokens = [chr(b if chr(b).isprintable() and b != 32 else next(spare)) for b in range(256)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return _without_merges(tokens, byte_level, byte_level)


def for_alphabet(alphabet: str) -> Spec:
    return _without_merges(list(alphabet), None, {"type": "Fuse"})


def alphabet_of(spec: Spec) -> str | None:
    """The inverse of `for_alphabet`; None for any other tokenizer."""
    vocab = spec["model"].get("vocab")
    if not isinstance(vocab, dict):
        return None
    if not all(len(k) == 1 and not "\ud800" <= k <= "\udfff" and type(v) is int for k, v in vocab.items()):
        return None
    alphabet = "".join(sorted(vocab, key=vocab.__getitem__))
    return alphabet if spec == for_alphabet(alphabet) else None


def undecorated(spec: Spec) -> Spec:
    """Without truncation, padding, tokens added around the text, or random merges."""
    plain = {**spec, "truncation": None, "padding": None, "post_processor": None}
    if spec["model"].get("dropout") is not None:
        plain["model"] = {**spec["model"], "dropout": None}
    return plain


def token_entry(token: Any, special: bool = True) -> Spec | None:
    """The arguments of an AddedToken, from either way that `transformers` writes one: a string or an object."""
    token = {"content": token} if isinstance(token, str) else token
    if not isinstance(token, dict) or not isinstance(token.get("content"), str):
        return None
    keys = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
    return {"special": special} | {key: token[key] for key in keys if key in token}


def named_tokens(config: Spec, by_name: Spec, special: Spec) -> list[Spec]:
    """The tokens in tokenizer_config.json, added_tokens.json and special_tokens_map.json, in the order of ids."""
    if by_id := config.get("added_tokens_decoder"):
        numbered = [by_id[key] for key in sorted(by_id, key=int)]
    else:  # the older files count only where the newer table is absent
        numbered, config = sorted(by_name, key=by_name.__getitem__), config | special
    roles = [config.get(f"{role}_token") for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    named = [*roles, *(extra.values() if isinstance(extra, dict) else extra)]
    return list(filter(None, [*(token_entry(token, False) for token in numbered), *map(token_entry, named)]))


def with_tokens(spec: Spec, tokens: Sequence[Spec]) -> Spec:
    """`spec` with those of `tokens` that it lacks."""
    known = {token["content"] for token in spec.get("added_tokens") or ()}
    missing = {token["content"]: token for token in reversed(tokens) if token["content"] not in known}
    if not missing:
        return spec
    from tokenizers import AddedToken, Tokenizer

    library = Tokenizer.from_str(json.dumps(spec))
    library.add_tokens(
        [AddedToken(**missing[token["content"]]) for token in tokens if token["content"] in missing]
    )
    return spec | {"added_tokens": json.loads(library.to_str())["added_tokens"]}


def settle_eos(
    plain: Spec, original: Spec, id_of: Callable[[str], int | None], configured: str | None
) -> int | None:
    """Find the end-of-text id, and note it in `plain` if its name alone would not find it again."""
    added = {token["content"] for token in plain.get("added_tokens") or ()}
    for name in _EOS_NAMES:
        if name in added:
            return id_of(name)
    try:
        (configured,) = original["post_processor"]["special_tokens"][_EOS_SLOT]["tokens"]
    except (KeyError, TypeError, ValueError):
        configured = configured or next((name for name in _EOS_NAMES if id_of(name) is not None), None)
    if configured is None or (eos_id := id_of(configured)) is None:
        return None
    # The format has no field for it, but a template may list a token that it never inserts.
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    plain["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [first],
        "pair": [first, second],
        "special_tokens": {_EOS_SLOT: {"id": _EOS_SLOT, "ids": [eos_id], "tokens": [configured]}},
    }
    return eos_id
