from fixed_inductor.patterns.rules.log_of_exp.rule import LogOfExp as LogOfExp
