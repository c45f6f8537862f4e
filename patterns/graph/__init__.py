"""An FX graph, read as values that flow from operands to users."""
