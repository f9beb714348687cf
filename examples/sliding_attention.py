"""A transformer whose attention is changed: each token sees only a window, with ALiBi in place of positions.

    samestep train --model examples/sliding_attention.py:Net --model-args window=16 --steps 200 --out runs/sliding
    samestep sample runs/sliding --model examples/sliding_attention.py:Net

Nothing here knows about samestep. The layers are in an nn.ModuleList, which --zero 3 and --recompute go by.
"""

import torch
import torch.nn.functional as F
from torch import nn


class SlidingAttention(nn.Module):
    def __init__(self, dim, heads, window):
        super().__init__()
        self.heads, self.window = heads, window
        self.qkv, self.out = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim, bias=False)

    def forward(self, x):
        q, k, v = (
            self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )  # [rows, heads, length, width]
        places = torch.arange(x.shape[1], device=x.device)
        distance = places[:, None] - places  # how far each key lies behind each query
        slopes = 2 ** (-8 * torch.arange(1, self.heads + 1, device=x.device) / self.heads)
        bias = (-slopes[:, None, None] * distance).masked_fill(
            (distance < 0) | (distance >= self.window), -torch.inf
        )
        return self.out(F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, dim, heads, window):
        super().__init__()
        self.attention = nn.Sequential(nn.RMSNorm(dim, 1e-6), SlidingAttention(dim, heads, window))
        self.mlp = nn.Sequential(
            nn.RMSNorm(dim, 1e-6), nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim)
        )

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(x)


class Net(nn.Module):
    def __init__(self, vocab_size, dim=128, heads=4, layers=4, window=32):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, dim)
        self.blocks = nn.ModuleList(Block(dim, heads, window) for _ in range(layers))
        self.norm = nn.RMSNorm(dim, 1e-6)
        self.head = nn.Linear(dim, vocab_size, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
