"""The arguments that name a trained model, which `sample`, `chat`, `eval` and `export` share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import tyro

from samestep.cli import console

if TYPE_CHECKING:
    from samestep.checkpoint.saved import SavedModel


@dataclass(frozen=True, kw_only=True)
class StoredModel:
    run: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """A run folder, RUN/best, a checkpoint, the path that --ckpt named, or a Hugging Face folder or name."""
    model: Annotated[str | None, tyro.conf.arg(metavar="FILE.py:NAME", help_behavior_hint="")] = None
    """Your own code, for a run that was trained with --model. A stored run never runs code by itself."""
    allow_changed_model: bool = False
    """Go on although --model's source, frozen weights or buffers are not those that the run had."""
    base: Annotated[str | None, tyro.conf.arg(help_behavior_hint="")] = None
    """The model under a --lora run, if it is no longer where it was."""

    def open(self, note: Callable[[str], None] = console.note) -> "SavedModel":
        from samestep.hf.locate import find_model

        saved = find_model(
            self.run, console.warn, code=self.model, base=self.base, allow_changed=self.allow_changed_model
        )
        note(f"loaded {saved.origin}")
        return saved
