"""From an argument to its files, in one order on every system, and what their names say of them."""

import functools
import glob
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from samestep.data import cache, decode
from samestep.errors import UsageError

LeaveOut = Callable[[Path, str], None]  # told of each path that is not read, and why

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather")
# train.py and test.py are no splits, so only names that end like these can be.
_DATA_SUFFIXES = (*RECORD_SUFFIXES, ".bin", ".txt", ".raw", ".tokens", "")
# The Hugging Face hub's words for them.
_SPLITS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def listing(paths: Sequence[object], most: int = 10) -> str:
    rest = f" and {len(paths) - most:,} more" if len(paths) > most else ""
    return ", ".join(map(str, paths[:most])) + rest


def _unpacked_name(name: str) -> str:
    stem, last = os.path.splitext(name)
    return stem if last.lower() in decode.COMPRESSED_SUFFIXES else name


def suffix(path: Path) -> str:
    """In lower case, and before any that says how the file is compressed."""
    return os.path.splitext(_unpacked_name(path.name))[1].lower()


def _order(path: Path) -> tuple[list[str], bytes]:
    """The same on every file system and locale, and the same after a file is compressed."""
    parts = [*path.parts[:-1], _unpacked_name(path.name)]
    names = [os.fsencode(part).decode("utf-8", "surrogateescape") for part in parts]
    return [unicodedata.normalize("NFC", name) for name in names], os.fsencode(path)


def expand(argument: str, leave_out: LeaveOut) -> list[Path]:
    """The files of a folder or a glob, without runs, the token cache or hidden files."""
    name = os.path.expanduser(argument)
    if os.path.isdir(name):
        matches = [name]
    elif os.path.exists(name):
        raise UsageError(
            f"{argument} is a pipe or a device, and a corpus is read more than once. Save it to a file."
        )
    elif not re.search(r"[*?[]", name):
        raise UsageError(f"the corpus {argument!r} does not exist. Give a file, a folder or a glob.")
    elif not (matches := glob.glob(name, recursive=True)):
        raise UsageError(f"no file matches {argument!r}. Check the pattern and the current folder.")
    else:
        # What a folder's walk would leave out, a wildcard does too.
        fixed = Path(os.path.dirname(re.split(r"[*?[]", name)[0]))
        ours = functools.cache(
            lambda folder: fixed in folder.parents and (_is_run(folder) or _is_cache(folder))
        )
        matches = [match for match in matches if not any(map(ours, Path(match).parents))]
    found: set[Path] = set()
    visited: set[str] = set()
    for match in sorted(map(Path, matches), key=_order):
        found.update(_walk(match, visited, leave_out))
    return sorted(found, key=_order)


def _is_run(folder: Path) -> bool:
    """A run kept inside its corpus must not change that corpus as it trains."""
    has = [os.path.exists(folder / name) for name in ("config.toml", "metrics.jsonl", "checkpoints")]
    return has[0] and any(has[1:])


def _is_cache(folder: Path) -> bool:
    return os.path.realpath(folder) == os.path.realpath(cache.entries())


def _walk(path: Path, visited: set[str], leave_out: LeaveOut) -> Iterator[Path]:
    if os.path.isfile(path):
        yield path
        return
    if not os.path.isdir(path):
        return leave_out(path, "neither a file nor a folder")
    real = os.path.realpath(path)
    if real in visited or _is_cache(path):  # links can lead in a circle
        return
    visited.add(real)
    try:
        children = [path / name for name in os.listdir(path) if not name.startswith(".")]
    except OSError as error:
        raise UsageError(f"cannot list {path}: {error.strerror}. Check its permissions.") from None
    if _is_run(path):
        return leave_out(path, "a training run")
    tokenized = path / "train.bin" in children
    for child in sorted(children, key=_order):
        if tokenized and suffix(child) != ".bin":
            leave_out(child, "not a token file, beside a train.bin")
        else:
            yield from _walk(child, visited, leave_out)


def is_metadata(path: Path) -> bool:
    """Whether `datasets` wrote this file about the data, or as a cache of a `map` over it."""
    if path.name in ("dataset_info.json", "dataset_infos.json", "dataset_dict.json"):
        return True
    beside = path.name == "state.json" or (path.name.startswith("cache-") and path.suffix == ".arrow")
    return beside and path.with_name("dataset_info.json").exists()


def is_paperwork(path: Path) -> bool:
    """A README, a licence or the hub's loading script: text in a folder of text, but not beside a data set."""
    named = re.fullmatch(r"(readme|licen[cs]e|citation|notice)(\.(md|txt|rst|cff|bib))?", path.name.lower())
    return bool(named) or path.name == f"{path.parent.name}.py"


def split_named(name: str) -> str | None:
    """The split in a name such as `c4-train.00001.json`. None if the name has the words of no split, or of several."""
    words = re.split("[^a-z]+", name.lower())
    found = [
        split for split, pattern in _SPLITS.items() if any(re.fullmatch(pattern, word) for word in words)
    ]
    return found[0] if len(found) == 1 else None


def splits(paths: list[Path], argument: str) -> dict[Path, str | None]:
    """Each file's split by the names in its path, or None for a file in none. Empty if there are no splits."""
    if len(paths) < 2:
        return {}
    root = os.path.commonpath(paths)
    found: dict[Path, str | None] = {}
    for path in paths:
        parts = path.relative_to(root).parts
        if is_paperwork(path) or suffix(path) not in (*_DATA_SUFFIXES, ".md"):
            found[path] = None
            continue
        names = parts[:-1] if suffix(path) == ".md" else parts
        found[path] = next(filter(None, map(split_named, names)), None)
    named = [path for path in paths if found[path]]
    others = [path for path in paths if not found[path] and not is_paperwork(path)]
    present = {found[path] for path in named}
    if "train" in present and len(present) > 1:
        if len(unnamed := [path for path in others if suffix(path) in _DATA_SUFFIXES]) > len(named):
            raise UsageError(
                f"in {argument}, a few files are named like splits ({listing(named, 3)}) and most are not "
                f"({listing(unnamed, 3)}). Name the files to train on, and give those to validate on to --val."
            )
        return found
    # A test.txt among notes is a note, but a test.jsonl among other records is a split.
    all_records = all(suffix(path) in (*RECORD_SUFFIXES, ".bin") for path in [*named, *others])
    if all_records and "train" not in present and len(present) + bool(others) > 1:
        return found | dict.fromkeys(others, "train")
    return {}
