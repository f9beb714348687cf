"""The run folder, and the one rule on what may be replaced or removed.

samestep replaces or removes only what it wrote, and only for the run that it was asked to continue. So a new run
needs every name in `OURS` to be free, nothing is written among another run's names, and a file that may have been
ours but no longer reads is renamed, not replaced.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from samestep import files
from samestep.checkpoint.manifest import CHECKPOINTS, MANIFEST, complete
from samestep.checkpoint.model_file import KEPT_BASE, model_path
from samestep.checkpoint.session import LOCK, lock
from samestep.errors import UsageError, instead, retry
from samestep.report.metrics import METRICS, SUMMARY

CONFIG = "config.toml"
TOKENIZER = "tokenizer.json"
BEST = "best"
RESCUE_LOCK = ".rescue-lock"  # held by the survivors of a lost rank while they save
SAVED = ".saved"  # empty; there once the run has had a checkpoint
LAUNCHERS = ".launchers"  # the torchrun agents that began the run, one a line
OURS = (CHECKPOINTS, KEPT_BASE, METRICS, SUMMARY, CONFIG, TOKENIZER, BEST)
RUNS = Path("runs")


def default_folder(resume: bool) -> Path:
    """The next runs/N, or to resume, the latest."""
    taken = [int(path.name) for path in RUNS.glob("*") if re.fullmatch(r"\d+", path.name)]
    return RUNS / str(max(max(taken, default=0) + (not resume), 1))


def holds_run(folder: Path) -> bool:
    return os.path.exists(folder / CONFIG) and any(os.path.exists(folder / n) for n in (METRICS, CHECKPOINTS))


def is_checkpoint(folder: Path) -> bool:
    return os.path.exists(folder / MANIFEST) and any(folder.glob("rank*.safetensors"))


def begun_by(launcher: str, out: Path | None) -> Path | None:
    """The run that this torchrun agent began, in `out` or else in runs/. A restart may continue no other."""
    for folder in [out] if out else RUNS.glob("*"):
        with contextlib.suppress(OSError):
            if launcher.encode() in (folder / LAUNCHERS).read_bytes().split():
                return folder
    return None


def note_launchers(out: Path, launchers: Sequence[str]) -> None:
    files.write_text(out / LAUNCHERS, "".join(f"{launcher}\n" for launcher in sorted(set(launchers))))


def refuse_if_taken(out: Path) -> None:
    """Before a new run."""
    if holds_run(out):
        raise UsageError(
            f"{out} already holds a run; add --resume to continue it, or choose another --out",
            retry("To continue it", resume=True),
            retry("To start another", out=files.beside(out, "2")),
        )
    for name in OURS:
        if os.path.lexists(out / name):
            raise UsageError(
                f"a run in {out} would overwrite its {name}; choose another --out",
                retry(out=files.free_name(out / "run")),
            )


def refuse_if_checkpoints_are_gone(out: Path) -> None:
    """Starting again from step 0 would empty the metrics of a run that had come further."""
    if not complete(out / CHECKPOINTS) and ((out / SUMMARY).exists() or (out / SAVED).exists()):
        raise UsageError(
            f"the run in {out} has saved before, but {out / CHECKPOINTS} holds no checkpoint now. Restore one, "
            "or start again in another --out",
            instead("To start again", "train", "--config", out / CONFIG, "--out", files.beside(out, "again")),
        )


def check_out(out: Path) -> None:
    if owner := _owner(out):
        what, run = "a checkpoint" if is_checkpoint(out) else f"inside {owner}", _run_above(out)
        remedy = f"to continue that run, give --out {run} --resume" if run else "choose another"
        raise UsageError(
            f"--out {out} is {what}, which only its own run may change; {remedy}",
            *([retry(out=run, resume=True)] if run else []),
        )


def check_ckpt(path: Path, out: Path, new: bool) -> None:
    """`path` is the file for the best model, and `new` whether this run has yet to write there."""
    real, home = _real(path), _real(out)
    if real != model_path(home / BEST):
        if owner := _owner(path, home):
            raise UsageError(f"{owner} is one of a run's own files; choose another --ckpt", retry(ckpt=None))
        if home.is_relative_to(real):
            raise UsageError(
                f"--ckpt {path} would be the run folder, or hold it; choose another", retry(ckpt=None)
            )
    if new and os.path.lexists(path):
        raise UsageError(f"{path} already exists; choose another --ckpt, or move it away", retry(ckpt=None))
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        flag = "--out" if real.is_relative_to(home) else "--ckpt"
        raise UsageError(f"cannot use {path}: {folder} is not a writable folder; choose another {flag}")


def check_corpus(paths: Sequence[str]) -> None:
    """Other trainers spell it `--resume CHECKPOINT`, which would make the checkpoint our corpus."""
    for path in map(Path, paths):
        run, owner = _run_above(path), _owner(path)
        stored = path.suffix == ".safetensors" or (owner and owner.name not in OURS[1:-1])
        if stored or holds_run(path):
            resume = [instead("To continue that run", "train", "--out", run, "--resume")] if run else []
            anew = instead("To start a new run from its weights", "train", "CORPUS", "--init", path)
            raise UsageError(f"{path} holds a run or a model, not a corpus", *resume, anew)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _run_above(path: Path) -> Path | None:
    return next((folder for folder in (_real(path), *_real(path).parents) if holds_run(folder)), None)


def _owner(path: Path, also: Path | None = None) -> Path | None:
    """The checkpoint, or the file or folder of a run, that `path` is or lies in. `also` is a run to be."""
    for each in (_real(path), *_real(path).parents):
        named = each.name in (*OURS, LOCK, RESCUE_LOCK, SAVED, LAUNCHERS)
        if is_checkpoint(each) or (named and (each.parent == also or holds_run(each.parent))):
            return each
    return None


@contextlib.contextmanager
def claim(out: Path, best: Path) -> Iterator[None]:
    """Hold the folder and the best model's place for one run. The system drops a lock when its holder dies."""
    with contextlib.ExitStack() as stack:
        if _real(best) != model_path(_real(out) / BEST):
            beside = best.with_name(f".{best.name}.samestep-lock")
            stack.callback(lock(beside, best, "choose another --ckpt").release)
            stack.callback(beside.unlink, missing_ok=True)
        stack.callback(lock(out / LOCK, out, "choose another --out").release)
        yield
