"""The operators that repairs insert: Triton on CUDA, ATen elsewhere."""
