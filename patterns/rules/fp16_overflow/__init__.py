from fixed_inductor.patterns.rules.fp16_overflow.rule import Fp16Overflow as Fp16Overflow
