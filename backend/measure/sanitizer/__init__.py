"""`diagnose`: runs eager code beside a float64 shadow, and names the line where the two part."""
