"""Initial weights and dropout from integer arithmetic: torch's generators differ from device to device."""

import math

import torch
from torch import Tensor

WORD = 0xFFFFFFFF
AT_ONCE = 1 << 16  # weights, to stay in cache


def random_words(places: Tensor, seed: Tensor) -> Tensor:
    """32 random bits for each int64 place below 2^32, given a 63-bit seed. No product overflows."""
    word = places
    for key in (seed & WORD, seed >> 32):
        word = word ^ key
        word = ((word ^ (word >> 16)) * 0x21F0AAAD) & WORD
        word = ((word ^ (word >> 15)) * 0x735A2D97) & WORD
    return word ^ (word >> 15)


def bell(shape: tuple[int, ...], deviation: float, seed: int) -> Tensor:
    """Nearly normal numbers on the CPU, each the sum of four uniform ones of 16 bits."""
    flat = torch.empty(math.prod(shape))
    for start in range(0, len(flat), AT_ONCE):
        piece = flat[start : start + AT_ONCE]
        words = random_words(torch.arange(2 * start, 2 * (start + len(piece))) & WORD, torch.tensor(seed))
        pairs = (words >> 16) + (words & 0xFFFF)
        piece.copy_((pairs[::2] + pairs[1::2] - 131070).float() * (deviation * math.sqrt(3) / 65536))
    return flat.view(shape)


def kept(numbers: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Dropout's mask, from a seed and a threshold: true where an element's word is at least the threshold."""
    places = torch.arange(math.prod(shape), device=numbers.device)
    return (random_words(places & WORD, numbers[0]) >= numbers[1]).view(shape)
