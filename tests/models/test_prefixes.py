import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samestep.models.builtin import BuiltinSpec
from samestep.models.config import TransformerConfig
from samestep.models.foreign import replace_parameters
from samestep.models.prefixes import SharedPrefixes
from samestep.models.spec import Options
from samestep.ops.cpu import CpuOps

ROWS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=6)


def padded(rows):
    """Only each row's last token has a target."""
    ids, targets = torch.zeros(len(rows), 6, dtype=torch.long), torch.full((len(rows), 6), -100)
    for number, row in enumerate(rows):
        ids[number, : len(row)], targets[number, len(row) - 1] = torch.tensor(row), number
    return ids, targets


@given(ROWS)
def test_each_distinct_prefix_is_one_token(rows):
    shared = SharedPrefixes.of(*padded(rows))
    prefix_of = [tuple(rows[place // 6][: place % 6 + 1]) for place in shared.places.tolist()]
    assert sorted(prefix_of) == sorted({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    for row, tokens in zip(rows, shared.tokens.view(-1, 6).tolist(), strict=True):
        assert [prefix_of[token] for token in tokens[: len(row)]] == [
            tuple(row[: end + 1]) for end in range(len(row))
        ]


@pytest.mark.parametrize("recompute", [False, True])
def test_sharing_keeps_the_bits_of_the_log_probs_and_the_value_of_the_gradient(recompute):
    spec = BuiltinSpec(TransformerConfig(11, 24, 3, 1, 8, 2, 20, 6))
    model, first = spec.build(Options(CpuOps().invariant(), recompute=recompute))
    replace_parameters(model, lambda name, old: torch.nn.Parameter(first(name) * 5))
    ids, targets = padded([[1, 2, 3, 4], [1, 2, 5], [1, 2, 3, 4], [7], [1, 2, 3, 6, 6, 6]])

    def with_gradient(log_probs):
        model.zero_grad()
        log_probs.sum().backward()
        return log_probs, [each.grad.to_dense() for each in model.parameters()]

    shared, plain = (
        with_gradient(spec.log_probs(model, ids, targets, 0.7)),
        with_gradient(model.log_probs(ids, targets, 0.7)),
    )
    assert torch.equal(shared[0], plain[0])
    for ours, theirs in zip(shared[1], plain[1], strict=True):  # their terms are added in another order
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()
