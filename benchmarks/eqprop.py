"""Speed, gradient quality and memory of the equilibrium rules, on the weights of a finished run.

    samestep train corpus.txt --rule eqprop --out RUN
    python benchmarks/eqprop.py RUN

A step is the gradient of one global batch, cut into the run's micro-batches, on one CPU thread. The update,
which is the same for all, is left out. Contenders take turns on each batch.
"""

import argparse
import statistics
import time
from dataclasses import fields, replace
from pathlib import Path

import torch

from samestep.config.file import read_config
from samestep.engine.evaluation import to_micro_batch
from samestep.engine.objective import MicroBatch
from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.model import EquilibriumTransformer
from samestep.eqprop.rule import make_rule
from samestep.errors import SamestepError
from samestep.mesh.hardware import keep_freed_memory
from samestep.models.saved import open_model
from samestep.run.spec import Request, RunSpec, resolve_run

RECIPE = read_config(Path(__file__).parents[1] / "examples" / "eqprop-reference.toml")
REFERENCE = EqpropConfig(**{f.name: RECIPE[f.name] for f in fields(EqpropConfig) if f.name in RECIPE})
BARE = EqpropConfig(jacreg=0.0, res_every=0)
CONTENDERS = {
    "reference recipe": ("eqprop", REFERENCE),
    "reference, --holofast --sdpa": ("eqprop", replace(REFERENCE, holofast=True, sdpa=True)),
    "default": ("eqprop", EqpropConfig()),
    "default, no penalty or probe": ("eqprop", BARE),
    "adjoint, no penalty or probe": ("adjoint", BARE),
    "bptt, no penalty or probe": ("bptt", BARE),
}
# In fp64, and by Euler, whose equilibrium is the one that evaluation uses.
ORACLE = replace(BARE, solver="euler", t1max=1000, res_est=1e-7, t2=250, t2sel=0)


def micro_batches(spec: RunSpec, step: int) -> list[MicroBatch]:
    """The run's batch at a step."""
    source = spec.dataset()
    rows, size = source.rows(step, 0, source.batch), spec.micro_batch
    return [
        to_micro_batch(rows[start : start + size], torch.device("cpu"), step=step, first_row=start)
        for start in range(0, len(rows), size)
    ]


def gradient(model: EquilibriumTransformer, name, config: EqpropConfig, batches: list[MicroBatch]):
    """Without the head, whose gradient needs no adjoint and would flatter every estimator."""
    rule = make_rule(name, model, config, seed=0)
    model.zero_grad()
    for batch in batches:
        rule.gradients(batch)
    return torch.cat([p.grad.flatten() for key, p in model.named_parameters() if key != "head"]).double()


def race(model, exact_model, spec: RunSpec, first_step: int, count: int, clock) -> None:
    for name, config in CONTENDERS.values():
        gradient(model, name, config, micro_batches(spec, first_step))  # warm up
    seconds, cosines = ({label: [] for label in CONTENDERS} for _ in range(2))
    for step in range(first_step, first_step + count):
        batches = micro_batches(spec, step)
        exact = gradient(exact_model, "adjoint", ORACLE, batches)
        for label in list(CONTENDERS)[:: 1 if step % 2 else -1]:
            began = clock()
            estimate = gradient(model, *CONTENDERS[label], batches)
            seconds[label].append(clock() - began)
            cosines[label].append(float(torch.cosine_similarity(estimate, exact, dim=0)))

    print("| step | median s | speed-up, medians | speed-up, totals | median cosine | least cosine |")
    print("|---|---|---|---|---|---|")
    base = seconds["reference recipe"]
    for label, (_, config) in CONTENDERS.items():
        median = statistics.median(seconds[label])
        ratios = f"{statistics.median(base) / median:.2f}× | {sum(base) / sum(seconds[label]):.2f}×"
        # A penalty changes the gradient on purpose, so only the same step without it has a cosine.
        penalised = config.jacreg and config.reg_delay < first_step + count
        quality = (
            "– | –" if penalised else f"{statistics.median(cosines[label]):.4f} | {min(cosines[label]):.4f}"
        )
        print(f"| {label} | {median:.3f} | {ratios} | {quality} |")


def peak_mib(model: EquilibriumTransformer, name, config: EqpropConfig, batch: MicroBatch) -> float:
    """The most that torch's allocator holds at once during one micro-batch, beyond the weights."""
    model.zero_grad()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as found:
        make_rule(name, model, config, seed=0).gradients(batch)
    events = [event for event in found.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max()) / 2**20


def memory(model: EquilibriumTransformer, batch: MicroBatch, lengths=(20, 80, 320)) -> None:
    table = {"default": [], "reference recipe": [], "bptt": []}
    shape = model.config
    for steps in lengths:
        model.config = replace(shape, t1=steps)
        # Each phase is held to that many steps, by a limit and a tolerance that cannot be met.
        knobs = {"t1": steps, "t1max": steps, "free_iters": steps, "free_tol": 1e-30, "t2sel": steps}
        knobs |= {"nudge_iters": steps, "nudge_tol": 1e-30}
        for label, peaks in table.items():
            name, config = CONTENDERS.get(label, ("bptt", BARE))
            peaks.append(peak_mib(model, name, replace(config, **knobs), batch))
    model.config = shape
    print(f"| peak MiB, {len(batch.inputs)} sequences | " + " | ".join(f"{n} steps" for n in lengths) + " |")
    print("|---" * (len(lengths) + 1) + "|")
    for label, peaks in table.items():
        print(f"| {label} | " + " | ".join(f"{peak:.1f}" for peak in peaks) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path, help="a folder that `samestep train --rule eqprop` wrote")
    parser.add_argument("--batches", type=int, default=20, help="a multiple of 10 counts the probe fairly")
    parser.add_argument("--cpu-time", action="store_true", help="not wall time; for a busy machine")
    args = parser.parse_args()

    torch.set_num_threads(1)
    keep_freed_memory()
    try:
        saved = open_model(args.run)
        spec = resolve_run(Request(out=args.run, resume=True))
    except SamestepError as error:
        parser.error(str(error))
    model, exact_model = saved.build(), saved.build().double()
    if not isinstance(model, EquilibriumTransformer):
        parser.error(f"{args.run} does not hold an equilibrium transformer")

    shape, step = model.config, (saved.step or 0) + 1
    print(
        f"Weights of step {saved.step}: width {shape.dim}, context {shape.seq}, {spec.config.step.sequences} "
        f"sequences in micro-batches of {spec.micro_batch}. {args.batches} batches, "
        f"{'CPU' if args.cpu_time else 'wall'} time, torch {torch.__version__}.\n"
    )
    race(
        model,
        exact_model,
        spec,
        step,
        args.batches,
        time.process_time if args.cpu_time else time.perf_counter,
    )
    print()
    memory(model, micro_batches(spec, step)[0])


if __name__ == "__main__":
    main()
