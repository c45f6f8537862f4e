"""The Triton kernels, each with its launcher. No other module of this folder needs Triton to be installed."""
