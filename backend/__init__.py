"""A torch.compile backend that finds and repairs silent defects in low-precision and quantized code."""
