from fixed_inductor.patterns.rules.zero_amax_scale.rule import ZeroAmaxScale as ZeroAmaxScale
