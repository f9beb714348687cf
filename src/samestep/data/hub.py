"""Files by name from the Hugging Face hub."""

import re
from pathlib import Path
from typing import Any

from samestep.errors import UsageError


def is_name(spec: str) -> bool:
    """Whether this could name a hub model. A mistyped file name should not go to the network."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", spec, re.ASCII)) and not spec.lower().endswith(
        (".json", ".model", ".txt", ".gz")
    )


def download(name: str, *patterns: str) -> Path:
    """The folder in the hub's local cache that has the model's files which match, all of one revision."""
    from huggingface_hub import snapshot_download, utils

    class Progress(utils.tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})  # no bar for what is cached or small

    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), tqdm_class=Progress))
    except Exception as error:  # each version of the client has its own HTTP library's errors
        reason = " ".join(str(error).split())
        raise UsageError(
            f"{name!r} is not here, and fetching it from Hugging Face failed: {reason}"
        ) from None
