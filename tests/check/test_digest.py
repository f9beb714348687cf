import numpy as np
import pytest
import torch

from samestep.check.inside.digest import digest, row_hashes, sketch


@pytest.mark.parametrize("size", [1, 127, 1000, 2_100_000])
def test_a_sketch_is_linear_and_sees_every_element(size):
    a, b = torch.randn(2, size, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    np.testing.assert_allclose(sketch(a + 2 * b), sketch(a) + 2 * sketch(b), atol=1e-8)
    for place in (0, size // 2, size - 1):
        changed = a.clone()
        changed[place] += 1
        assert 0.49 < np.linalg.norm(sketch(changed) - sketch(a)) < 1.51
        assert digest(changed).checksum != digest(a).checksum
    assert digest(a).sketch.nbytes + digest(a).picks.nbytes < 2000


def test_layout_does_not_matter():
    dense = torch.arange(12.0).reshape(3, 4).bfloat16()
    for other in (dense.t().contiguous().t(), dense.to_sparse()):
        assert digest(other).checksum == digest(dense).checksum
    assert row_hashes(dense[::2]) == row_hashes(dense)[::2]
