"""GPU benchmarks. Run one from the repository root: `python -m benchmarks.embeddings`."""
