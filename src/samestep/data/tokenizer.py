"""Tokenizers: bytes, characters, or any Hugging Face tokenizer.json, behind one interface."""

import abc
import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data import decode, hub, tokenizer_json
from samestep.errors import UsageError

_BESIDE = ("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json")
_CHOICES = "Give byte, char, bpe:N, a tokenizer.json, a folder that has one, or a Hugging Face name."


class Tokenizer(abc.ABC):
    vocab_size: int
    """One more than the highest id, added tokens included."""
    eos_id: int | None = None
    """The token that separates documents, if there is one."""

    def encode(self, text: str) -> list[int]:
        """The text's ids: never truncated, padded or decorated."""
        try:
            return self.encode_array(text).tolist()
        except UnicodeEncodeError as error:
            raise UsageError(
                f"character {error.start + 1} of the text is not valid Unicode. Give it as UTF-8."
            ) from None

    @abc.abstractmethod
    def encode_array(self, text: str) -> np.ndarray: ...

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The ids' text. A character whose bytes are not all there comes out as U+FFFD."""

    @abc.abstractmethod
    def to_json(self) -> str:
        """A Hugging Face tokenizer.json that gives the same ids."""

    @staticmethod
    def from_json(text: str) -> "Tokenizer":
        return _parse(text, "the saved tokenizer")

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer.from_json, (self.to_json(),)


class ByteTokenizer(Tokenizer):
    """A token for each byte of UTF-8."""

    vocab_size = 256

    def encode_array(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode("utf-8"), np.uint8)

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(i) for i in ids if 0 <= i < 256).decode("utf-8", "replace")

    def to_json(self) -> str:
        return tokenizer_json.dump(tokenizer_json.for_bytes())


class CharTokenizer(Tokenizer):
    """A token for each character of `alphabet`, in its order."""

    def __init__(self, alphabet: str) -> None:
        self.alphabet = alphabet
        self.vocab_size = len(alphabet)
        points = code_points(alphabet)
        # Code point to id. The last slot stands for everything above the alphabet.
        self._ids = np.full(int(points.max()) + 2, -1, np.int32)
        self._ids[points] = np.arange(len(alphabet))

    def encode_array(self, text: str) -> np.ndarray:
        ids = self._ids.take(code_points(text), mode="clip")
        if len(ids) and ids.min() < 0:
            missing = text[int(ids.argmin())]
            raise UsageError(
                f"the char tokenizer has no {missing!r} (U+{ord(missing):04X}): it knows only the "
                f"{self.vocab_size} characters of the corpus it was made from. Remove that character, or "
                "train with --tokenizer byte or bpe:N, which take any text."
            )
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.alphabet[i] for i in ids if 0 <= i < self.vocab_size)

    def to_json(self) -> str:
        return tokenizer_json.dump(tokenizer_json.for_alphabet(self.alphabet))


class LibraryTokenizer(Tokenizer):
    """Any other tokenizer.json, run by the `tokenizers` library."""

    def __init__(self, spec: dict[str, Any], origin: str, eos_token: str | None = None) -> None:
        import tokenizers

        try:
            plain = tokenizer_json.undecorated(spec)
            self.backend = tokenizers.Tokenizer.from_str(json.dumps(plain))
            self.vocab_size = max(self.backend.get_vocab(with_added_tokens=True).values(), default=-1) + 1
        except Exception as error:  # the library raises nothing more specific
            raise UsageError(f"{origin} is not a usable tokenizer.json ({error}). {_CHOICES}") from None
        if not self.vocab_size:
            raise UsageError(f"{origin} has no vocabulary. Train it first, or use --tokenizer bpe:N.")
        self.eos_id = tokenizer_json.settle_eos(plain, spec, self.backend.token_to_id, eos_token)
        self.pre_tokenizer = plain.get("pre_tokenizer")
        self._json = tokenizer_json.dump(plain)

    def encode_array(self, text: str) -> np.ndarray:
        text.encode("utf-8")  # the library's own complaint about a lone surrogate does not name it
        try:
            return np.array(self.backend.encode(text, add_special_tokens=False).ids, np.uint32)
        except Exception as error:
            raise _cannot_encode(error) from None

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        """On all cores, and without the interpreter's lock."""
        try:
            encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise _cannot_encode(error) from None
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode([int(i) for i in ids], skip_special_tokens=False)

    def to_json(self) -> str:
        return self._json


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def load(spec: str) -> Tokenizer:
    """`byte`, a tokenizer.json, a folder that has one, or a name on the Hugging Face hub.

    It has the added tokens that only the files beside it name, as in `transformers`.
    """
    if spec == "byte":
        return ByteTokenizer()
    if spec == "char" or spec.startswith("bpe:"):
        raise UsageError(f"the {spec} tokenizer is made from a corpus. Give the tokenizer.json of its run.")
    path = Path(os.path.expanduser(spec))
    if spec and os.path.isdir(path):
        path /= "tokenizer.json"
        if not path.is_file():
            raise UsageError(f"the folder {spec} has no tokenizer.json. {_CHOICES}")
    elif not os.path.isfile(path):
        if not hub.is_name(spec):
            raise UsageError(f"the tokenizer {spec!r} does not exist. {_CHOICES}")
        path = hub.download(spec, "tokenizer.json", *_BESIDE) / "tokenizer.json"
        if not path.is_file():
            raise UsageError(f"the model {spec} has no tokenizer.json. {_CHOICES}")
    if path.suffix == ".model":
        raise UsageError(f"{path} is a SentencePiece model. Give the same model's tokenizer.json instead.")
    try:
        config, *others = (_read_if_there(path.with_name(name)) for name in _BESIDE)
        added = tokenizer_json.named_tokens(config, *others)
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(
            f"one of {', '.join(_BESIDE)} beside {path} is damaged ({error}). Repair or remove it."
        ) from None
    eos = tokenizer_json.token_entry(config.get("eos_token"))
    return _parse(decode.read_text(path), str(path), eos["content"] if eos else None, added)


def looks_like_tokenizer(path: str) -> bool:
    """Whether a file is meant as a tokenizer.json rather than as text. It reads only the start."""
    file = Path(os.path.expanduser(path))
    if file.name.lower() == "tokenizer.json":
        return not os.path.isdir(file)  # even if missing or broken, so that the error says tokenizer
    try:
        head = decode.read_head(file) if os.path.isfile(file) else b""
    except UsageError:
        return False
    start = head.decode(decode.encoding_of(head), "replace").lstrip("\ufeff \t\r\n")
    return bool(
        re.match(r'\{\s*"(version|truncation|added_tokens|normalizer|pre_tokenizer|model)"\s*:', start)
        and re.search(r'(?<!\\)"(added_tokens"\s*:\s*\[|pre_tokenizer"\s*:|vocab"\s*:\s*[\[{])', start)
    )


def _parse(
    text: str, origin: str, eos_token: str | None = None, added: Sequence[dict[str, Any]] = ()
) -> Tokenizer:
    try:
        spec = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{origin} is not valid JSON ({error}). {_CHOICES}") from None
    if not isinstance(spec, dict) or not isinstance(spec.get("model"), dict):
        raise UsageError(f'{origin} is not a tokenizer.json: it has no "model". {_CHOICES}')
    try:
        spec = tokenizer_json.with_tokens(spec, added)
    except Exception as error:  # the library raises nothing more specific
        raise UsageError(f"{origin} is not a usable tokenizer.json ({error}). {_CHOICES}") from None
    plain = tokenizer_json.undecorated(spec)  # transformers adds a post-processor when it saves one of ours
    if plain == tokenizer_json.for_bytes():
        return ByteTokenizer()
    if alphabet := tokenizer_json.alphabet_of(plain):
        return CharTokenizer(alphabet)
    return LibraryTokenizer(spec, origin, eos_token)


def _read_if_there(path: Path) -> dict[str, Any]:
    return dict(json.loads(decode.read_text(path))) if path.is_file() else {}


def _cannot_encode(error: Exception) -> UsageError:
    return UsageError(
        f"the tokenizer cannot encode this text ({error}). Use one that takes any text: byte or bpe:N."
    )
