"""A recurrent network whose force is not symmetric, trained by equilibrium propagation with the correction.

python examples/recurrent.py --ranks 3
python examples/recurrent.py --no-correction     # watch the cosine fall
"""

import argparse

import torch
from torch import nn

import samestep
from samestep import eqprop

BITS, NEURONS = 4, 32


class Network(nn.Module):
    """Every neuron drives every other, by a weight that has nothing to do with the one coming back."""

    def __init__(self):
        super().__init__()
        self.inward = nn.Linear(BITS, NEURONS)
        self.recurrent = nn.Linear(NEURONS, NEURONS, bias=False)
        self.readout = nn.Linear(NEURONS, 2)

    def forward(self, z, x):
        return torch.tanh(self.recurrent(z) + self.inward(x)) - z

    def cost(self, z, labels):
        return nn.functional.cross_entropy(self.readout(z), labels, reduction="none")


def parities(count):
    """Noisy signs, labelled by whether an odd number of them are negative."""
    bits = torch.randint(2, (count, BITS))
    return torch.utils.data.TensorDataset(1 - 2 * bits + 0.1 * torch.randn(count, BITS), bits.sum(1) % 2)


def build(**options):
    model = Network()
    return model, eqprop.Objective(model, model.cost, state=NEURONS, **options)


def main(steps, correction=True, folder=None):
    torch.manual_seed(0)
    # Nothing makes such a force settle, so the penalty is on, and the controller raises it when it must.
    model, objective = build(correction=correction, jacreg=1.0, cosine_every=25)
    training, validation = parities(1000), parities(200)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    stepper = samestep.Stepper(model, training, batch=60, micro_batch=20)

    before = stepper.evaluate(objective, validation)
    for step in range(stepper.resume(folder, optimizer, objective) if folder else 0, steps):
        loss = stepper.backward(objective, step)
        optimizer.step()
        if stepper.rank == 0 and "cosine" in objective.metrics:
            print(f"step {step + 1}  loss {loss:.4f}  cosine {objective.metrics['cosine']:.4f}")
    if folder:
        stepper.save(folder, optimizer, objective)  # the objective holds the controller's state

    after = stepper.evaluate(objective, validation)
    if stepper.rank == 0:
        print(f"validation loss {before:.4f} -> {after:.4f}  weights {samestep.weights_sha256(model)}")
    return before, after, samestep.weights_sha256(model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--correction", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--folder", help="save here at the end, and continue from here")
    args = parser.parse_args()
    samestep.launch(main, args.steps, args.correction, args.folder, ranks=args.ranks)
