"""Models and data sets by name from the Hugging Face hub. NAME@REVISION names a branch, a tag or a commit."""

import contextlib
import fnmatch
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from samestep.errors import UsageError

DATASETS = "hf://datasets/"
_DATASET = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(@(?:refs/\w+/)?[\w.%-]+)?(?:/(.*))?", re.ASCII)


def is_name(spec: str) -> bool:
    """Whether this could name a hub model. A mistyped file name should not go to the network."""
    is_file = spec.lower().endswith((".json", ".model", ".txt", ".gz"))
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?", spec, re.ASCII)) and not is_file


def is_dataset(argument: str) -> bool:
    return argument.startswith("hf://")


def download(name: str, *patterns: str, kind: str = "model") -> Path:
    """The folder in the hub's local cache that has the files which match. Its name is their commit."""
    from huggingface_hub import snapshot_download, utils

    class Progress(utils.tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})  # no bar for what is cached or small

    repository, _, revision = name.partition("@")
    try:
        return Path(
            snapshot_download(
                repository,
                repo_type=kind,
                revision=revision or None,
                allow_patterns=list(patterns),
                tqdm_class=Progress,
            )
        )
    except Exception as error:  # each version of the client has its own HTTP library's errors
        reason = " ".join(str(error).split())
        raise UsageError(
            f"{name!r} is not here, and fetching it from Hugging Face failed: {reason}"
        ) from None


def at_commit(name: str, folder: Path) -> str:
    """The name that will always mean the files which `download` has put in `folder`."""
    return f"{name.partition('@')[0]}@{folder.name}"


def without_commit(name: str) -> str:
    return re.sub(r"@[0-9a-f]{40}\b", "", name)


def _dataset(argument: str) -> tuple[str, str]:
    """The repository with its revision, if one is named, and the path inside it."""
    if not (match := _DATASET.fullmatch(argument)):
        raise UsageError(
            f"{argument} names no data set; write {DATASETS}OWNER/NAME, and perhaps @REVISION or /PATH"
        )
    return match[1] + (match[2] or "").replace("%2F", "/"), (match[3] or "").strip("/")


def pinned_dataset(argument: str) -> str:
    """The same argument with the commit that it means now."""
    name, inside = _dataset(argument)
    if without_commit(name) == name:
        name = at_commit(name, download(name, "README.md", kind="dataset"))
    return f"{DATASETS}{name}/{inside}".rstrip("/")


def dataset_files(argument: str) -> list[Path]:
    """Download a data set's default subset, or the subset, folder, file or glob that the argument ends in."""
    name, inside = _dataset(argument)
    card = download(name, "README.md", kind="dataset") / "README.md"
    subsets = _subsets(card)
    if not inside and len(subsets) > 1 and "default" not in subsets:
        raise UsageError(
            f"{argument} has the subsets {', '.join(subsets)}; name one, as in {argument}/{min(subsets)}"
        )
    patterns = subsets.get(inside or ("default" if len(subsets) != 1 else min(subsets)))
    patterns = patterns or ([inside, f"{inside}/*"] if inside else ["*"])
    folder = download(at_commit(name, card.parent), *patterns, kind="dataset")
    # The cache may also hold files that another command asked for.
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    wanted = {
        each for pattern in patterns for each in fnmatch.filter(names, pattern) if "/." not in f"/{each}"
    }
    if not wanted:
        raise UsageError(f"{argument} has no files; check the path against the data set's page")
    return [folder / each for each in sorted(wanted)]


def _subsets(card: Path) -> dict[str, list[str]]:
    """The patterns of each subset's files, by the `configs` in the header of the data set's README."""
    from huggingface_hub import metadata_load

    configs: Sequence[Any] = []
    with contextlib.suppress(FileNotFoundError):
        try:
            configs = (metadata_load(card) or {}).get("configs") or []
        except ValueError as error:
            raise UsageError(
                f"the header of {card} cannot be read ({error}); download the data set's files"
            ) from None
    subsets = {}
    for config in (each for each in configs if isinstance(each, dict)):
        patterns = list(_patterns(config.get("data_files"))) or [
            f"{config.get('data_dir', '')}/*".lstrip("/")
        ]
        subsets[str(config.get("config_name", "default"))] = patterns
        if config.get("default"):
            subsets["default"] = patterns
    return subsets


def _patterns(data_files: Any) -> Iterable[str]:
    if isinstance(data_files, str):
        return [data_files.replace("**/", "*")]
    if isinstance(data_files, dict):
        return _patterns(data_files.get("path"))
    return [pattern for each in data_files or () for pattern in _patterns(each)]
