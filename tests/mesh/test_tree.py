from functools import reduce

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from samestep.engine.zero1 import LocalReducer
from samestep.mesh.launch import launch
from samestep.mesh.mesh import connect
from samestep.mesh.partition import BLOCK, Partition
from samestep.mesh.shard import Shard, join
from samestep.mesh.tree import buffers_for, maximal_subtrees, split_evenly, tree_sum


def pairwise_sum(values, plus):
    """The same tree, built from the leaves up."""
    while len(values) > 1:
        values = [reduce(plus, values[i : i + 2]) for i in range(0, len(values), 2)]
    return values[0]


@given(st.integers(1, 300), st.integers(1, 40))
def test_any_ranks_build_the_same_tree(count, ranks):
    def pair(left, right):  # keeps every bracket, so equal results are equal trees
        return left, right

    leaves = {(i, i + 1): i for i in range(count)}
    runs = split_evenly(count, ranks)
    assert [i for run in runs for i in range(*run)] == list(range(count))
    assert max(b - a for a, b in runs) - min(b - a for a, b in runs) <= 1
    sent = {node: tree_sum(leaves, node, pair) for run in runs for node in maximal_subtrees(run, count)}
    assert tree_sum(sent, (0, count), pair) == pairwise_sum(list(range(count)), pair)


@given(st.integers(1, 300), st.integers(1, 40))
def test_buffers_grow_with_the_logarithm(count, ranks):
    for start, stop in split_evenly(count, ranks):
        assert buffers_for((start, stop), count) <= 2 * (stop - start).bit_length()
    assert [buffers_for((0, n), n) for n in (1, 2, 4, 8, 64)] == [1, 1, 2, 3, 6]


def gradients(count):
    """Of scales so unlike that the order of adding shows."""
    draw = np.random.default_rng(count)
    return torch.tensor(draw.normal(size=(count, 3000)) * 10.0 ** draw.integers(-3, 4, (count, 1))).float()


def reduce_each_count(shared_memory):
    with connect(shared_memory=shared_memory) as mesh:
        results = {}
        for count in (1, 2, 3, 5, 7, 8, 11, 13):
            parameter = torch.nn.Parameter(torch.zeros(3000))
            reducer = LocalReducer(mesh, Partition([Shard("p", (3000,))], mesh.size), [parameter], count, 1)

            def compute(index, parameter=parameter, count=count):
                parameter.grad = gradients(count)[index]
                return [1.0]

            reducer.accumulate(compute)
            reduced = reducer.reduce()
            assert reduced.totals.tolist() == [count]
            results[count] = reduced.gradient[:3000].numpy().tobytes()
        return results, mesh.world.shares_memory


def test_the_reducer_adds_along_the_tree():
    for ranks, shared_memory in ((1, True), (3, False), (3, True), (5, True)):
        for results, shared in launch(reduce_each_count, ranks, shared_memory):
            assert not shared or shared_memory
            for count, result in results.items():
                assert result == pairwise_sum(list(gradients(count)), torch.add).numpy().tobytes()
    assert results[13] != reduce(torch.add, gradients(13)).numpy().tobytes()


@given(
    st.lists(
        st.tuples(st.integers(4, 70), st.integers(4, 70), st.sampled_from([None, 0, 1])),
        min_size=1,
        max_size=5,
    ),
    st.integers(1, 5),
    st.sampled_from([1, 2, 4]),
    st.booleans(),
)
def test_a_partition_counts_every_element_once(shapes, dp, tp, zero):
    tensors = [
        Shard(f"t{i}", (rows, columns)) if dim is None else Shard(f"t{i}", (rows, columns), dim, 4)
        for i, (rows, columns, dim) in enumerate(shapes)
    ]
    partition = Partition(tensors, dp, tp, zero)
    parts = [part for rank in partition.ranks for part in partition.unique_shards(rank)]
    assert all(part.offset % BLOCK == 0 and part.shard.span[0] % BLOCK == 0 for part in parts)
    blocks = [part.block + i for part in parts for i in range(part.size // BLOCK)]
    assert sorted(blocks) == list(range(partition.blocks))
    for tensor in tensors:
        full = torch.arange(tensor.full_shape[0] * tensor.full_shape[1]).view(tensor.full_shape)
        assert torch.equal(
            join([(p.shard, p.shard.take(full)) for p in parts if p.shard.name == tensor.name]), full
        )
