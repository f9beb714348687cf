"""The manual: its links lead somewhere, its flags exist, and its tutorials and main guides run."""

import contextlib
import functools
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import command
from models.support import publish_chat

from samestep.cli.main import COMMANDS, main
from samestep.config.file import ALIASES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w#-])--[a-z][a-z0-9-]*(?![\w…-])")


def read(path):
    return path.read_text(encoding="utf-8")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def prose(page):
    return FENCED.sub("", read(page))


def shell_blocks(page):
    return [body for language, body in FENCED.findall(read(page)) if language == "sh"]


# Links


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\(([^)]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_and_anchor_exists():
    broken = [
        f"{name_of(page)}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    listed = {target for target, _ in links(ROOT / "README.md")}
    assert not [name_of(page) for page in PAGES[1:] if page.resolve() not in listed]


def test_the_pages_that_the_code_names_exist():
    files = [
        path
        for folder in ("src", "tests", "examples", "scripts", "benchmarks")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".sh", ".toml", ".h", ".cpp")
    ]
    named = [(path, page) for path in files for page in re.findall(r"docs/[\w/-]+\.md", read(path))]
    assert named and not [f"{name_of(path)}: {page}" for path, page in named if not (ROOT / page).exists()]


# Flags

OF_OTHER_PROGRAMS = {"--nnodes", "--node-rank", "--rdzv-endpoint"}  # torchrun's


@functools.cache
def flags_of(name):
    """The flags in a command's full help."""
    trains = name in ("train", "verify")
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([name, "--help-all" if trains else "--help"])
    aliases = {"--help-all", *(f"--{each.replace('_', '-')}" for each in ALIASES)} if trains else set()
    return {*FLAG.findall(text.getvalue()), *aliases}


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=name_of)
def test_every_flag_exists(page):
    """A command's flags must be its own. One in the text may be any command's, or a script's that the page names."""
    unquoted = re.sub(r'".*?"', "", "".join(shell_blocks(page)))
    for line in unquoted.replace("\\\n", "").splitlines():
        if found := re.search(r"\bsamestep (\w+)(.*?)( -- | # |$)", line):
            assert found[1] in COMMANDS and set(FLAG.findall(found[2])) <= flags_of(found[1]), line
    known = OF_OTHER_PROGRAMS.union(*map(flags_of, COMMANDS))
    for script in re.findall(r"\b(?:benchmarks|examples|scripts)/[\w/]+\.py", read(page)):
        known |= set(FLAG.findall(read(ROOT / script)))
    assert not set(FLAG.findall(prose(page))) - known


# Commands

GUIDES = ["sweep", "fine-tune-from-csv", "out-of-memory", "check-a-run", "own-model", "post-training"]
RUNNABLE = [*sorted(ROOT.glob("docs/tutorials/*.md")), *(ROOT / f"docs/guides/{each}.md" for each in GUIDES)]
# Bash runs the page, but asks the test to run `samestep`, since a fork need not import torch again.
PRELUDE = r"""
set -euo pipefail
exec 3>&1 4<&0 >&2 </dev/null
samestep() { printf '%s\037' "$@" >&3; echo >&3; read -r <&4; }
pip() { :; }
"""
AT_MOST = {"--steps": 4, "--stop-after": 2, "--keep-every": 2, "--step": 3, "--max-new-tokens": 8}
TINY_SHAPE = ["--dim", "32", "--layers", "1", "--val-tokens", "400"]


def shrink(argv):
    """The same command with few steps, and if it makes a new model, a tiny one."""
    argv = [
        str(min(int(word), AT_MOST[flag])) if flag in AT_MOST else word
        for flag, word in zip(["", *argv], argv, strict=False)
    ]
    names_corpus = argv[0] == "train" and not argv[1].startswith("--")
    return argv + TINY_SHAPE if names_corpus and not {"--init", "--model"} & set(argv) else argv


@pytest.mark.parametrize("page", RUNNABLE, ids=name_of)
def test_the_commands_run(page, tmp_path, corpus):
    shutil.copy(corpus, tmp_path / "corpus.txt")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    publish_chat(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")  # a folder comes before the hub
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    ran = 0
    with subprocess.Popen(
        ["bash", "-c", PRELUDE + "".join(shell_blocks(page))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        text=True,
    ) as shell:
        for request in shell.stdout:
            argv = shrink(request.split("\037")[:-1])
            result = command(argv, cwd=tmp_path)
            assert result.status == 0, f"samestep {' '.join(argv)}\n{result.out}{result.err}"
            print(file=shell.stdin, flush=True)
            ran += 1
    assert ran and shell.returncode == 0


def test_the_readmes_contrast_holds():
    table = subprocess.check_output([sys.executable, ROOT / "examples" / "same_bits.py"], text=True)
    _, ddp, ours, gaps = zip(*(line.split() for line in table.splitlines()[1:]), strict=True)
    assert (len(set(ddp)), len(set(ours))) == (3, 1)
    assert max(map(float, gaps)) < 1e-5  # so DDP trains the same model, and only rounds differently
