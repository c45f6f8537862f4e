import math
import random

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from harness import cases

from fixed_inductor.testing import assert_left_alone, assert_repaired, snapshot

RULE = "zero-point-wrap"


def quantized(shape=(4, 64), dtype=torch.uint8, scale_dtype=torch.float32):
    """Codes over the whole range, with a zero point and a scale for each row."""
    info = torch.iinfo(dtype)
    codes = torch.randint(info.min, info.max + 1, shape, dtype=dtype)
    codes[..., 0] = info.min
    zero = torch.randint(60, 120, (*shape[:-1], 1), dtype=dtype)
    return codes, zero, (torch.rand(zero.shape) + 0.5).to(scale_dtype)


def dequantize(q, zero, scale):
    return (q - zero).float() * scale


def widened(q, zero, scale):
    return (q.int() - zero) * scale


def on_wide_codes(fn):
    return lambda q, zero, scale: fn(q.long(), zero.long(), scale)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.uint8, False), (torch.int8, True)])
def test_dequantizer(dtype, dynamic):
    q, zero, scale = quantized(dtype=dtype)
    inputs = q, zero, scale.requires_grad_()
    assert_repaired(RULE, dequantize, *inputs, exact=widened, mended=widened, rtol=1e-5, dynamic=dynamic)


def test_packed_weights_of_a_linear_layer():
    def linear(x, packed, scale):
        codes = torch.stack([(packed & 15) - 8, (packed >> 4) - 8], -1).flatten(1)
        return F.linear(x, codes.to(x.dtype)) * scale.T

    packed, _, scale = quantized((4, 8))
    x = torch.randn(3, 16, requires_grad=True)
    assert_repaired(RULE, linear, x, packed, scale, exact=lambda x, p, s: linear(x, p.long(), s), rtol=1e-5, atol=1e-4)


def augmented(q, zero):
    q = q.clone()
    q -= zero
    return q


DIFFERENCES = {
    "operator": lambda q, zero: q - zero,
    "function": lambda q, zero: torch.subtract(input=q, other=zero),
    "in place": lambda q, zero: q.clone().sub_(zero),
    "augmented": augmented,
    "reversed": lambda q, zero: torch.rsub(zero, q),
    "negated": lambda q, zero: -zero + q,
    "alpha": lambda q, zero: q.add(zero, alpha=-1),
    "constant": lambda q, zero: q - 100,
    "negative constant": lambda q, zero: q + -100,
    "0-d integer": lambda q, zero: q - zero.flatten()[0].long(),
    "expanded": lambda q, zero: q - zero.expand_as(q),
    "indexed": lambda q, zero: q - zero[..., torch.zeros(q.shape[-1], dtype=torch.long)],
    "views after": lambda q, zero: (q - zero).mT.contiguous().mT,
    "split and joined": lambda q, zero: torch.cat((q - zero).chunk(2, -1)[::-1], -1),
    "gathered after": lambda q, zero: (q - zero).index_select(-1, torch.arange(q.shape[-1]).flip(0)),
}
SCALINGS = {
    "cast": lambda d, scale: d.to(scale.dtype) * scale,
    "promoted": lambda d, scale: scale * d,
    "divided": lambda d, scale: d / scale,
    "through an integer": lambda d, scale: d.int().type_as(scale).mul_(scale),
    "with an integer subscale": lambda d, scale: d.long() * 2 * scale,
    "constant": lambda d, scale: d.to(scale) * 0.25,
    "with an offset": lambda d, scale: torch.addcmul(torch.zeros_like(scale), d.to(scale.dtype), scale),
    "read twice": lambda d, scale: (d * scale, d.to(scale.dtype) / 4),
}


def assert_spelling_repaired(difference, scaling, *inputs, **settings):
    def defective(q, zero, scale):
        return SCALINGS[scaling](DIFFERENCES[difference](q, zero), scale)

    rtol = 2 * torch.finfo(inputs[2].dtype).eps
    assert_repaired(RULE, defective, *inputs, exact=on_wide_codes(defective), rtol=rtol, codegen=False, **settings)


@pytest.mark.parametrize("name", DIFFERENCES)
def test_ways_to_subtract(name):
    assert_spelling_repaired(name, "cast", *quantized())


@pytest.mark.parametrize("name", SCALINGS)
def test_ways_to_scale(name):
    assert_spelling_repaired("operator", name, *quantized())


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    shape, dtype = choose([(1, 2), (5, 33), (2, 3, 16)]), choose([torch.uint8, torch.int8])
    inputs = quantized(shape, dtype, choose([torch.float16, torch.bfloat16, torch.float32]))
    assert_spelling_repaired(choose(list(DIFFERENCES)), choose(list(SCALINGS)), *inputs, dynamic=choose([False, True]))


def test_other_readers_keep_the_wrapped_bytes():
    def exact(q, zero, scale):
        return widened(q, zero, scale), q - zero

    assert_repaired(RULE, lambda q, z, s: ((d := q - z) * s, d), *quantized(), exact=exact, rtol=1e-6, codegen=False)


def images():
    return torch.randint(256, (2, 3, 8, 8), dtype=torch.uint8).unbind()


def test_psnr():
    def psnr(a, b):
        return 10 * torch.log10(255**2 / ((a - b).pow(2).sum() / a.numel()))

    assert_repaired(RULE, psnr, *images(), exact=lambda a, b: psnr(a.long(), b.long()), rtol=1e-5)


ERRORS = {
    "squared, then cast": lambda a, b: ((a - b) ** 2).float().mean(),
    "cast, then squared": lambda a, b: (a - b).float().square().mean(),
    "times itself": lambda a, b: ((d := a - b) * d).flatten(1).sum(1),
    "written twice": lambda a, b: ((a - b) * (a - b)).sum(),
    "through an integer": lambda a, b: ((d := (a - b).int()) * d).sum(),
    "a mean with a dtype": lambda a, b: (a - b).square().mean(dtype=torch.float32),
    "scaled": lambda a, b: (a - b).square() / 255**2,
    "absolute": lambda a, b: (a - b).abs().sum(),
    "norm": lambda a, b: (a - b).float().norm(),
    "neighbours": lambda a, b: (a[..., 1:] - a[..., :-1]).abs().float().mean(),
}


@cases(ERRORS)
def test_errors_between_images(program):
    assert_repaired(RULE, program, *images(), exact=lambda a, b: program(a.long(), b.long()), rtol=1e-5, codegen=False)


CORRECT = {
    "a square as a hash": lambda q, zero, s: (q - zero).square().sum() % 256,
    "a square in bytes": lambda q, zero, s: (q - zero).square(),
    "a squared distance": lambda q, zero, s: (torch.maximum(q, zero) - torch.minimum(q, zero)).float().square(),
    "a distance on a circle": lambda q, zero, s: torch.minimum(q - zero, zero - q).float().square(),
    "a square of the signed byte": lambda q, zero, s: (q - zero).to(torch.int8).float().square(),
    "the size of the signed byte": lambda q, zero, s: (q - zero).view(torch.int8).abs().sum(),
    "changed pixels": lambda q, zero, s: ((q - zero).abs() > 0).sum(),
    "a ramp that is squared": lambda q, zero, s: (255 - q).float().square(),
    "never scaled": lambda q, zero, s: (q - zero).float() + s,
    "masked": lambda q, zero, s: ((q - zero) & 15) * s,
    "modulo": lambda q, zero, s: (q - zero).int() % 16 * s,
    "viewed as signed": lambda q, zero, s: (q - 128).view(torch.int8) * s,
    "cast to signed": lambda q, zero, s: (q - 128).to(torch.int8).float() * s,
    "a hash": lambda q, zero, s: ((q - zero) * 31).float() * s,
    "an index": lambda q, zero, s: torch.arange(256.0)[(q - zero).long()] * s,
    "an angle": lambda q, zero, s: ((q - zero) * (2 * math.pi / 256)).cos(),
    "inverted": lambda q, zero, s: (255 - q) * s,
    "signed low nibble": lambda q, zero, s: ((q & 15).to(torch.int8) - 8) * s,
    "signed high nibble": lambda q, zero, s: ((q >> 4).to(torch.int8) - 8) * s,
    "sign extension": lambda q, zero, s: (((q & 15).to(torch.int8) ^ 8) - 8) * s,
    "low nibble by subtraction": lambda q, zero, s: (q - (q >> 4 << 4)) * s,
    "last digit": lambda q, zero, s: (q - q // 10 * 10) * s,
    "min-max": lambda q, zero, s: (q - q.min()) / (q.max() - q.min()),
    "saturating": lambda q, zero, s: (q.clamp(min=zero) - zero) * s,
    "distance": lambda q, zero, s: torch.where(q > zero, q - zero, zero - q) * s,
    "float zero point": lambda q, zero, s: (q - zero.float()) * s,
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_programs(name):
    assert_left_alone(CORRECT[name], *quantized())


def test_counters_that_may_be_meant_to_wrap_are_reported():
    assert_left_alone(lambda ticks: (ticks[1:] - ticks[:-1]) * 0.001, quantized()[0], reported=RULE)


def test_snapshot():
    assert_expected_inline(
        snapshot(dequantize, *quantized()),
        """\
# before
%0: u8[4, 64] = sub(q, zero)
%1: f32[4, 64] = cast(%0)
%2: f32[4, 64] = mul(%1, scale)
return %2
# after
%0: i32[4, 64] = cast(q)
%1: i32[4, 1] = cast(zero)
%2: i32[4, 64] = sub(%0, %1)
%3: f32[4, 64] = cast(%2)
%4: f32[4, 64] = mul(%3, scale)
return %4""",
    )
