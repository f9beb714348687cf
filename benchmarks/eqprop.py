"""Speed, gradient quality and memory of the equilibrium rules, on the weights of a run.

    samestep train corpus.txt --preset eqprop --out RUN
    python benchmarks/eqprop.py RUN

A step is the gradient of one global batch, cut into the run's micro-batches, on one CPU thread or one GPU. The
update, which is the same for all, is left out. Contenders take turns on each batch.
"""

import argparse
import statistics
import time
from dataclasses import fields, replace
from pathlib import Path

import torch

from samestep.checkpoint.saved import open_model
from samestep.config.file import read_config
from samestep.config.request import Request
from samestep.data.micro_batches import MicroBatch
from samestep.engine.tensors import to_device
from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.transformer.model import EquilibriumTransformer
from samestep.eqprop.transformer.objective import TransformerObjective
from samestep.errors import SamestepError
from samestep.mesh import hardware
from samestep.mesh.mesh import Mesh
from samestep.run.plan import resolve_run
from samestep.run.trainer import Trainer

RECIPE = Path(__file__).parents[1] / "examples" / "eqprop-reference.toml"
BARE = {"jacreg": 0.0, "resreg": 0.0, "res_every": 0}
# In fp64. The free phase falls back to Euler at once, whose equilibrium is the one that evaluation uses.
ORACLE = {**BARE, "free_iters": 1, "t1max": 1000, "res_est": 1e-7, "nudge_tol": 1e-5, "nudge_iters": 300}
ORACLE |= {"damping": 0.5, "memory": 10, "t2sel": 1000}


def config_in(path: Path) -> EqpropConfig:
    flags = read_config(path).settings
    return EqpropConfig(
        **{each.name: flags[each.name] for each in fields(EqpropConfig) if each.name in flags}
    )


def contenders(own: EqpropConfig, device: str) -> dict[str, tuple[str, EqpropConfig]]:
    bare = replace(own, **BARE)
    table = {
        "reference recipe": ("eqprop", config_in(RECIPE)),
        "the run's step": ("eqprop", own),
        "without penalty or probe": ("eqprop", bare),
        "adjoint, likewise": ("adjoint", bare),
    }
    return table | (
        {"bptt, likewise": ("bptt", bare)} if device == "cpu" else {}
    )  # too large at a GPU's sizes


def wall_time() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def gradient(objective: TransformerObjective, batches: list[MicroBatch]) -> torch.Tensor:
    """Without the head, whose gradient needs no adjoint and would flatter every estimator."""
    objective.model.zero_grad()
    for batch in batches:
        objective.gradients(batch)
    return torch.cat([p.grad.flatten() for name, p in objective.model.named_parameters() if name != "head"])


def race(
    objectives: dict[str, TransformerObjective], oracle: TransformerObjective, steps: list, clock
) -> None:
    for objective in objectives.values():
        gradient(objective, steps[0])  # warm up
    seconds, cosines = ({label: [] for label in objectives} for _ in range(2))
    for turn, batches in enumerate(steps):
        exact = gradient(oracle, batches)
        for label in list(objectives)[:: 1 if turn % 2 else -1]:
            began = clock()
            estimate = gradient(objectives[label], batches)
            seconds[label].append(clock() - began)
            cosines[label].append(float(torch.cosine_similarity(estimate.double(), exact, dim=0)))

    print("| step | median s | speed-up, medians | speed-up, totals | median cosine | least cosine |")
    print("|---|---|---|---|---|---|")
    base = seconds["reference recipe"]
    for label, objective in objectives.items():
        median, found = statistics.median(seconds[label]), cosines[label]
        ratios = f"{statistics.median(base) / median:.2f}× | {sum(base) / sum(seconds[label]):.2f}×"
        # A penalty changes the gradient on purpose, so only the same step without it has a cosine.
        penalised = any(objective.monitor.penalty_weights(steps[-1][0].step))
        quality = "– | –" if penalised else f"{statistics.median(found):.4f} | {min(found):.4f}"
        print(f"| {label} | {median:.4f} | {ratios} | {quality} |", flush=True)


def peak_mib(objective: TransformerObjective, batch: MicroBatch) -> float:
    """The most that torch's CPU allocator holds at once during one micro-batch, beyond the weights."""
    objective.model.zero_grad()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as found:
        objective.gradients(batch)
    events = [event for event in found.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max()) / 2**20


def memory(model: EquilibriumTransformer, table: dict, batch: MicroBatch, lengths=(15, 60)) -> None:
    print(
        f"\n| peak MiB, {len(batch.inputs)} sequences | " + " | ".join(f"{n} steps" for n in lengths) + " |"
    )
    print("|---" * (len(lengths) + 1) + "|")
    for label in ("the run's step", "reference recipe", "bptt, likewise"):
        rule, config = table[label]
        peaks = []
        for steps in lengths:
            # Each phase is held to that many steps, by a limit and a tolerance that cannot be met.
            limits = dict.fromkeys(("t1", "t1max", "t2sel", "free_iters", "nudge_iters"), steps)
            held = replace(config, **limits, free_tol=1e-30, nudge_tol=1e-30)
            peaks.append(peak_mib(TransformerObjective(model, rule, held, 0), batch))
        print(f"| {label} | " + " | ".join(f"{peak:.1f}" for peak in peaks) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path, help="a folder that `samestep train --rule eqprop` wrote")
    parser.add_argument("corpus", nargs="*", help="the run's corpus, if it has moved")
    parser.add_argument("--batches", type=int, default=10, help="a multiple of 10 counts the probe fairly")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="not wall time; for a busy machine")
    args = parser.parse_args()

    device = torch.device("cuda:0" if args.device == "cuda" else "cpu")
    hardware.pin(device, 1)
    hardware.keep_freed_memory()
    try:
        saved = open_model(args.run)
        flags = {"device": "cpu"} | ({"corpus": tuple(args.corpus)} if args.corpus else {})
        spec = resolve_run(Request(flags, out=args.run, resume=True))
    except SamestepError as error:
        parser.error(str(error))
    model, exact_model = saved.build().to(device), saved.build().to(device, torch.float64)
    if not isinstance(model, EquilibriumTransformer):
        parser.error(f"{args.run} does not hold an equilibrium transformer")

    trainer, own = Trainer(spec, Mesh(torch.device("cpu"))), config_in(args.run / "config.toml")
    steps = [
        [
            to_device(trainer.batches.load(saved.step + ahead, index), device)
            for index in range(spec.micro_batches)
        ]
        for ahead in range(1, args.batches + 1)
    ]
    print(
        f"Weights of step {saved.step}: width {model.config.dim}, context {model.config.seq}, "
        f"{spec.config.step.sequences} sequences in micro-batches of {spec.micro_batch}. {args.batches} batches, "
        f"{'CPU' if args.cpu_time else 'wall'} time, {hardware.describe(device)}.\n"
    )
    table = contenders(own, args.device)
    objectives = {label: TransformerObjective(model, *each, 0) for label, each in table.items()}
    oracle = TransformerObjective(exact_model, "adjoint", EqpropConfig(**ORACLE), 0)
    race(objectives, oracle, steps, time.process_time if args.cpu_time else wall_time)
    if args.device == "cpu":
        memory(model, table, steps[0][0])


if __name__ == "__main__":
    main()
