"""Which files are trained on, which are validated on, and which are left out and why."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from samestep.data import decode, folders, hub
from samestep.data.config import DataConfig
from samestep.data.folders import listing
from samestep.data.formats import Source, classify, is_report
from samestep.data.tokenizer import looks_like_tokenizer
from samestep.errors import UsageError

BINARY = "binary"


@dataclass(frozen=True)
class Selection:
    training: list[list[Source]]  # for each corpus argument
    validation: dict[str, list[Source]]  # by argument


def select(config: DataConfig, notify: Callable[[str], None], measuring: bool = False) -> Selection:
    """Arguments in the order given, folders and globs sorted by name. `notify` hears what is left out.

    With `measuring`, the corpus is to be scored, so a folder of splits gives its validation split.
    """
    chooser = _Chooser(config, notify)
    try:
        # First, so that a file which is also in the corpus's folder is not trained on.
        validation = {name: chooser.choose(name, "validation")[0] for name in dict.fromkeys(config.val)}
        chooser.taken = dict.fromkeys(chooser.taken, "named by --val")
        training = []
        for argument in config.corpus:
            sources, held_out = chooser.choose(argument, "validation" if measuring else "train")
            training.append(sources)
            if held_out:
                validation[argument] = held_out
    finally:
        for reason, paths in chooser.left_out.items():
            notify(f"left out, as {reason}: {listing(paths)}")

    needed = list(validation.items())
    if config.corpus:
        needed.append((", ".join(config.corpus), [source for sources in training for source in sources]))
    if config.weights:
        needed += zip(config.corpus, training, strict=True)
    for name, sources in needed:
        if not sources and (binary := chooser.left_out.get(BINARY)):
            raise UsageError(
                f"{name} has only binary files: {listing(binary)}. Give plain text, JSON Lines, CSV, Parquet, "
                "Arrow or .bin token files; unpack archives and convert PDF, Word or Excel files first. "
                "UTF-16 with no byte-order mark needs its --encoding."
            )
        if not sources:
            but = f" but those left out, as {' or '.join(chooser.left_out)}" if chooser.left_out else ""
            raise UsageError(f"there are no text files in {name}{but}. Give a file of text.")
    named = {folders.split_named(os.path.basename(name)): name for name in config.corpus}
    if "train" in named and (other := named.get("test") or named.get("validation")) and not measuring:
        notify(
            f"{other} is trained on, since it is named outright; give its folder instead, or give it to --val"
        )
    return Selection(training, validation)


class _Chooser:
    def __init__(self, config: DataConfig, notify: Callable[[str], None]) -> None:
        self.config, self.notify = config, notify
        self.left_out: dict[str, list[Path]] = defaultdict(list)
        self.taken: dict[str, str] = {}  # real paths, each with why it is not read again

    def leave_out(self, path: Path, reason: str) -> None:
        self.left_out[reason].append(path)

    def choose(self, argument: str, wanted: str) -> tuple[list[Source], list[Source]]:
        """An argument's files, of the `wanted` split if it has splits; and its validation split beside those."""
        if os.path.isfile(path := Path(os.path.expanduser(argument))):
            return self._sources([path], named=True), []
        paths = (
            hub.dataset_files(argument)
            if hub.is_dataset(argument)
            else folders.expand(argument, self.leave_out)
        )
        paths = self._without(paths, folders.is_metadata, "a description of the data")
        paths = self._without(paths, lambda path: _is_in_model(path, argument), "part of a model")
        if not (splits := folders.splits(paths, argument)):
            return self._sources(self._without_paperwork(paths)), []
        if wanted == "validation" and wanted not in splits.values():
            wanted = "test"
        validates = wanted == "train" and not self.config.val and self.config.val_tokens != 0
        members: dict[str | None, list[Path]] = {wanted: [], **({"validation": []} if validates else {})}
        for path, split in splits.items():
            if split in members:
                members[split].append(path)
            else:  # never opened
                self.leave_out(path, f"the {split} split" if split else "in no split")
        return self._sources(members[wanted]), self._sources(members["validation"]) if validates else []

    def _without(self, paths: list[Path], unwanted: Callable[[Path], bool], reason: str) -> list[Path]:
        gone = set(filter(unwanted, paths))
        for path in filter(gone.__contains__, paths):
            self.leave_out(path, reason)
        return [path for path in paths if path not in gone]

    def _without_paperwork(self, paths: list[Path]) -> list[Path]:
        """A README is text like any other only among other text, and without the header of a data set's card."""
        paperwork = list(filter(folders.is_paperwork, paths))
        if not paperwork or len(paths) == 1:
            return paths
        has_card = any(
            decode.read_head(path).lstrip(b"\xef\xbb\xbf").startswith(b"---") for path in paperwork
        )
        others = (path for path in paths if path not in paperwork)
        if has_card or not any(map(self._is_plain_text, others)):
            return self._without(paths, paperwork.__contains__, "a description of the data")
        return paths

    def _is_plain_text(self, path: Path) -> bool:
        head = decode.read_head(path)
        source = classify(path, head, self.config, named=True, only_bin=True)
        return source is not None and source.kind == "text" and not is_report(head)

    def _sources(self, paths: list[Path], named: bool = False) -> list[Source]:
        if not named:
            paths = self._without(paths, _is_tokenizer, "a tokenizer")
        sources, only_bin = [], all(folders.suffix(path) == ".bin" for path in paths)
        for path in paths:
            if (real := os.path.realpath(path)) in self.taken:
                self.leave_out(path, self.taken[real])
                continue
            self.taken[real] = "given more than once and read already"
            head = decode.read_head(path)
            decode.refuse_lfs_pointer(path, head)
            if not named and is_report(head):
                self.leave_out(path, "a report")
            elif (source := classify(path, head, self.config, named, only_bin)) is None:
                self.leave_out(path, BINARY)
            else:
                sources.append(source)
        return self._settle_lone_objects(sources) if self.config.text_field else sources

    def _settle_lone_objects(self, sources: list[Source]) -> list[Source]:
        """A .json without the text field is code among text, metadata among records, and else a record."""
        lone = {each.path for each in sources if each.kind == "text" and folders.suffix(each.path) == ".json"}
        others = [source for source in sources if source.path not in lone]
        if lone and any(source.kind == "text" for source in others):
            self.notify(
                f"read as plain text, with no field {self.config.text_field!r}: {listing(sorted(lone))}"
            )
        elif lone and others:
            self.left_out[f"having no field {self.config.text_field!r}"] += sorted(lone)
            return others
        elif lone:
            return [Source(each.path, "json", each.encoding, self.config.text_field) for each in sources]
        return sources


def _is_tokenizer(path: Path) -> bool:
    return folders.suffix(path) == ".json" and looks_like_tokenizer(str(path))


def _is_in_model(path: Path, argument: str) -> bool:
    """A model exported into its own corpus must not change that corpus."""
    marks = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
    return path.parent != Path(argument) and any(os.path.exists(path.parent / mark) for mark in marks)
