"""A user's model as named tensors: their shapes, and their hashes."""

from collections.abc import Mapping

from torch import Tensor, nn

from samestep.engine.tensors import digest


def state_of(model: nn.Module | Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Parameters and persistent buffers. A tied tensor has only its first name."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, value in (model if isinstance(model, Mapping) else model.state_dict(keep_vars=True)).items():
        if isinstance(value, Tensor):
            first.setdefault(id(value), (name, value))
    return dict(first.values())


def type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def shapes_of(model: nn.Module) -> dict[str, str]:
    return {name: f"{type_name(tensor)}{list(tensor.shape)}" for name, tensor in state_of(model).items()}


def weights_sha256(model: nn.Module | Mapping[str, Tensor]) -> str:
    """The hash of the bytes of the model's parameters and persistent buffers, in name order.

    It involves no other rank. In place of a model it takes what `Stepper.state_dict` returns.
    """
    return digest(tensor for _, tensor in sorted(state_of(model).items()))


def frozen_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if not parameter.requires_grad}
