"""What the embedding rules share: row lookups, and the LoRA fusion."""
