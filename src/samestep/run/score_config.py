"""The flags of `samestep eval`."""

from dataclasses import dataclass
from typing import Literal

from samestep.errors import UsageError, flag, require, retry


@dataclass(frozen=True)
class ScoreConfig:
    """What is measured, and how."""

    held_out: bool = False
    """Measure only CORPUS's validation split: the run's own, or else what a new run would hold out."""
    reward: tuple[str, ...] = ()
    """FILE.py:NAME. Complete each record's prompt, and give the mean reward in place of the loss."""
    max_new_tokens: int | None = None
    """With --reward, the most tokens in a completion. Default: the run's, or 256."""
    temperature: float = 0.0
    """With --reward, at which completions are drawn; 0 always takes the likeliest token, as validation does."""
    seed: int = 0
    """Of the completions, at a temperature above 0."""
    encoding: str | None = None
    """The encoding of text files that have no byte-order mark. Default: UTF-8."""
    token_bytes: Literal[2, 4] | None = None
    """The width of an id in .bin files with no header."""
    text_field: str | None = None
    """The field of JSON Lines and Parquet records that holds the text. Default: text."""
    chat: bool | None = None
    """The records are conversations. Default: if the first is one, and has no text field or the model a template."""
    fields: tuple[str, ...] = ()
    """Which columns make a conversation, each as NAME=COLUMN: prompt=question completion=answer."""
    chat_template: str | None = None
    """chatml, plain, none, a .jinja file, or a model to take it from. Default: the model's own."""
    seq: int | None = None
    """Tokens in a window. Default: the run's context, and at most 512 for a Hugging Face model."""
    t1: int | None = None
    """For a model that relaxes to an equilibrium: the Euler steps to take. Default: the run's."""
    bf16: bool | None = None
    """Compute in bf16. Default: if the run did."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes the GPUs if there are any."""
    ranks: int | None = None
    """Processes; the result does not depend on it. Default: one for each GPU or core that has work."""

    def __post_init__(self) -> None:
        require(self, ("seq", "t1", "ranks"), lambda value: value >= 1, "at least 1")
        require(self, ("seq", "t1", "ranks"), lambda value: value < 1 << 31, "below 2**31")
        require(self, ("max_new_tokens",), lambda value: 1 <= value <= 1 << 20, "from 1 to 2**20")
        require(self, ("temperature",), lambda value: value >= 0, "at least 0")
        for name in ("max_new_tokens", "temperature", "seed"):
            if getattr(self, name) and not self.reward:
                raise UsageError(f"{flag(name)} has no effect without --reward", retry(**{name: None}))
