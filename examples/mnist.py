"""A 784-500-10 Hopfield network, trained on MNIST by equilibrium propagation, as Scellier and Bengio did (2017).

python examples/mnist.py FOLDER --ranks 2

FOLDER holds MNIST's four files under their usual names, such as train-images-idx3-ubyte, with or without .gz.
"""

import argparse
import gzip
import struct
from pathlib import Path

import torch
from torch import nn

import samestep
from samestep import eqprop

PIXELS, HIDDEN, CLASSES, BATCH = 784, 500, 10, 100


class Hopfield(nn.Module):
    """The state is the hidden layer and the output. Their weights pull on both, so the force is symmetric."""

    def __init__(self):
        super().__init__()
        self.inward, self.outward = nn.Linear(PIXELS, HIDDEN), nn.Linear(HIDDEN, CLASSES)

    def forward(self, z, drive):
        """`drive` is `inward` of the pixels, which stay as they are while the state settles."""
        hidden, output = z.split([HIDDEN, CLASSES], 1)
        rates = (4 * hidden - 2).sigmoid()  # a smooth form of the paper's clipping to [0, 1]
        pull = 4 * rates * (1 - rates) * (drive + output @ self.outward.weight)
        return torch.cat([pull, self.outward(rates)], 1) - z


def cost(z, labels):
    """[rows] squared distance of the output from the label's corner."""
    return (z[:, HIDDEN:] - nn.functional.one_hot(labels, CLASSES)).square().sum(1)


def read_idx(folder, name):
    """An IDX file of bytes: two zeros, a type, the count of dims, each dim's size, and the values."""
    path = next((each for each in (folder / name, folder / f"{name}.gz") if each.is_file()), None)
    if path is None:
        raise SystemExit(f"{folder} has no {name}; name a folder with MNIST's four files")
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = struct.unpack_from(f">{data[3]}I", data, 4)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=4 + 4 * len(shape)).view(shape)


def read_split(folder, split):
    images = read_idx(folder, f"{split}-images-idx3-ubyte").flatten(1) / 255
    return torch.utils.data.TensorDataset(images, read_idx(folder, f"{split}-labels-idx1-ubyte").long())


def main(folder, epochs):
    torch.manual_seed(0)
    model, training, (images, labels) = (
        Hopfield(),
        read_split(folder, "train"),
        read_split(folder, "t10k").tensors,
    )
    objective = eqprop.Objective(model, cost, state=HIDDEN + CLASSES, embed=model.inward, correction=False)
    stepper = samestep.Stepper(model, training, batch=BATCH, micro_batch=BATCH // 2)
    steps = -(-len(training) // BATCH)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)

    for epoch in range(epochs):
        for step in range(epoch * steps, (epoch + 1) * steps):
            stepper.backward(objective, step)
            optimizer.step()
            schedule.step()
        error = (objective.settle(images)[:, HIDDEN:].argmax(1) != labels).float().mean().item()
        if stepper.rank == 0:
            print(f"epoch {epoch + 1}  test error {error:.2%}", flush=True)
    if stepper.rank == 0:
        print(f"weights {samestep.weights_sha256(model)}")
    return error, samestep.weights_sha256(model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    samestep.launch(main, args.folder, args.epochs, ranks=args.ranks)
