import re

from helpers import command

from samestep.config.file import TYPES


def flags_in(text):
    return {name.replace("-", "_") for name in re.findall(r"^│ --([\w-]+)", text, re.MULTILINE)}


def test_the_help_is_short_and_the_rest_comes_on_request():
    short, full = command("train --help"), command("train --help-all")
    assert short.status == full.status == 0
    assert len(short.out.splitlines()) < 80 and "--help-all" in short.out
    assert (
        {"out", "resume", "steps", "init", "ranks"} < flags_in(short.out) - {"help_all"} < flags_in(full.out)
    )
    assert TYPES.keys() <= flags_in(full.out)
