"""Which files a corpus is made of, in what order, and what kind each one is."""

import functools
import glob
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from samestep.data import cache, decode, records, token_files
from samestep.data.config import DataConfig
from samestep.data.tokenizer import looks_like_tokenizer
from samestep.errors import UsageError

Kind = Literal["text", "json lines", "json", "parquet", "tokens"]


@dataclass(frozen=True)
class Source:
    path: Path
    kind: Kind
    encoding: str = "utf-8"
    field: str = ""

    def records(self, field: str | None = None) -> records.Records:
        """Each record with its place in the file. With a `field`, the records may lack all others."""
        if self.kind == "parquet":
            return records.parquet(self.path, field)
        return (records.json_file if self.kind == "json" else records.json_lines)(self.path, self.encoding)

    def documents(self) -> Iterator[Iterable[str]]:
        """Each document as a run of blocks, so that one may be larger than memory."""
        if self.kind == "text":
            yield decode.stream_text(self.path, self.encoding)
            return
        for where, record in self.records(self.field):
            text = records.text_of(record, self.field, where)
            yield [text[start : start + decode.BLOCK] for start in range(0, len(text), decode.BLOCK)]


def find(config: DataConfig, notify: Callable[[str], None]) -> list[Source]:
    """The corpus's files: arguments in the order given, folders and globs sorted by name."""
    encoding = None if config.encoding is None else decode.codec_name(config.encoding)
    sources, seen = [], set()
    binary, repeated, tokenizers, overruled = [], [], [], []
    for argument in config.corpus:
        paths, named = _expand(argument, notify)
        only_bin = all(_suffix(path) == ".bin" for path in paths)
        for path in paths:
            real = os.path.realpath(path)
            if real in seen:
                repeated.append(path)
                continue
            seen.add(real)
            if not named and _suffix(path) == ".json" and looks_like_tokenizer(str(path)):
                tokenizers.append(path)
            elif (source := _classify(path, encoding, config.text_field, named, only_bin)) is None:
                binary.append(path)
            else:
                sources.append(source)
                is_text = source.kind not in ("parquet", "tokens")
                if encoding and is_text and not source.encoding.startswith(encoding):
                    overruled.append(path)
    if not sources:
        if binary:
            raise UsageError(
                f"the corpus has only binary files: {listing(binary)}. Give plain text, JSON Lines, Parquet "
                "or .bin token files; unpack archives and convert PDF or Word files first."
            )
        raise UsageError(f"there are no text files in {', '.join(config.corpus)}. Give a file of text.")
    for paths, remark in (
        (binary, "skipped as binary"),
        (tokenizers, "skipped as a tokenizer, not text"),
        (repeated, "given more than once, read once"),
        (overruled, f"read as the Unicode they are, not as {encoding}"),
    ):
        if paths:
            notify(f"{remark}: {listing(paths)}")
    return sources


def listing(paths: list[Path], most: int = 10) -> str:
    rest = f" and {len(paths) - most:,} more" if len(paths) > most else ""
    return ", ".join(map(str, paths[:most])) + rest


def _unpacked_name(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in decode.COMPRESSED_SUFFIXES else name


def _suffix(path: Path) -> str:
    return os.path.splitext(_unpacked_name(path.name))[1].lower()


def _order(path: Path) -> tuple[list[str], bytes]:
    """The same on every file system and locale, and the same after a file is compressed."""
    parts = [*path.parts[:-1], _unpacked_name(path.name)]
    names = [os.fsencode(part).decode("utf-8", "surrogateescape") for part in parts]
    return [unicodedata.normalize("NFC", name) for name in names], os.fsencode(path)


def _expand(argument: str, notify: Callable[[str], None]) -> tuple[list[Path], bool]:
    """An argument's files, and whether it named one outright."""
    name = os.path.expanduser(argument)
    if os.path.isfile(name):
        return [Path(name)], True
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
        found.update(_walk(match, visited, notify))
    return sorted(found, key=_order), False


def _is_run(folder: Path) -> bool:
    """A run kept inside its corpus must not change that corpus as it trains."""
    has = [os.path.exists(folder / name) for name in ("config.toml", "metrics.jsonl", "checkpoints")]
    return has[0] and any(has[1:])


def _is_cache(folder: Path) -> bool:
    return os.path.realpath(folder) == os.path.realpath(cache.entries())


def _walk(path: Path, visited: set[str], notify: Callable[[str], None]) -> Iterator[Path]:
    if os.path.isfile(path):
        yield path
        return
    if not os.path.isdir(path):
        notify(f"skipped as neither a file nor a folder: {path}")
        return
    real = os.path.realpath(path)
    if real in visited or _is_cache(path):  # links can lead in a circle
        return
    visited.add(real)
    try:
        names = {name for name in os.listdir(path) if not name.startswith(".")}
    except OSError as error:
        raise UsageError(f"cannot list {path}: {error.strerror}. Check its permissions.") from None
    if _is_run(path):
        notify(f"skipped as a training run, not text: {path}")
        return
    if "train.bin" in names and any(_suffix(Path(name)) != ".bin" for name in names):
        notify(f"{path} has a train.bin, so only its .bin token files are read")
        names = {name for name in names if _suffix(Path(name)) == ".bin"}
    for child in sorted((path / name for name in names), key=_order):
        yield from _walk(child, visited, notify)


def _classify(path: Path, asked: str | None, field: str, named: bool, only_bin: bool) -> Source | None:
    """What a file holds, or None for a binary one."""
    head, suffix = decode.read_head(path), _suffix(path)
    if suffix == ".parquet" or head.startswith(b"PAR1\x15"):
        return Source(path, "parquet", field=field)
    if suffix == ".bin":
        # Among other files a .bin could be anything; a zip is a PyTorch checkpoint.
        meant = only_bin or path.name in ("train.bin", "val.bin") or token_files.has_header(head)
        return Source(path, "tokens") if meant and not head.startswith(b"PK\x03\x04") else None
    encoding = decode.encoding_of(head, asked)
    # One old file among UTF-8 ones needs --encoding, and that must not garble the others.
    if not encoding.startswith("utf-") and decode.is_utf8_beyond_ascii(path):
        encoding = "utf-8"
    if decode.is_binary(head, encoding):
        return None
    if suffix not in (".jsonl", ".ndjson", ".json"):
        return Source(path, "text", encoding)
    start = head.decode(encoding, "replace").lstrip("\ufeff \t\r\n")
    if suffix == ".json":
        if not named and f'"{field.split(".")[-1]}"' not in start:
            return Source(path, "text", encoding)  # a folder of code has JSON that is not records
        if start.startswith("[") or re.match(r"\{[^\r\n]*[,{[][ \t]*[\r\n]|\{[ \t]*[\r\n]", start):
            return Source(path, "json", encoding, field)
    if re.match(r"(\[\s*\{|\{[ \t]*[\r\n])", start):  # a list or an indented record, named .jsonl
        return Source(path, "json", encoding, field)
    return Source(path, "json lines", encoding, field)
