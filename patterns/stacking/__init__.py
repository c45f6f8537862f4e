"""The parts of `stacked-fp8-scale`: finding the scales, pairing them with the codes, and the three repairs."""
