"""Data that `samestep.train` is given in memory. It becomes a file in the run's folder, for resuming and auditing."""

import datetime
import glob
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from samestep import files
from samestep.data import hub
from samestep.errors import UsageError
from samestep.report.metrics import finite
from samestep.run.run_folder import CONFIG, check_out

FOLDER = "data"
_NAME = re.compile(r"(corpus|val)-[0-9a-f]{12}\.jsonl")


def is_location(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def names_files(value: Any) -> bool:
    """Whether this is a path, a glob or a hub data set, rather than a text."""
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    name = os.path.expanduser(value)
    is_glob = "*" in name and " " not in name and name.isprintable()
    return hub.is_dataset(value) or os.path.exists(name) or (is_glob and any(glob.iglob(name)))


def found_in(run: Path, path: str) -> str:
    """The run's own copy of a file that `SavedData` wrote, or any other path as it is."""
    own = Path(os.path.abspath(run), FOLDER, os.path.basename(path))
    return str(own) if _NAME.fullmatch(own.name) and own.is_file() else path


class SavedData:
    """Writes each piece of data as JSON Lines, named by its hash, so that the same data has the same name again."""

    def __init__(self, out: Path, text_field: str) -> None:
        self._folder, self._text_field = Path(os.path.abspath(out)) / FOLDER, text_field
        self.paths: list[Path] = []
        self._new_files: list[Path] = []
        self._new_folders: list[Path] = []  # the innermost first

    def path_of(self, data: Any, name: str) -> str:
        """Return a location as it is, and save anything else. `name` is the argument: corpus or val."""
        if is_location(data):
            return os.fspath(data)
        records, digest, count = self._records(data, name), hashlib.sha256(), 0
        check_out(self._folder.parent)
        self._new_folders += [each for each in (self._folder, *self._folder.parents) if not each.exists()]
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=self._folder) as scratch:
            with (draft := Path(scratch, name)).open("wb") as file:
                for count, record in enumerate(records, 1):
                    line = _line(record, f"item {count:,} of {name}")
                    digest.update(line)
                    file.write(line)
            if not count:
                raise UsageError(f"{name} is empty. A generator can be read only once")
            self.paths.append(path := self._folder / f"{name}-{digest.hexdigest()[:12]}.jsonl")
            if not path.exists():
                self._new_files.append(path)
            files.sync(draft)
            draft.replace(path)
        files.sync(self._folder)
        return str(path)

    def _records(self, data: Any, name: str) -> Iterator[Any]:
        if isinstance(data, Mapping):  # iterating it would give its keys, and those would pass for texts
            raise UsageError(
                f"{name} is a {type(data).__name__} with the keys {', '.join(map(str, list(data)[:8]))}. "
                "Give one split, as in data['train'], or a list of records"
            )
        if hasattr(data, "iloc") and hasattr(
            data, "columns"
        ):  # and so would the columns of a pandas DataFrame
            data = data.to_dict("records")
        if isinstance(data, bytes) or not isinstance(data, Iterable):
            raise UsageError(
                f"{name} must be a path, or texts, records or conversations, and is of type {type(data).__name__}"
            )
        if isinstance(data, list | tuple) and data and all(map(names_files, data)):
            raise UsageError(
                f"{name} is a list of files' names; give each as an argument, as in train(*paths)"
            )
        return map(self._record, data)

    def _record(self, item: Any) -> Any:
        if isinstance(item, str):
            return {self._text_field: item}
        return {"messages": list(item)} if isinstance(item, list | tuple) else item

    def remove_unused(self) -> None:
        """Leave nothing behind after a dry run or a refusal."""
        config = self._folder.parent / CONFIG
        used = config.read_bytes() if self._new_files and config.is_file() else b""
        for path in self._new_files:
            if path.name.encode() not in used:
                path.unlink(missing_ok=True)
        for folder in self._new_folders:
            if folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()


def _line(record: Any, where: str) -> bytes:
    if not isinstance(record, Mapping):
        raise UsageError(
            f"{where} is of type {type(record).__name__}; give a text, a dict or a list of messages"
        )
    try:
        return json.dumps(finite(dict(record)), default=_plain).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{where} cannot be saved as JSON: {error}. Remove that column") from None


def _plain(value: Any) -> Any:
    """JSON's form of what a table's cells often hold."""
    if hasattr(value, "tolist"):  # NumPy's and torch's
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise TypeError(f"it holds a value of type {type(value).__name__}")
