"""Runs that an earlier release stored, and whose corpus gives other ids now that its reading has been corrected."""

import shlex
from collections.abc import Callable

from samestep.checkpoint import hf_files
from samestep.checkpoint.hf_files import Files
from samestep.checkpoint.manifest import Manifest
from samestep.checkpoint.saved import stored_hf_files
from samestep.config.flags import TrainConfig
from samestep.data.config import DataConfig
from samestep.data.corpus import Corpus
from samestep.data.sources import select
from samestep.errors import UsageError
from samestep.files import free_name
from samestep.run import run_folder
from samestep.run.resume import read_run_config

CORRECTED = (
    "an earlier samestep stored this run, "
    "and the reading of conversations and of start tokens has been corrected since"
)


def may_be_corrected(stored_format: int, chat: bool | None, files: Files) -> bool:
    return stored_format < 2 and bool(chat or hf_files.start_ids(files))


def reads_otherwise(checkpoint: Manifest, now: DataConfig, read: Callable[[DataConfig], Corpus]) -> bool:
    """Whether the corrections change the ids of this checkpoint's corpus, or refuse it. It may have moved to `now`."""
    if checkpoint["format"] >= 2 or not (checkpoint.path / run_folder.CONFIG).is_file():
        return False
    stored = _stored_data(checkpoint)
    data = next(filter(_is_there, (stored, now)), None)
    if not data or not may_be_corrected(checkpoint["format"], stored.chat, stored_hf_files(checkpoint)):
        return False
    try:
        return read(data).fingerprint != checkpoint["recipe"]["corpus"]
    except UsageError:
        return True


def cannot_resume(checkpoint: Manifest, now: DataConfig, cause: UsageError | None = None) -> UsageError:
    """`cause` is the reason why the corpus is now refused, if it is."""
    run, stored = checkpoint.path.parents[1], _stored_data(checkpoint)
    out = free_name(run.absolute().with_name(f"{run.absolute().name}-continued"))
    words = ["samestep", "train", *(now.corpus if now.corpus != stored.corpus else ())]
    words += ["--val", *now.val] if now.val != stored.val else []
    command = shlex.join([*words, "--from", str(checkpoint.path), "--out", str(out)])
    if cause:
        return UsageError(
            f"cannot resume {run}: {CORRECTED}. {cause}. Once that is mended, go on with: {command}"
        )
    return UsageError(
        f"cannot resume {run}: {CORRECTED}. Its corpus no longer gives the ids that it was trained on. "
        f"Continue it on the right ones, with its optimizer's state and its schedule: {command}"
    )


def _stored_data(checkpoint: Manifest) -> DataConfig:
    return TrainConfig.of(read_run_config(checkpoint.path / run_folder.CONFIG)).data


def _is_there(data: DataConfig) -> bool:
    try:
        select(data, lambda remark: None)
    except UsageError:
        return False
    return True
