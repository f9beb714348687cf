"""A fingerprint of a user's frozen weights and buffers. No checkpoint holds them: the constructor makes them again."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep.engine.tensors import as_real, digest
from samestep.mesh import hardware
from samestep.models import spill

Fingerprint = dict[str, Any]


def constants_of(model: nn.Module) -> dict[str, Tensor]:
    frozen = {name: weight for name, weight in model.named_parameters() if not weight.requires_grad}
    return frozen | dict(model.named_buffers())


def fingerprint(constants: Mapping[str, Tensor]) -> Fingerprint:
    hashes, norms = [], []
    for tensor in constants.values():
        hashes.append(digest([tensor]))
        norms.append(
            as_real(tensor.detach().to_dense()).double().nan_to_num(0, 0, 0).clamp(-1e30, 1e30).norm().item()
        )
        spill.release(tensor)
    platform = hardware.describe(torch.device("cpu"))
    sha256 = digest([torch.tensor([*"".join(hashes).encode()])])
    return {"sha256": sha256, "norms": norms, "platform": f"{platform['device']}, torch {platform['torch']}"}


def is_same(before: Fingerprint, now: Fingerprint) -> bool:
    """Bit for bit on one platform. Another may round a computed table otherwise, so there the norms must do."""
    if before["sha256"] == now["sha256"]:
        return True
    if before["platform"] == now["platform"] or len(before["norms"]) != len(now["norms"]):
        return False
    return all(
        math.isclose(old, new, rel_tol=1e-5) for old, new in zip(before["norms"], now["norms"], strict=True)
    )
