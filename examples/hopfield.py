"""A layered Hopfield network, trained by equilibrium propagation. Its force is symmetric, so it needs no correction.

python examples/hopfield.py --ranks 3
"""

import argparse

import torch
from torch import nn

import samestep
from samestep import eqprop

CLASSES, HIDDEN = 3, 32


class Hopfield(nn.Module):
    """Two hidden layers and an output layer. Each weight pulls on the layers at both of its ends.

    The force is minus the gradient of an energy, ½|z|² less the sum over layers of tanh(above)·W·tanh(below).
    """

    def __init__(self):
        super().__init__()
        self.sizes = [HIDDEN, HIDDEN, CLASSES]
        self.inward = nn.Linear(2, HIDDEN)
        self.lower = nn.Linear(HIDDEN, HIDDEN)
        self.upper = nn.Linear(HIDDEN, CLASSES)
        for layer in (self.lower, self.upper):
            nn.init.normal_(layer.weight, std=0.05)  # small, so that the energy starts with one minimum

    def forward(self, z, x):
        rates = z.tanh()
        first, second, output = rates.split(self.sizes, 1)
        drives = [
            self.inward(x) + second @ self.lower.weight,
            self.lower(first) + output @ self.upper.weight,
            self.upper(second),
        ]
        return (1 - rates**2) * torch.cat(drives, 1) - z


def cost(z, labels):
    """[rows] squared distance of the output layer from the label's corner."""
    return (z[:, -CLASSES:] - (nn.functional.one_hot(labels, CLASSES) - 0.5)).square().sum(1)


def rings(count):
    """Points in the plane, labelled by which of three rings they lie on."""
    labels, angles = torch.randint(CLASSES, (count,)), 2 * torch.pi * torch.rand(count)
    radii = 0.3 + 1.2 * labels + 0.15 * torch.randn(count)
    return torch.utils.data.TensorDataset(
        radii[:, None] * torch.stack([angles.cos(), angles.sin()], 1), labels
    )


def build(**options):
    model = Hopfield()
    return model, eqprop.Objective(model, cost, state=sum(model.sizes), **{"correction": False, **options})


def main(steps):
    torch.manual_seed(0)
    (model, objective), training, validation = build(), rings(1000), rings(200)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    stepper = samestep.Stepper(model, training, batch=60, micro_batch=20)

    before = stepper.evaluate(objective, validation)
    for step in range(steps):
        loss = stepper.backward(objective, step)
        optimizer.step()
        if stepper.rank == 0 and (step + 1) % 25 == 0:
            print(f"step {step + 1}  loss {loss:.4f}  iterations {objective.metrics['free_iterations']:.1f}")

    after = stepper.evaluate(objective, validation)
    if stepper.rank == 0:
        points, labels = validation.tensors
        accuracy = (objective.settle(points)[:, -CLASSES:].argmax(1) == labels).float().mean()
        print(f"validation loss {before:.4f} -> {after:.4f}  accuracy {accuracy:.0%}")
        print(f"weights {samestep.weights_sha256(model)}")
    return before, after, samestep.weights_sha256(model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()
    samestep.launch(main, args.steps, ranks=args.ranks)
