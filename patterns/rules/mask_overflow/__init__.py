from fixed_inductor.patterns.rules.mask_overflow.rule import MaskOverflow as MaskOverflow
