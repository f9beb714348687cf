"""What a `ModelSpec` expects by default of a network that samestep initialises itself."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn


class LanguageModel(nn.Module, ABC):
    """Built from one frozen dataclass of JSON values, with parameters left uninitialised."""

    config: Any  # has at least `vocab_size` and `seq`

    @abstractmethod
    def initial(self, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """The whole fp32 parameter `name` before training, on the CPU."""

    @abstractmethod
    def is_embedding(self, name: str) -> bool:
        """True for token and position tables and the output head, which Muon leaves to AdamW."""

    @abstractmethod
    def forward(self, ids: Tensor) -> Tensor:
        """[rows, length] ids -> [rows, length, vocab] logits."""
