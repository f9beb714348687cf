"""Which text a run reads, and how."""

import math
from dataclasses import dataclass, field
from typing import Literal

from samestep.data.chat.fields import parse_mapping
from samestep.errors import UsageError, require, retry


@dataclass(frozen=True)
class DataConfig:
    """The text and its tokens."""

    ROLE = "files"

    corpus: tuple[str, ...] = ()
    """Files, folders, globs or hf://datasets/OWNER/NAME. With none, Python's own reference text."""
    tokenizer: str = field(default="byte", metadata={"role": "fixed"})
    """byte, char, bpe:N (trained on the corpus), a tokenizer.json, or a Hugging Face name. Default: byte, or that of
    --init."""
    encoding: str | None = None
    """The encoding of text files that have no byte-order mark. Default: UTF-8."""
    text_field: str = "text"
    """The field or column that holds a record's text. '' reads JSON and CSV files as plain text."""
    chat: bool | None = None
    """The records are conversations. Default: if the first is one, and has no text field or the model a template."""
    fields: tuple[str, ...] = ()
    """Which columns make a conversation, each as NAME=COLUMN: prompt=question completion=answer."""
    chat_template: str | None = None
    """chatml, plain, none, a .jinja file, or a model to take it from. Default: that of --init."""
    val_tokens: int | None = field(default=None, metadata={"role": "recipe"})
    """Tokens to validate on; 0 for none. Default: all of --val, or the last tenth, at most 2**20."""
    val: tuple[str, ...] = ()
    """Files, folders or globs to validate on, each with a loss of its own."""
    weights: tuple[float, ...] = field(default=(), metadata={"role": "recipe"})
    """Mix the corpus arguments in these proportions, one number for each."""
    token_bytes: Literal[2, 4] | None = None
    """The width of an id in .bin files with no header. Default: from their first ids."""

    def __post_init__(self) -> None:
        require(self, ("val_tokens",), lambda value: value >= 0, "at least 0")
        if parse_mapping(self.fields) and self.chat is False:
            raise UsageError(
                "--fields maps the columns of conversations, so it cannot go with --no-chat", retry(chat=None)
            )
        if self.val and self.val_tokens == 0:
            raise UsageError(
                "--val names files to validate on and --val-tokens 0 turns validation off; keep one",
                retry(val_tokens=None),
                retry(val=None),
            )
        if self.weights and len(self.weights) != len(self.corpus):
            raise UsageError(
                f"--weights has {len(self.weights)} numbers for {len(self.corpus)} corpus arguments; give one for "
                "each, and put a glob in quotes so that it counts as one"
            )
        if self.weights and not (any(self.weights) and all(0 <= each < math.inf for each in self.weights)):
            raise UsageError(f"--weights must be finite, at least 0 and not all 0, not {self.weights}")
