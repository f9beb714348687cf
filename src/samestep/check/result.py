"""What a check found, as data and as lines of text."""

import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from samestep.errors import EXIT_STATUS

FORMAT = 1
CHECKS = ("run", "replicas", "reduction", "samples", "shuffle", "gradients", "schedule", "weights")


@dataclass(frozen=True)
class Finding:
    check: str
    code: str
    message: str
    remedy: str
    step: int | None = None  # from 1; 0 is before the first step
    tensor: str | None = None
    ratio: float | None = None  # ranks ÷ single process, where a plain factor explains the difference


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "failed", "not checked"]
    detail: str


@dataclass
class Report:
    script: str
    ranks: int
    strict: bool = False
    steps: int = 0  # seen on every rank
    checks: dict[str, Outcome] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # each one rules out a pass
    notes: list[str] = field(default_factory=list)
    files_written: list[str] = field(default_factory=list)
    output: str = ""  # the last of what a process printed before it crashed or stalled

    def passed(self, check: str, detail: str) -> None:
        self.checks.setdefault(check, Outcome("passed", detail))

    def skip(self, reason: str, *checks: str) -> None:
        """Give a reason to those of `checks` that have no outcome yet."""
        for check in checks:
            self.checks.setdefault(check, Outcome("not checked", reason))

    def fail(self, finding: Finding) -> None:
        self.findings.append(finding)
        self.checks[finding.check] = Outcome("failed", finding.code)

    def doubt(self, reason: str, *checks: str) -> None:
        self.doubts.append(reason)
        self.skip(reason, *checks)

    @property
    def not_checked(self) -> list[str]:
        return [name for name in CHECKS if self.checks[name].status == "not checked"]

    @property
    def verdict(self) -> str:
        if self.findings:
            return "failed"
        return "cannot tell" if self.doubts or (self.strict and self.not_checked) else "passed"

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    def to_json(self) -> dict[str, Any]:
        checks = {name: asdict(self.checks[name]) for name in CHECKS}
        return {"format": FORMAT, "verdict": self.verdict, **asdict(self), "checks": checks}

    def lines(self) -> list[str]:
        lines = [f"{self.script}: {self.ranks} ranks, {count(self.steps, 'step')}", ""]
        previous = ""
        for name in CHECKS:
            outcome = self.checks[name]
            detail = "as above" if outcome.detail == previous else outcome.detail
            status = "FAILED" if outcome.status == "failed" else outcome.status
            lines += _wrap(f"  {name:11}{status:13}", detail)
            previous = outcome.detail
        for finding in self.findings:
            place = [finding.code]
            if finding.step is not None:
                place.append(f"step {finding.step}" if finding.step else "before step 1")
            if finding.tensor is not None:
                place.append(one_line(finding.tensor))
            lines += [
                "",
                ", ".join(place),
                *_wrap("  ", finding.message),
                *_wrap("  Remedy: ", finding.remedy),
            ]
        if self.output:
            # Marked, so that a script's output cannot pass for the report.
            lines += ["", "The script's last output:", *(f"  | {line}" for line in self.output.split("\n"))]
        notes = list(self.notes)
        if self.files_written:
            more = f" and {len(self.files_written) - 5} more" if len(self.files_written) > 5 else ""
            notes.append(f"the script wrote {', '.join(self.files_written[:5])}{more}")
        if notes:
            lines += ["", *(line for note in notes for line in _wrap("note: ", note))]
        return [*lines, "", *self._last_line()]

    def _last_line(self) -> list[str]:
        head, missing = f"{self.verdict}: ", self.not_checked
        if self.findings:
            return _wrap(head, ", ".join(finding.code for finding in self.findings))
        if self.doubts:
            return _wrap(head, self.doubts[0])
        made = f"{head}{len(CHECKS) - len(missing)} of {len(CHECKS)} checks made"
        return [f"{made}; not checked: {', '.join(missing)}" if missing else made]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def one_line(text: str) -> str:
    return text.replace("\n", "\\n")


def _wrap(head: str, text: str) -> list[str]:
    return textwrap.wrap(
        one_line(text),
        width=100,
        initial_indent=head,
        subsequent_indent=" " * len(head),
        break_long_words=False,
        break_on_hyphens=False,
    )
