"""Moved to `samestep.ops.cpu.kernels`."""

from samestep.ops.cpu.kernels import product

__all__ = ["product"]
