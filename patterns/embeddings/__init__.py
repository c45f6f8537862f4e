"""What the embedding rules share: row lookups, the LoRA fusion, and how later code uses a result."""
