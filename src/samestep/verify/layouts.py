"""Which layouts to try on this machine."""

from dataclasses import asdict, dataclass, replace
from typing import Literal

from samestep.mesh import hardware, limits
from samestep.run import assemble
from samestep.run.memory import estimate
from samestep.run.spec import RunSpec

CPU_RANKS = 4  # tried on any CPU: ranks that share a core are slower, but give the same bits
REFERENCE_COPIES = 12  # fp32 copies of the model that following a run takes


@dataclass(frozen=True)
class Layout:
    ranks: int = 1
    tp: int = 1
    zero: Literal[0, 1, 2, 3] = 1
    recompute: bool = False
    shared_memory: bool = True

    @staticmethod
    def of(spec: RunSpec) -> "Layout":
        layout = spec.config.layout
        return Layout(spec.ranks, layout.tp, layout.zero, layout.recompute, layout.shared_memory)

    @property
    def dp(self) -> int:
        return self.ranks // self.tp

    @property
    def flags(self) -> str:
        others = {
            f"--tp {self.tp}": self.tp > 1,
            f"--zero {self.zero}": self.zero != 1,
            "--recompute": self.recompute,
        }
        others["--no-shared-memory"] = not self.shared_memory
        return " ".join([f"--ranks {self.ranks}", *(flag for flag, given in others.items() if given)])

    def apply(self, spec: RunSpec) -> RunSpec:
        layout = replace(spec.config.layout, **asdict(self))
        return replace(spec, ranks=self.ranks, config=replace(spec.config, layout=layout))


BASELINE = Layout()
BESIDE_DDP = Layout(2, zero=0, shared_memory=False)  # the nearest of ours to what DDP does


def most_ranks(spec: RunSpec) -> int:
    workers = hardware.workers(spec.device, spec.config.kernels.threads)
    return workers if spec.device == "cuda" else max(workers, CPU_RANKS)


def candidates(spec: RunSpec) -> list[Layout]:
    """Every way of exchanging and of sharding at least once, rather than every combination."""
    most, slices = most_ranks(spec), spec.config.step.slices or 1
    busiest = min(hardware.workers(spec.device, spec.config.kernels.threads), spec.micro_batches)
    layouts = [Layout(recompute=True)] if spec.model.can_recompute else []
    # Two numbers add up alike in either order, so only a third rank can show a wrong order.
    layouts += [Layout(2), Layout(2, shared_memory=False), BESIDE_DDP, Layout(3 if most > 2 else 2, zero=0)]
    layouts += [Layout(3 if most > 2 else 2, zero=2), Layout(2, zero=3, shared_memory=False), Layout(busiest)]
    widths = [tp for tp in range(2, min(slices, most) + 1) if slices % tp == 0]
    layouts += [Layout(tp, tp) for tp in widths]
    layouts += [Layout(2 * tp, tp, shared_memory=False) for tp in widths[:1]]
    return [layout for layout in layouts if layout.ranks <= most]


def fits(spec: RunSpec, layout: Layout, followed: bool = False) -> bool:
    """By the estimate that --dry-run shows. `followed` adds a reference beside each rank."""
    needs, reference = estimate(replace(layout.apply(spec), stop_after=1)), 0.0  # a trial saves nothing
    if followed:
        logits = spec.micro_batch * spec.model.seq * spec.model.vocab_size
        reference = 4 * (REFERENCE_COPIES * sum(assemble.parameter_counts(spec.model)) + 3 * logits)
        reference += 2 * estimate(BASELINE.apply(spec)).tensors["activations"]  # in fp32, at worst
    if spec.device == "cuda":
        return needs.rank + reference <= hardware.gpu_memory()
    return needs.host + layout.ranks * reference <= limits.host_memory()
