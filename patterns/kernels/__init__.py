"""Reads and rewrites the source of Triton kernels."""

from fixed_inductor.patterns.kernels.kernel import Kernel, KernelDefect
from fixed_inductor.patterns.kernels.narrowed_statistic import narrowed_statistics

__all__ = ["Kernel", "KernelDefect", "narrowed_statistics"]
