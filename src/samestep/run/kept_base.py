"""A LoRA run's own copy of a base that is another of our runs, which a resume or --keep could replace."""

from samestep.checkpoint.model_file import KEPT_BASE
from samestep.checkpoint.saved import save_copy
from samestep.run.spec import RunSpec


def keep_base(spec: RunSpec) -> None:
    """Hugging Face folders and hub commits need no copy: no command of ours changes them."""
    base = spec.pretrained.base if spec.pretrained and spec.model.lora else None
    if base and spec.out and not base.published and not (spec.out / KEPT_BASE).exists():
        save_copy(base, spec.corpus.tokenizer, spec.out / KEPT_BASE)
