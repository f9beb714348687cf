"""The baseline: a GPT-2 and a training loop in plain PyTorch, with nanoGPT's settings.

As a script it runs nanoGPT's CPU recipe, 2,000 steps on a text file, with its periodic evaluation.
"""

import math
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Layer(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(dim, bias=False) for _ in range(2))
        self.qkv, self.out = nn.Linear(dim, 3 * dim, False), nn.Linear(dim, dim, False)
        self.mlp = nn.Sequential(nn.Linear(dim, 4 * dim, False), nn.GELU(), nn.Linear(4 * dim, dim, False))

    def forward(self, x: Tensor) -> Tensor:
        pieces = self.qkv(self.norms[0](x)).chunk(3, -1)
        q, k, v = (piece.unflatten(-1, (self.heads, -1)).transpose(1, 2) for piece in pieces)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Gpt(nn.Module):
    def __init__(self, vocab_size: int, dim: int, heads: int, layers: int, seq: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocab_size, dim), nn.Embedding(seq, dim)
        self.layers = nn.Sequential(
            *(Layer(dim, heads) for _ in range(layers)), nn.LayerNorm(dim, bias=False)
        )
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                residual = name.endswith(("out.weight", "mlp.2.weight"))
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * layers if residual else 1))

    def forward(self, rows: Tensor) -> Tensor:
        logits = F.linear(self.layers(self.tokens(rows[:, :-1]) + self.places.weight), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def random_rows(tokens: Tensor, batch: int, seq: int) -> Tensor:
    return tokens[torch.randint(len(tokens) - seq, (batch, 1)) + torch.arange(seq + 1)]


def adamw(model: Gpt, fused: bool) -> torch.optim.AdamW:
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dims], "weight_decay": decay}
        for dims, decay in ((2, 0.1), (1, 0.0))
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=fused or None)


def stepper(
    model: Gpt, tokens: Tensor, batch: int, bf16: bool = False, tuned: bool = False
) -> Callable[..., float]:
    """One training step. `tuned` compiles the model and fuses the optimizer."""
    optimizer = adamw(model, tuned)
    forward = torch.compile(model) if tuned else model

    def step(lr: float = 1e-3) -> float:
        for group in optimizer.param_groups:
            group["lr"] = lr
        with torch.autocast("cpu", enabled=bf16):
            loss = forward(random_rows(tokens, batch, model.places.num_embeddings))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def gpu_stepper(model: Gpt, tokens: Tensor, batch: int, micro_batch: int) -> Callable[[], None]:
    """One training step with bf16 autocast, a compiled model and fused AdamW. The host never waits."""
    torch.set_float32_matmul_precision("high")
    optimizer, forward = adamw(model, fused=True), torch.compile(model)
    windows = tokens.unfold(0, model.places.num_embeddings + 1, 1).numpy()

    def step() -> None:
        for _ in range(batch // micro_batch):
            rows = torch.from_numpy(windows[np.random.randint(len(windows), size=micro_batch)])
            with torch.autocast("cuda", torch.bfloat16):
                loss = forward(rows.pin_memory().to("cuda", non_blocking=True))
            (loss * micro_batch / batch if micro_batch < batch else loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def characters(path: Path) -> Tensor:
    return torch.from_numpy(np.unique(np.frombuffer(path.read_bytes(), np.uint8), return_inverse=True)[1])


def recipe(path: Path) -> None:
    ids = characters(path)
    training, validation = ids.tensor_split([len(ids) * 9 // 10])
    torch.manual_seed(0)
    model = Gpt(int(ids.max()) + 1, dim=128, heads=4, layers=4, seq=64)
    step = stepper(model, training, 12)
    for done in range(2001):
        if done % 250 == 0:
            with torch.no_grad():
                means = [
                    np.mean([model(random_rows(t, 12, 64)).item() for _ in range(20)])
                    for t in (training, validation)
                ]
            print(f"step {done}: training {means[0]:.3f}, validation {means[1]:.3f}")
        if done < 2000:
            cosine = 1e-4 + 9e-4 * (1 + math.cos(math.pi * (done - 100) / 1900)) / 2
            step(1e-3 * (done + 1) / 100 if done < 100 else cosine)


if __name__ == "__main__":
    recipe(Path(sys.argv[1]))
