"""Explain a run that crashed, stalled or could not be observed."""

import re
import signal

from samestep.check import stacks
from samestep.check.record import Run
from samestep.check.result import Finding, Report

_GPU = re.compile(
    r"(?i)cuda|nccl|accelerator device|torch\.accelerator|device_ids|nvidia|triton|flash.attn|\bgpus?\b"
)
_NO_CPU_KERNEL = re.compile(r"(?i)NotImplementedError.*(cpu|sharding)|not implemented for '")
_ON_ANY_DEVICE = ("FileNotFoundError", "NameError")
_WORLD_SIZE = re.compile(r"(?is)^(Assertion|Value|Runtime)Error.*(world.?size|num.processes)")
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


def _error(run: Run) -> str:
    """The exception that ended the run, and the script's line nearest to it."""
    facts = [run.traces[rank].facts for rank in crashed(run)[:1]]
    return "".join(f"{each.error} {each.error_at.partition(' ')[2]}" for each in facts if each.error)


def may_want_gpus(run: Run) -> bool:
    """Could the script get further if it were told that there are GPUs?"""
    if "gpu" in run.flags or run.stalled:
        return False
    gave_up = not run.steps or "joined" not in run.flags
    return bool(_GPU.search(_error(run))) or (gave_up and "looked for gpus" in run.flags)


def same_error(a: Run, b: Run) -> bool:
    """Did both end in one error, which has nothing to do with GPUs?"""
    guard = _error(a).startswith("AssertionError") and "joined" not in a.flags  # on the number of GPUs
    return _error(a) == _error(b) != "" and not _GPU.search(_error(a)) and not guard


def _our_limit(run: Run, reason: str) -> str | None:
    """`reason`, explained, if the crash may come from how we ran the script."""
    error = _error(run)
    if run.traces[crashed(run)[0]].facts.error_is_ours:
        return f"the script could not be observed: {reason}"
    if not run.steps and _WORLD_SIZE.search(error):
        return f"the script may need another number of ranks (see --ranks): {reason}"
    if (
        ("fake cuda" in run.flags and not error.startswith(_ON_ANY_DEVICE))
        or ("gpu" not in run.flags and _NO_CPU_KERNEL.search(error))
        or ("gloo for nccl" in run.flags and "gloo" in error.lower())
    ):
        return f"the script asks for a GPU, and on the CPU {reason}"
    return None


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
        elif limit := _our_limit(run, reason):
            report.doubt(limit, "run")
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
