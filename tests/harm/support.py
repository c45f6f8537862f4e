"""Inputs and checks for programs that stock Inductor gets right, each aimed at a weak spot of a rule."""

import bitsandbytes.functional as bnb
import torch

from fixed_inductor.testing import assert_keeps_contract
from fixed_inductor.testing.running import assert_no_rule_failed, compiled, evaluate, in_float64
from fixed_inductor.testing.spy import Spy

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
U8, I8, E4M3, E5M2 = torch.uint8, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2

AMAX, CAST, COPY = "zero-amax-scale", "unsaturated-cast", "quant-state-copy"
DOWNCAST, EPSILON, LAYOUT = "premature-downcast", "vanishing-epsilon", "unused-fp8-layout"
LOG, MASK, OVERFLOW = "log-of-exp", "mask-overflow", "fp16-overflow"
POSITIONS, RECAST, STACK = "narrow-positions", "embedding-recast", "stacked-fp8-scale"
TABLE, WRAP = "whole-table-dequant", "zero-point-wrap"


def keeps(program, *inputs, repaired=(), reported=(), codegen=False, **settings):
    """The contract holds, and just these rules have something to say."""
    spy = assert_keeps_contract(program, *inputs, codegen=codegen, **settings)
    wanted = {(rule, True) for rule in repaired} | {(rule, False) for rule in reported}
    assert {(finding.rule, finding.fixed) for finding in spy.findings} == wanted, spy.findings
    return spy


def fuses(program, *inputs, **settings):
    spy = keeps(program, *inputs, repaired=[OVERFLOW], **settings)
    assert "attention(" in spy.after[0], spy.after[0]


def fuses_these(program, *inputs, later=()):
    """Checks the given calls alone. Made-up ones would meet the documented limits of a fused call."""
    ours = compiled(program, spy := Spy(codegen=False))
    for call in inputs, *later:
        for got, want in zip(evaluate(ours, call), evaluate(program, in_float64(call)), strict=True):
            torch.testing.assert_close(got.double(), want, rtol=2**-7, atol=2**-8)
    assert_no_rule_failed(spy)
    assert {(finding.rule, finding.fixed) for finding in spy.findings} == {(OVERFLOW, True)}, spy.findings
    assert "attention(" in spy.after[0], spy.after[0]


def is_not_repaired(program, *inputs, **settings):
    """For a program that may be reported, and must not change."""
    spy = assert_keeps_contract(program, *inputs, codegen=False, **settings)
    assert not [finding for finding in spy.findings if finding.fixed], spy.findings


def data(*shape, dtype=F32, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def leaf(*shape, dtype=F32, scale=1.0):
    return data(*shape, dtype=dtype, scale=scale).requires_grad_()


def flags(*shape):
    """Mostly true, and always so in the first column."""
    keep = torch.rand(shape) > 0.3
    keep[..., 0] = True
    return keep


def codes(*shape, low=0, high=256, dtype=U8):
    return torch.randint(low, high, shape).to(dtype)


def qkv(queries=5, keys=5, batch=(2, 2)):
    return [leaf(*batch, length, 8, dtype=F16) for length in (queries, keys, keys)]


def fp8_parts():
    """Two matrices of codes that fill their range, and their scales."""
    weights = [data(4, 8), data(4, 8, scale=3)]
    scales = [w.abs().max() / 448 for w in weights]
    return [(w / scale).to(E4M3) for w, scale in zip(weights, scales, strict=True)], scales


def nf4_table():
    packed, state = bnb.quantize_4bit(data(8, 24), blocksize=64, quant_type="nf4")
    return packed, state.absmax


def dequantized(packed, absmax):
    return torch.ops.bitsandbytes.dequantize_4bit.default(packed, absmax, 64, "nf4", (8, 24), F32)
