"""Writing a folder that transformers loads with no custom code."""

import json
from pathlib import Path
from typing import Any

from samestep import files
from samestep.checkpoint.model_file import write_weights
from samestep.data.tokenizer import Tokenizer
from samestep.errors import RunError, UsageError
from samestep.models.config import TransformerConfig
from samestep.models.hf_config import CONFIG, to_config_json
from samestep.models.hf_import import WEIGHTS
from samestep.models.locate import tokenizer_of
from samestep.models.saved import SavedModel


def export(saved: SavedModel, folder: Path) -> tuple[str, str]:
    """Into a new or empty folder. Returns the architecture's name and the weights' hash."""
    if not isinstance(saved.config, TransformerConfig):
        raise UsageError(
            f"{saved.name} is an equilibrium transformer, which relaxes one block to a fixed point, and "
            "transformers has no such architecture. Use it with `samestep sample` and `samestep eval`"
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already exists, and nothing is overwritten; name a new or empty folder")
    tokenizer = tokenizer_of(saved)
    config = to_config_json(saved.config, tokenizer.eos_id)
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_id)
    texts = {
        "tokenizer.json": tokenizer.to_json(),
        "tokenizer_config.json": _dump(_tokenizer_config(tokenizer, saved.config.seq)),
        "generation_config.json": _dump(special),
        CONFIG: _dump(config),  # last: without it, no tool takes a half-written folder for a model
    }
    new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}; name another") from error
    try:
        sha256 = write_weights(
            folder / WEIGHTS,
            saved.shapes,
            saved.tensors(),
            lambda sha256: {"format": "pt", "weights_sha256": sha256},
        )
        for name, text in texts.items():
            files.write_text(folder / name, text)
    except BaseException as error:
        for name in (WEIGHTS, *texts):
            (folder / name).unlink(missing_ok=True)
        if new and not any(folder.iterdir()):
            folder.rmdir()
        if isinstance(error, OSError):
            raise RunError(
                f"could not write {folder}: {error}. Check that it is writable and has space"
            ) from error
        raise
    return config["architectures"][0], sha256


def _dump(contents: dict[str, Any]) -> str:
    return json.dumps(contents, indent=2) + "\n"


def _tokenizer_config(tokenizer: Tokenizer, seq: int) -> dict[str, Any]:
    added = {
        token["id"]: token["content"] for token in json.loads(tokenizer.to_json()).get("added_tokens") or ()
    }
    # Naming an ordinary token here would make it an added one, and change the ids of text that spells it.
    eos = {"eos_token": added[tokenizer.eos_id]} if tokenizer.eos_id in added else {}
    return {
        # The architecture's own class would rebuild the pipeline, and give other ids.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": seq,
        "clean_up_tokenization_spaces": False,
        **eos,
    }
