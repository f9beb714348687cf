"""A saved model made ready to write: it knows its start and stop tokens and its context."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from samestep.checkpoint import hf_files
from samestep.checkpoint.saved import SavedModel
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError
from samestep.generate.batch import generate
from samestep.generate.config import SamplingConfig
from samestep.hf.locate import tokenizer_of
from samestep.mesh import hardware
from samestep.models.lora import fold_token_rows
from samestep.ops.choose import choose_ops, missing_kernels

PARAMETERS_A_THREAD = 5_000_000  # with fewer, waking a thread costs more than it saves


class TextGenerator:
    def __init__(
        self,
        saved: SavedModel,
        device_type: str,
        warn: Callable[[str], None] = warnings.warn,
        ops: str | None = None,
    ) -> None:
        # Ours keeps an adapter apart, as in training, since merging rounds. A 4-bit base would grow sevenfold.
        if not saved.spec.tuned and not saved.spec.quantized:
            saved = saved.merged()
        self.tokenizer, self.files, self.spec = tokenizer_of(saved), saved.hf_files, saved.at_full_context()
        self.stops = stop_ids(self.files, self.tokenizer)
        self.prompt_ids = prompt_encoder(self.files, self.tokenizer)
        self.device = torch.device("cuda:0" if hardware.device_type(device_type) == "cuda" else "cpu")
        kernels = choose_ops(_ops_name(saved, ops, self.device.type, warn), self.device.type, flash=True)
        self.model = saved.build(kernels.invariant())
        fold_token_rows(self.model)
        self.model.to(self.device)

    def claim_process(self) -> None:
        """Set the threads and the allocator, for a command that has the process to itself."""
        useful = sum(parameter.numel() for parameter in self.model.parameters()) // PARAMETERS_A_THREAD
        hardware.pin(self.device, max(1, min(hardware.cores(), useful)))
        hardware.keep_freed_memory()

    def write(self, prompt: Sequence[int], config: SamplingConfig) -> Iterator[str]:
        """The text that follows `prompt`, in pieces as it is drawn."""
        tokens = generate(self.spec, self.model, [prompt], config, self.tokenizer.vocab_size, self.stops)
        ids = (token.id for token in tokens if token.id not in self.stops)
        return text_of(ids, prompt, self.tokenizer.decode)


def stop_ids(files: hf_files.Files, tokenizer: Tokenizer) -> frozenset[int]:
    ids = [*hf_files.special_ids(files, "eos_token_id"), tokenizer.eos_id]
    return frozenset(each for each in ids if each is not None)


def prompt_encoder(files: hf_files.Files, tokenizer: Tokenizer) -> Callable[[str], list[int]]:
    """From a text to its ids, with the model's start token. An empty one becomes the start of a document, or a line."""
    start = hf_files.start_ids(files)

    def encode(text: str) -> list[int]:
        if ids := tokenizer.encode(text):
            return ids if ids[: len(start)] == start else start + ids
        if opening := start or hf_files.special_ids(files, "bos_token_id"):
            return opening
        if tokenizer.eos_id is not None:
            return [tokenizer.eos_id]
        try:
            return tokenizer.encode("\n") or [0]
        except UsageError:  # characters, from a corpus of one line
            return [0]

    return encode


def _ops_name(saved: SavedModel, asked: str | None, device: str, warn: Callable[[str], None]) -> str:
    """The kernels that were asked for, or else those that trained the model, if they can be built."""
    if not saved.spec.tuned:
        if asked not in (None, "reference"):
            raise UsageError(
                f"--ops {asked} is for our transformer, and this model is of kind {saved.spec.kind}"
            )
        return "reference"
    name = asked or saved.recipe.get("ops") or "tuned"
    if name == "tuned" and (needed := missing_kernels(device, own_network=True)):
        if asked:
            raise UsageError(f"--ops tuned needs {needed}, or use --ops reference")
        warn(f"running on torch's own kernels, which are slower and round by the batch: ours need {needed}")
        return "reference"
    return name


def text_of(ids: Iterable[int], prompt: Sequence[int], decode: Callable[[list[int]], str]) -> Iterator[str]:
    """The text that `ids` add to the prompt's, in pieces that never end inside a character."""
    # A token's spelling can depend on the one before it, so the last finished piece is decoded again.
    window, finished = list(prompt), len(prompt)
    shown = len(decode(window))
    for token in ids:
        window.append(token)
        text = decode(window)
        whole = text.rstrip("\ufffd")
        if len(whole) > shown:
            yield whole[shown:]
            shown = len(whole)
            if whole == text:
                window = window[finished:]
                finished, shown = len(window), len(decode(window))
    if rest := decode(window)[shown:]:
        yield rest


def until(pieces: Iterable[str], ending: str) -> Iterator[str]:
    """The pieces of a text, up to the first `ending`. What may be its start is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if ending and ending in held:
            yield held[: held.index(ending)]
            return
        safe = next(place for place in range(len(held) + 1) if ending.startswith(held[place:]))
        yield held[:safe]
        held = held[safe:]
    yield held
