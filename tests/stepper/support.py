"""Small models, and ranks forked from the test process so that torch is imported once."""

import os
import random
import tempfile
import warnings

import numpy as np
import torch
import torch._dynamo  # optimizers import it, which would take each rank seconds
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from samestep import Stepper
from samestep.mesh.launch import launch


def on(ranks, function, *args):
    """Every rank's result."""

    def quietly():
        warnings.filterwarnings("ignore", ".*ranks are idle")
        return function(*args)

    return launch(quietly, ranks)


def in_a_group(ranks, function, *args, **options):
    """The one result of all ranks, in a process group such as a framework would make under torchrun."""

    def joined(store):
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
        dist.init_process_group(
            "gloo", f"file://{store}/file", rank=int(os.environ["RANK"]), world_size=ranks
        )
        return function(*args, **options)

    with tempfile.TemporaryDirectory() as store:
        first, *others = on(ranks, joined, store)
    assert others == [first] * len(others)
    return first


def same_on_any_ranks(function, *args, ranks=(1, 2, 3)):
    """The one result that every rank of every layout returns."""
    first, *others = [result for count in ranks for result in on(count, function, *args)]
    assert others == [first] * len(others)
    return first


def samples(count=22, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, 4, generator=generator, dtype=dtype)
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


class Augmented:
    """Draws from all three global generators."""

    def __init__(self):
        self.data = samples()

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        inputs, label = self.data[index]
        return inputs + 0.1 * (torch.randn(4) + random.random() + np.random.rand()), label


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def cross_entropy(model):
    return lambda batch: (F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1]))


def stepper_for(model, data=None, **options):
    return Stepper(model, samples() if data is None else data, **{"batch": 10, "micro_batch": 2, **options})


def whole_batch(data, batch, step):
    """The samples that a Stepper with seed 0 gives a step, as one batch."""
    seen, probe = [], nn.Linear(1, 1)

    def look(everything):
        seen.append(everything)
        return probe.weight.sum(), 1

    Stepper(probe, data, batch=batch, micro_batch=batch).backward(look, step)
    return seen[0]
