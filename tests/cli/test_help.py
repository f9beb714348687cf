import json
import re
import runpy
from pathlib import Path

import pytest
from helpers import command

from samestep.cli.catalog import flags_of
from samestep.cli.main import COMMANDS
from samestep.config.file import TYPES
from samestep.config.flags import SECTIONS
from samestep.config.request import Request
from samestep.run.plan import choose_start

ROOT = Path(__file__).parents[2]


def flags_in(text):
    return {name.replace("-", "_") for name in re.findall(r"^│ --([\w-]+)", text, re.MULTILINE)}


def test_the_help_is_short_and_the_rest_comes_on_request():
    short, full = command("train --help"), command("train --help-all")
    assert short.status == full.status == 0
    assert len(short.out.splitlines()) < 100 and "--help-all" in short.out
    assert (
        {"out", "resume", "steps", "init", "ranks"} < flags_in(short.out) - {"help_all"} < flags_in(full.out)
    )
    assert TYPES.keys() <= flags_in(full.out)


def test_no_help_shows_a_placeholder_as_its_default():
    for name in COMMANDS:
        result = command(name, "--help-all")
        assert result.status == 0 and not re.search(r"None(?! of)|default: |Default: \.", result.out), name


@pytest.mark.parametrize(
    ("flags", "case"), [({"chat": True}, "conversations"), ({"rule": "eqprop"}, "eqprop")]
)
def test_the_help_has_each_default_that_a_kind_of_run_brings(flags, case, tmp_path):
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Ahoy"}]
    (tmp_path / "a.jsonl").write_text(
        json.dumps({"messages": turns} if "chat" in flags else {"text": "Hello"})
    )
    start = choose_start(Request(flags | {"corpus": (str(tmp_path / "a.jsonl"),)}), print, print)
    applied = start.draft[-1].config.settings()
    told = {each.name: each for section in SECTIONS.values() for each in flags_of(section)}
    assert case in told["steps"].default
    for name, value in applied.items():
        if name not in (*flags, "corpus") and value != told[name].field.default:
            text = told["steps" if name == "epochs" else name].default
            clause = next(clause for clause in text.split(";") if case in clause)
            assert "not" in clause if value is False else f" {value:g} " in clause, name


def test_the_reference_and_the_keywords_are_in_step_with_the_flags():
    for path, text in runpy.run_path(ROOT / "scripts/write_flags.py")["generated"]().items():
        is_current = path.read_text(encoding="utf-8") == text
        assert is_current, f"{path.relative_to(ROOT)} is stale; run ./dev python scripts/write_flags.py"
