"""Reads and rewrites the source of Triton kernels."""
