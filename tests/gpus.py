"""The GPU's kernels in this process: on a GPU under TEST_KERNELS_ON_GPU=1, and otherwise in Triton's interpreter."""

import functools
import os

import pytest

DEVICE = "cuda" if os.environ.get("TEST_KERNELS_ON_GPU") else "cpu"


@functools.cache
def _mend_the_interpreter():
    """It makes a loop's bound with `int(array)`, which NumPy 2.4 refuses for an array of one dim."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patched


def cuda_ops():
    _mend_the_interpreter()
    from samestep.ops.cuda import CudaOps

    return CudaOps()
