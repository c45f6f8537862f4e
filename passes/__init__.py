"""When rules run, and every contact with the private hooks of torch's compiler."""
