"""What a new run's adapter trains, and the weights that it starts from."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from samestep.checkpoint.saved import SavedModel
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError
from samestep.mesh.hardware import one_thread
from samestep.models.lora import TOKEN_ROWS, Lora, is_transposed
from samestep.models.spec import FirstWeights, ModelSpec

# Rows of tokens that never occurred in training get the same gradients, and so end up together, or decay to zero.
# In SmolLM2-135M, <|im_end|> lies 0.015 of a median row's length from its nearest row, and learnt tokens 0.2 to 0.9.
ALIKE = 0.1


def choose_layers(
    model: ModelSpec, layers: Sequence[str], targets: Collection[str], kept: Collection[str]
) -> tuple[tuple[str, ...], bool]:
    """Those of the adaptable `layers` to adapt, and whether they are transposed.

    They are those whose names end in one of `targets`, and the `kept` ones of an earlier adapter; with neither, all.
    """
    if not layers:
        raise UsageError("--lora adapts linear layers, and this model has none but its output head")
    matches = {target: [name for name in layers if f".{name}".endswith(f".{target}")] for target in targets}
    if missing := [target for target, names in matches.items() if not names]:
        known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
        raise UsageError(
            f"--lora-targets {missing[0]} names no linear layer that an adapter can change; choose from {known}"
        )
    wanted = {*kept, *(name for names in matches.values() for name in names)} or set(layers)
    chosen = {name: module for name, module in model.skeleton.named_modules() if name in wanted}
    transposed = set(map(is_transposed, chosen.values()))
    if len(transposed) > 1:
        raise UsageError("--lora cannot adapt both Linear and Conv1D layers; name one sort in --lora-targets")
    return tuple(chosen), transposed.pop()


def unlearnt_tokens(base: SavedModel, ids: Sequence[int]) -> list[int]:
    """Those of `ids` whose row, in the embedding or the head, is nearly zero or nearly another token's."""
    if not ids:
        return []
    found: set[int] = set()
    with one_thread():  # ranks are forked later, and a pool of threads would not survive that
        for name in base.spec.token_tables():
            table = base.tensor(f"{name}.weight")
            lengths = table.norm(dim=1)
            distances = torch.cdist(table[list(ids)], table)  # [ids, vocab]
            distances[range(len(ids)), ids] = lengths[list(ids)]
            near = distances.amin(1) <= ALIKE * lengths.median()
            found.update(index for index, is_near in zip(ids, near.tolist(), strict=True) if is_near)
    return sorted(found)


class AdapterStart(SavedModel):
    """A base model, with the first weights of the adapter that a run puts on it.

    An `earlier` adapter fills its part of the new one, which then computes the same.
    """

    def __init__(self, base: SavedModel, lora: Lora, earlier: SavedModel | None) -> None:
        self.base, self._frozen, self._lora, self._earlier = base, base, lora, earlier
        self.spec, self.path, self.name, self.shapes = base.spec, base.path, base.name, base.shapes

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._frozen.tokenizer

    def tensor(self, name: str) -> Tensor:
        return self._frozen.tensor(name)

    def buffers(self) -> dict[str, Tensor]:
        return (self._earlier or self._frozen).buffers()

    def weights(self, first: FirstWeights) -> FirstWeights:
        fresh, earlier, lora = self._frozen.weights(first), self._earlier, self._lora

        def value(name: str) -> Tensor:
            if name.endswith(TOKEN_ROWS):
                table = name.removesuffix(f".{TOKEN_ROWS}")
                return (earlier or self._frozen).merged().tensor(f"{table}.weight")[lora.tokens[table]]
            tensor = fresh(name)
            if earlier and earlier.spec.lora and name in earlier.shapes:
                rank, scale = earlier.spec.lora.rank, earlier.spec.lora.scale
                if name.endswith("lora_A.weight"):
                    tensor[:rank] = earlier.tensor(name)
                else:
                    tensor[:, :rank] = earlier.tensor(name) * (scale / lora.scale)
            return tensor

        return value
