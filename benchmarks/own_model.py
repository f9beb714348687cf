"""A user's module through `--model`, against DDP on the same module: a plain GPT-2 of the `medium` size, on 2 ranks.

    python benchmarks/own_model.py [--rounds N] [--no-bf16] [--gloo]

Both live in the same processes and take turns, and the ratio is the median over the rounds.
"""

import argparse
import statistics
import time

import plain_gpt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.config.request import Request
from samestep.mesh.launch import launch
from samestep.run.job import connect_for
from samestep.run.plan import resolve_run
from samestep.run.spec import RunSpec
from samestep.run.trainer import Trainer

VOCAB, SEQ, BATCH, RANKS = 50257, 256, 8, 2


class Net(plain_gpt.Gpt):
    def __init__(self, vocab_size: int) -> None:
        super().__init__(vocab_size, dim=384, heads=12, layers=12, seq=SEQ)

    def forward(self, ids: Tensor) -> Tensor:
        return F.linear(self.layers(self.tokens(ids) + self.places.weight), self.tokens.weight)


def race(spec: RunSpec, rounds: int) -> dict[str, list[float]]:
    with connect_for(spec) as mesh:
        trainer = Trainer(spec, mesh)
        trainer.start()
        model = nn.parallel.DistributedDataParallel(Net(VOCAB), gradient_as_bucket_view=True)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)

        def ddp_step() -> None:
            batch = trainer.batches.load(trainer.steps_done, mesh.rank)
            with torch.autocast("cpu", enabled=spec.config.kernels.bf16):
                loss = F.cross_entropy(model(batch.inputs).flatten(0, 1), batch.targets.flatten())
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        seconds: dict[str, list[float]] = {"ours": [], "DDP": []}
        for _ in range(rounds + 1):
            for name, step in (("ours", trainer.step), ("DDP", ddp_step)):
                began = time.perf_counter()
                step()
                seconds[name].append(time.perf_counter() - began)
        return {name: each[1:] for name, each in seconds.items()}  # the first round warms up


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--bf16", action=argparse.BooleanOptionalAction, help="default: if the CPU has it")
    parser.add_argument(
        "--gloo", action="store_true", help="exchange over Gloo, as DDP does, not shared memory"
    )
    options = parser.parse_args()
    flags = {"model": f"{__file__}:Net", "ops": "reference", "device": "cpu", "vocab_size": VOCAB, "seq": SEQ}
    flags |= {"batch": BATCH, "micro_batch": BATCH // RANKS, "ranks": RANKS}
    flags |= {"bf16": options.bf16, "shared_memory": not options.gloo}
    seconds = launch(race, RANKS, resolve_run(Request(flags)), options.rounds)[0]
    for name, each in seconds.items():
        print(
            f"  {name:6}{statistics.median(each) * 1e3:9.1f} ms ({min(each) * 1e3:.1f} to {max(each) * 1e3:.1f})"
        )
    ratio = statistics.median(ours / ddp for ours, ddp in zip(*seconds.values(), strict=True))
    print(f"medium, through --model with --ops reference: step time over DDP's {ratio:.3f}")
