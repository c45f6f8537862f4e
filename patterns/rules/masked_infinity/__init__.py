from fixed_inductor.patterns.rules.masked_infinity.rule import MaskedInfinity as MaskedInfinity
