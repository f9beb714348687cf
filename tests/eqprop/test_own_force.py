"""`eqprop.Objective` with a user's force, under the Stepper."""

import gzip
import runpy
import struct
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from eqprop.support import MODERN, cosine, error, flat_gradient, gradient, make_batch, make_model, plain_block
from stepper.support import on, same_on_any_ranks
from torch import nn

import samestep
from samestep import eqprop
from samestep.errors import UsageError

EXAMPLES = Path(__file__).parents[2] / "examples"
HOPFIELD, RECURRENT = (runpy.run_path(str(EXAMPLES / name)) for name in ("hopfield.py", "recurrent.py"))
TIGHT = {"free_tol": 1e-12, "nudge_tol": 1e-8, "free_iters": 300, "nudge_iters": 300, "hr": 1e-4}


def one_step(model, objective, inputs, targets, step=0):
    data = torch.utils.data.TensorDataset(inputs, targets)
    samestep.Stepper(model, data, batch=len(data), micro_batch=3).backward(objective, step)
    return objective.metrics


def example(name, **options):
    """In float64, with weights strong enough for the feedback to matter."""
    torch.manual_seed(0)
    script = HOPFIELD if name == "hopfield" else RECURRENT
    model, objective = script["build"](**options)
    with torch.no_grad():
        (model.lower if name == "hopfield" else model.recurrent).weight.mul_(1.5)
    inputs, labels = script["rings" if name == "hopfield" else "parities"](5).tensors
    return model.double(), objective, inputs.double(), labels


def gradient_of(name, **options):
    model, *rest = example(name, **options)
    metrics = one_step(model, *rest)
    return torch.cat(
        [p.grad.flatten() for key, p in model.named_parameters() if "readout" not in key]
    ), metrics


@pytest.mark.parametrize("name", ["hopfield", "recurrent"])
def test_the_gradient_matches_finite_differences(name):
    model, objective, inputs, labels = example(name, **TIGHT)
    one_step(model, objective, inputs, labels)
    cost, size = (HOPFIELD["cost"], sum(model.sizes)) if name == "hopfield" else (model.cost, 32)

    def mean_cost():
        z = inputs.new_zeros(len(inputs), size)
        for _ in range(400):
            z = z + 0.6 * model(z, inputs)
        assert model(z, inputs).norm() < 1e-13
        return float(cost(z, labels).mean())

    with torch.no_grad():
        for key, parameter in model.named_parameters():
            start, direction, costs = parameter.clone(), torch.randn_like(parameter), []
            for shift in (1e-6, -1e-6, 0):
                parameter.copy_(start + shift * direction)
                costs += [mean_cost()] if shift else []
            slope = float((parameter.grad * direction).sum())
            assert slope == pytest.approx((costs[0] - costs[1]) / 2e-6, rel=1e-5), key


def test_only_the_force_that_is_not_symmetric_needs_the_correction():
    errors = {
        name: error(*(gradient_of(name, **TIGHT, correction=on)[0] for on in (False, True)))
        for name in ("hopfield", "recurrent")
    }
    assert errors["hopfield"] < 1e-8 and errors["recurrent"] > 0.3


@pytest.mark.parametrize(
    "options",
    [{}, {"holo": 0}, {"solver": "euler", "t2sel": 200}, {"rule": "adjoint"}, {"rule": "bptt"}],
    ids=str,
)
def test_every_estimator_and_solver_takes_a_users_force(options):
    assert cosine(gradient_of("recurrent", **options)[0], gradient_of("recurrent", **TIGHT)[0]) > 0.998


@pytest.mark.parametrize("name", ["hopfield", "recurrent"])
def test_an_example_learns_with_one_hash_on_any_ranks(tmp_path, name):
    main = (HOPFIELD if name == "hopfield" else RECURRENT)["main"]
    before, after, _ = alone = same_on_any_ranks(main, 25)
    assert after < 0.8 * before
    if name == "recurrent":
        on(2, main, 14, True, tmp_path)
        assert on(3, main, 25, True, tmp_path)[0] == alone


def steered(steps, folder):
    torch.manual_seed(0)
    model, objective = RECURRENT["build"](jacreg=0.1, t1=10, res_every=1, res_target=1e-2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    stepper = samestep.Stepper(model, RECURRENT["parities"](40), batch=7, micro_batch=2)
    for step in range(stepper.resume(folder, objective), steps):
        stepper.backward(objective, step)
        optimizer.step()
    stepper.save(folder, objective)
    return objective.metrics, samestep.weights_sha256(model)


@pytest.mark.filterwarnings("ignore:The equilibrium is not converging")
def test_the_controller_moves_alike_on_any_ranks_and_across_a_resume(tmp_path):
    alone = steered(6, tmp_path / "alone")
    assert alone[0]["jacreg"] > 0.2
    on(3, steered, 3, tmp_path / "moved")
    assert on(2, steered, 6, tmp_path / "moved") == [alone, alone]


def test_autograd_gives_the_transformer_the_gradient_of_its_written_products():
    model, batch = make_model(strength=5.0, **MODERN), make_batch()
    written = gradient(model, batch, **TIGHT, jacreg=0.3)
    objective = eqprop.Objective(
        lambda z, x: x - 2 * z + plain_block(model, z),
        lambda z, targets: F.cross_entropy((z @ model.head.T).mT, targets, reduction="none"),
        embed=model.embed,
        decay=2,
        jacreg=0.3,
        **TIGHT,
    )
    model.zero_grad()
    assert objective.gradients(batch)["targets"] == 32
    assert error(flat_gradient(model), written) < 1e-7


def test_a_force_may_be_the_gradient_of_an_energy():
    model, objective, inputs, labels = example("hopfield", **TIGHT, jacreg=0.2)

    def energy(z, x):
        first, second, output = z.tanh().split(model.sizes, 1)
        pairs = (model.inward(x), first), (model.lower(first), second), (model.upper(second), output)
        return z.square().sum() / 2 - sum((drive * rate).sum() for drive, rate in pairs)

    def downhill(z, x):
        return -torch.func.grad(energy)(z, x)

    found = []
    for each in (objective, eqprop.Objective(downhill, HOPFIELD["cost"], state=67, **TIGHT, jacreg=0.2)):
        one_step(model, each, inputs, labels)
        found.append(flat_gradient(model))
    assert error(*found) < 1e-6


class Force(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer, self.linear = function, layer, nn.Linear(4, 4)

    def forward(self, z, x):
        return self.function(self.layer(z) if self.layer else z, self.linear(x))


def squares(z, targets):
    return (z - targets).square()


def leaky(z, x):
    return x - z


def step_with(force, cost=squares, step=0, **options):
    objective = eqprop.Objective(force, cost, **options)
    return one_step(force, objective, torch.ones(6, 4), torch.zeros(6, 4), step)


def rotation(z, x):
    return (
        x
        + torch.stack([z[:, 1], -z[:, 0], z[:, 3], -z[:, 2]], 1)
        + z * (1 - z.square().sum(1, keepdim=True) / 50)
    )


@pytest.mark.filterwarnings("ignore:step .* not finite")
@pytest.mark.parametrize("solver", ["anderson", "euler"])
@pytest.mark.parametrize(
    "function",
    [lambda z, x: x + z, lambda z, x: x + 0 * z, lambda z, x: x + z**2 + 9],
    ids=["grows", "drifts", "overflows"],
)
def test_a_force_that_does_not_settle_says_so_and_what_to_try(function, solver):
    with pytest.warns(RuntimeWarning, match="does not settle.*learning rate.*jacreg=0.1") as caught:
        step_with(Force(function), solver=solver)
    assert not any("--" in str(each.message) for each in caught)
    with pytest.warns(RuntimeWarning, match="did not settle for 2 of 2 rows"):
        eqprop.Objective(Force(function), squares, solver=solver).settle(torch.ones(2, 4))


def test_a_state_that_circles_its_fixed_point_is_found_out():
    torch.manual_seed(0)
    with pytest.warns(RuntimeWarning, match="not converging"):
        step_with(Force(rotation), step=9)  # the controller's probe, if the solver has landed on that point


@pytest.mark.filterwarnings("error")
def test_a_state_at_rest_at_zero_is_no_trouble():
    assert step_with(Force(lambda z, x: 0 * x - z), step=9, resreg=1.0)["residual"] == 0


@pytest.mark.parametrize(
    ("force", "options", "message"),
    [
        (Force(lambda z, x: (x - z)[:, :1]), {}, r"shape \(3, 4\), but it returned .* shape \(3, 1\)"),
        (Force(lambda z, x: (x - z).square().sum()), {}, r"returned a float32 tensor of shape \(\)"),
        (Force(lambda z, x: (x - z, z)), {}, "returned a tuple"),
        (Force(lambda z, x: (x - z).double()), {}, "float64"),
        (Force(lambda z, x: x - z.detach()), {}, "no derivative with respect to z"),
        (Force(lambda z, x: torch.autograd.grad(z.square().sum(), z)[0]), {}, "torch.func.grad"),
        (Force(leaky), {"state": 5}, r"(?s)z of shape \(3, 5\).*`state`"),
        (Force(leaky), {"state": (4, 0)}, "state must be"),
        (Force(leaky, nn.Dropout()), {}, "dropout"),
        (Force(leaky, nn.BatchNorm1d(4)), {}, "BatchNorm"),
        (Force(leaky, nn.ReLU(inplace=True)), {}, "in place"),
        (Force(leaky), {"cost": F.mse_loss}, "reduction='none'"),
        (Force(leaky), {"cost": lambda z, targets: z.argmax(1).float()}, "no gradient"),
        (Force(leaky), {"cost": None}, "cost must be"),
        (Force(leaky), {"holo": 4}, "complex"),
        (Force(leaky), {"jacrge": 1}, "did you mean jacreg"),
        (Force(leaky), {"free_tol": 0}, "^free_tol must be"),
        (Force(leaky), {"decay": 0}, "decay"),
        (Force(leaky), {"rule": "backprop"}, "eqprop, adjoint or bptt"),
    ],
)
def test_mistakes_are_named(force, options, message):
    with pytest.raises(UsageError, match=message):
        step_with(force, **options)


def test_the_mnist_example_reads_the_usual_files_and_learns(tmp_path):
    """Ten made-up digits, each a bright band. The test split is compressed, as the files are when they are fetched."""
    labels = (torch.arange(300) % 10).to(torch.uint8)
    images = (torch.arange(784) // 79 == labels[:, None]).to(torch.uint8) * 255
    for split, suffix, pack in (("train", "", bytes), ("t10k", ".gz", gzip.compress)):
        for name, values in (("images-idx3", images.view(-1, 28, 28)), ("labels-idx1", labels)):
            header = struct.pack(f">HBB{values.dim()}I", 0, 8, values.dim(), *values.shape)
            (tmp_path / f"{split}-{name}-ubyte{suffix}").write_bytes(pack(header + values.numpy().tobytes()))
    main = runpy.run_path(str(EXAMPLES / "mnist.py"))["main"]
    assert same_on_any_ranks(main, tmp_path, 5)[0] == 0
