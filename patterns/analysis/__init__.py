"""Questions about a value, which change nothing."""
