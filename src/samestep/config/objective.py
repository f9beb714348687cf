"""What a run learns from: the next token, preferences or rewards."""

from dataclasses import dataclass, field
from typing import Literal

from samestep.errors import UsageError, require

# The flags that each objective takes.
FLAGS = {
    "cross-entropy": (),
    "dpo": ("dpo_beta",),
    "grpo": ("reward", "generations", "max_new_tokens", "temperature", "kl"),
}


def identity_of(stored: str) -> str:
    """A stored reward's NAME@HASH, which is the same wherever its file lies."""
    return stored.rpartition(":")[2]


@dataclass(frozen=True)
class ObjectiveConfig:
    """What the model learns from."""

    ROLE = "recipe"

    objective: Literal["cross-entropy", "dpo", "grpo"] = field(
        default="cross-entropy", metadata={"role": "fixed"}
    )
    """dpo learns from chosen and rejected replies, and grpo from the --reward of the model's own completions."""
    dpo_beta: float = 0.1
    """How closely DPO holds the model to its first weights."""
    reward: tuple[str, ...] = ()
    """FILE.py:NAME, a function with TRL's signature that scores completions. Several are added up."""
    generations: int = 8
    """Completions of each prompt, which GRPO compares with one another."""
    max_new_tokens: int = 256
    """The most tokens in a completion."""
    temperature: float = 1.0
    """At which completions are drawn."""
    kl: float = 0.0
    """The weight of GRPO's penalty for moving from the first weights, which TRL calls beta."""

    def __post_init__(self) -> None:
        require(self, ("dpo_beta",), lambda value: value > 0, "above 0")
        require(self, ("generations",), lambda value: 2 <= value <= 4096, "from 2 to 4,096")
        require(self, ("max_new_tokens",), lambda value: 1 <= value <= 1 << 20, "from 1 to 2**20")
        differ = "at least 0.01, since a prompt's completions must differ"
        require(self, ("temperature",), lambda value: value >= 0.01, differ)
        require(self, ("kl",), lambda value: value >= 0, "at least 0")
        if self.objective == "grpo" and not self.reward:
            raise UsageError(
                "--objective grpo needs a function that scores completions: --reward FILE.py:NAME"
            )

    @property
    def is_supervised(self) -> bool:
        return self.objective == "cross-entropy"

    @property
    def needs_reference(self) -> bool:
        """Whether the loss compares the model with its first weights."""
        return self.objective == "dpo" or (self.objective == "grpo" and self.kl > 0)

    @property
    def rows(self) -> int:
        """The rows of tokens for each of the things that --batch counts."""
        return {"dpo": 2, "grpo": self.generations}.get(self.objective, 1)

    @property
    def counted(self) -> str:
        """What --batch counts."""
        return {"dpo": "pair", "grpo": "prompt"}.get(self.objective, "sequence")

    @property
    def unused(self) -> list[str]:
        """The flags of the other objectives."""
        return [name for objective, names in FLAGS.items() if objective != self.objective for name in names]
