"""Distillation in a loop of your own: a small student learns a frozen teacher's next-token distribution.

python examples/distill.py --ranks 3
torchrun --nproc-per-node 2 examples/distill.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import samestep

DIGITS, LENGTH = 10, 16
TEMPERATURE = 2.0  # above 1, so that the student also learns how the teacher ranks the unlikely tokens


def sums(count, seed):
    """Rows of digits, in which each is the last digit of the sum of the two before it."""
    rows = torch.randint(DIGITS, (count, LENGTH + 1), generator=torch.Generator().manual_seed(seed))
    for place in range(2, LENGTH + 1):
        rows[:, place] = (rows[:, place - 2] + rows[:, place - 1]) % DIGITS
    return rows


class Predictor(nn.Module):
    """[rows, length] digits -> [rows, length - 1, DIGITS] logits, each from two neighbouring digits."""

    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * DIGITS, width), nn.GELU(), nn.Linear(width, DIGITS))

    def forward(self, ids):
        digits = F.one_hot(ids, DIGITS).float()
        return self.layers(torch.cat([digits[:, :-1], digits[:, 1:]], 2))


def fit(model, loss, data, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    stepper = samestep.Stepper(model, data, batch=48, micro_batch=16)
    for step in range(steps):
        mean = stepper.backward(loss, step)
        optimizer.step()
        if (step + 1) % 20 == 0 and stepper.rank == 0:
            print(f"step {step + 1}  loss {mean:.4f}")
    return stepper


def main(steps):
    torch.manual_seed(0)
    teacher, student = Predictor(256), Predictor(32)

    def cross_entropy(rows):
        targets = rows[:, 2:].flatten()
        return F.cross_entropy(teacher(rows[:, :-1]).flatten(0, 1), targets, reduction="sum"), len(targets)

    def divergence(rows):
        """KL(teacher ‖ student), summed over tokens. The student never sees a label."""
        with torch.no_grad():
            wanted = (teacher(rows) / TEMPERATURE).log_softmax(2)
        given = (student(rows) / TEMPERATURE).log_softmax(2)
        total = F.kl_div(given, wanted, reduction="sum", log_target=True)
        return total * TEMPERATURE**2, wanted[..., 0].numel()  # the square keeps the gradient's scale

    def correct(rows):
        return (student(rows[:, :-1]).argmax(2) == rows[:, 2:]).sum(), rows[:, 2:].numel()

    fit(teacher, cross_entropy, sums(1000, seed=1), steps)  # in practice, every rank loads a pretrained one
    # The teacher stays outside the student's Stepper, so no gradient or checkpoint includes it.
    teacher.eval()
    stepper = fit(student, divergence, sums(1000, seed=2), steps)

    accuracy = stepper.evaluate(correct, sums(200, seed=3))
    if stepper.rank == 0:
        print(f"the student's accuracy {accuracy:.3f}  weights {samestep.weights_sha256(student)}")
    return accuracy, samestep.weights_sha256(student)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--steps", type=int, default=80, help="for the teacher, and then for the student")
    args = parser.parse_args()
    samestep.launch(main, args.steps, ranks=args.ranks)
