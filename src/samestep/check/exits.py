"""Explain a run that crashed, stalled or could not be observed."""

import re
import signal

from samestep.check import stacks
from samestep.check.record import Run
from samestep.check.result import Finding, Report

_GPU = re.compile(r"cuda|nccl|accelerator device|device_ids|nvidia|\bgpus?\b", re.IGNORECASE)
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Read error|Timed out waiting|Broken pipe")
_MISMATCH = re.compile(r"data size doesn't match|op\.preamble\.length|Detected mismatch between collectives")
_SAME_ORDER = (
    "Every rank must call the same collectives, in the same order and with the same shapes. Look for one "
    "under `if rank == 0`, and for ranks with different numbers of batches."
)


def crashed(run: Run) -> list[int]:
    """Ranks that ended badly, the likeliest cause first."""

    def order(rank: int) -> tuple[bool, float]:
        facts = run.traces[rank].facts
        return bool(_LOST_PEER.search(facts.error or "")), facts.error_time

    return sorted((rank for rank, end in enumerate(run.endings) if end.status and not end.done), key=order)


def wants_gpu(run: Run) -> bool:
    facts = [run.traces[rank].facts for rank in crashed(run)[:1]]
    if "gpu" in run.flags or run.steps or not facts or not facts[0].error:
        return False
    return bool(_GPU.search(facts[0].error + facts[0].error_at.partition(" ")[2]))


def unsupported(run: Run) -> str | None:
    return next((trace.facts.unsupported for trace in run.traces if trace.facts.unsupported), None)


def trouble(run: Run) -> str | None:
    """Why the run did not reach its end, in a clause."""
    if reason := unsupported(run):
        return reason
    for rank in crashed(run):
        facts, status = run.traces[rank].facts, run.endings[rank].status or 0
        if facts.error:
            place = f" at {facts.error_at}" if facts.error_at else ""
            return f"rank {rank} crashed{place}: {facts.error.splitlines()[0]}"
        if status < 0:
            return f"rank {rank} was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"rank {rank} exited with status {status}"
    if run.stalled:
        places = []
        for rank, end in enumerate(run.endings):
            place = "had ended" if end.status is not None else f"was {stacks.describe(end.stack)}"
            places.append(f"rank {rank} {'had taken every step' if end.done else place}")
        return "; ".join(places)
    return None


def check(run: Run, report: Report, timeout: float) -> None:
    reason = trouble(run)
    if reason is None:
        if run.steps:
            ended = not all(end.done for end in run.endings)
            report.passed("run", "the script ran to its end" if ended else "no rank crashed or hung")
        return
    culprit = next(iter(crashed(run)), 0)
    output = run.endings[culprit].output
    report.output = "\n".join(output.rstrip().split("\n")[-20:])
    step = len(run.traces[culprit].steps) + 1
    if unsupported(run):
        report.doubt(reason, "run")
    elif crashed(run):
        ended_well = [rank for rank, end in enumerate(run.endings) if end.status == 0]
        if any(_MISMATCH.search(end.output) for end in run.endings):
            report.fail(
                Finding(
                    "run", "collective-mismatch", f"Sizes differ in a collective: {reason}", _SAME_ORDER, step
                )
            )
        elif ended_well and _LOST_PEER.search(run.traces[culprit].facts.error or ""):
            message = f"Rank {ended_well[0]} ended while another still waited for it: {reason}"
            report.fail(Finding("run", "collective-mismatch", message, _SAME_ORDER, step))
        elif "fake cuda" in run.flags:
            report.doubt(f"the script asks for a GPU, and on the CPU {reason}", "run")
        else:
            remedy = "The error is the script's own; its output is below."
            report.fail(Finding("run", "crash", f"R{reason[1:]}", remedy, step))
    elif run.stalled == "deadlock" and "join" not in run.flags and not any(end.done for end in run.endings):
        report.fail(
            Finding(
                "run", "deadlock", f"The ranks wait for each other: {reason}.", _SAME_ORDER, run.steps + 1
            )
        )
    elif run.stalled == "deadlock":
        report.doubt(f"the ranks did not stop together: {reason}", "run")
    else:
        report.doubt(f"no step within {timeout:g} s (raise --timeout if it is only slow): {reason}", "run")
