"""Every contact with the private parts of torch and Triton."""
