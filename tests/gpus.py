"""The GPU's kernels in this process: on a GPU under TEST_KERNELS_ON_GPU=1, and otherwise in Triton's interpreter."""

import functools
import os

import numpy as np
import pytest

DEVICE = "cuda" if os.environ.get("TEST_KERNELS_ON_GPU") else "cpu"


@functools.cache
def _mend_the_interpreter():
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        """It makes a loop's bound with `int(array)`, which NumPy 2.4 refuses for an array of one dim."""
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def dot(builder, a, b, total, *precision):
        """It calls BLAS, which rounds a row by its place in the tile, as no GPU does."""
        product = np.einsum(
            "ik,kj->ij", *(np.ascontiguousarray(each.data, total.data.dtype) for each in (a, b))
        )
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.create_dot = patched, dot


def cuda_ops():
    _mend_the_interpreter()
    from samestep.ops.cuda import CudaOps

    return CudaOps()
