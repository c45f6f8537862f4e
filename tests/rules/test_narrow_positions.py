import math
import random

import pytest
import torch
from expecttest import assert_expected_inline
from harness import cases

from fixed_inductor import scan
from fixed_inductor.testing import assert_left_alone, assert_repaired, snapshot
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy

RULE = "narrow-positions"
BF16 = torch.bfloat16
POSITIONS = torch.arange(1024)
FREQUENCIES = (100.0 ** -(torch.arange(8) / 8)).to(BF16)


def check(program, *inputs, **settings):
    return assert_repaired(RULE, program, *inputs, **{"exact": program, "rtol": 0, "atol": 5e-3, **settings})


def table(frequencies):
    return torch.outer(torch.arange(1024).to(frequencies.dtype), frequencies).sin()


def rotate(x, frequencies):
    angles = torch.arange(x.shape[0], dtype=x.dtype)[:, None] * frequencies
    return x * angles.cos() + x.flip(1) * angles.sin()


def test_a_rotation_with_its_gradient():
    def mended(x, frequencies):
        return x * (torch.arange(x.shape[0])[:, None] * frequencies.float()).cos().to(x.dtype)

    check(rotate, torch.rand(1024, 8).to(BF16).requires_grad_(), FREQUENCIES, mended=mended, atol=0.02)


def test_a_matmul_under_autocast():
    def angles(frequencies):
        return POSITIONS[:, None].to(frequencies.dtype) @ frequencies[None]

    def program(frequencies):
        with torch.autocast("cpu", BF16):
            return angles(frequencies).cos()

    check(program, FREQUENCIES.float(), exact=lambda frequencies: angles(frequencies).cos())


def test_it_only_reports_by_default():
    spy = Spy(codegen=False, opt_in=[])
    evaluate(table, [FREQUENCIES], spy)
    assert [(finding.rule, finding.fixed) for finding in spy.findings] == [(RULE, False)]
    assert spy.before == spy.after


def interleaved(f):
    angles, result = POSITIONS[:, None] * f, f.new_zeros(1024, 16)
    result[:, 0::2], result[:, 1::2] = angles.sin(), angles.cos()
    return result


SPELLINGS = {
    "promotion": lambda f: (POSITIONS[:, None] * f).sin(),
    "einsum": lambda f: torch.einsum("..., f -> ... f", POSITIONS.to(f.dtype), f).repeat_interleave(2, -1).cos(),
    "angles cast": lambda f: (POSITIONS[:, None] * f.float()).to(f.dtype).sin(),
    "positions cast and widened again": lambda f: (POSITIONS.to(f.dtype).float()[:, None] * f).sin(),
    "frequencies": lambda f: (POSITIONS[:, None].float() * torch.exp(-torch.arange(8).to(f.dtype) / 3)).sin(),
    "offset": lambda f: ((torch.arange(8, dtype=f.dtype) + 1000)[:, None] * f.float()).sin(),
    "counted": lambda f: ((POSITIONS >= 0).to(f.dtype).cumsum(0)[:, None] * f.float()).sin(),
    "linspace": lambda f: (torch.linspace(0, 1023, 1024, dtype=f.dtype)[:, None] * f.float()).sin(),
    "wrapped": lambda f: (POSITIONS[:, None] * f % (2 * math.pi)).sin(),
    "polar": lambda f: torch.view_as_real(torch.polar(torch.ones(1024, 8), (POSITIONS[:, None] * f).float())),
    "complex exponential": lambda f: torch.view_as_real(torch.exp(1j * (POSITIONS[:, None] * f).float())),
    "interleaved": interleaved,
}


@cases(SPELLINGS)
def test_spellings(program):
    check(program, FREQUENCIES, codegen=False)


@pytest.mark.parametrize("steps", [torch.tensor([999, 937]), torch.tensor([999.0, 937.5]), torch.tensor(937.5)])
def test_timesteps(steps):
    check(lambda t, f: (t.to(f.dtype).float()[..., None] * f).sin(), steps, FREQUENCIES, codegen=False)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_match_float64(seed):
    rng = random.Random(seed)
    product = rng.choice([lambda p, f: torch.outer(p, f), lambda p, f: p[:, None] * f, lambda p, f: f * p.view(-1, 1)])
    arrange = rng.choice([lambda a: a, lambda a: torch.cat([a, a], -1), lambda a: a.T[None]])
    wave = rng.choice([torch.sin, torch.cos])
    x = torch.zeros(rng.randint(300, 3000), dtype=rng.choice([BF16, torch.float16]))

    def program(x, f):
        return wave(arrange(product(torch.arange(len(x)).type_as(x), f)))

    check(program, x, torch.rand(rng.randint(2, 9)).to(x.dtype), codegen=False, dynamic=bool(seed % 2))


def waves(positions):
    return (positions[:, None] * FREQUENCIES.float()).sin()


LOOKALIKES = {
    "exact range": lambda x: waves(torch.arange(257, dtype=BF16)),
    "exact range in float16": lambda x: waves(torch.arange(2048).half()),
    "even positions": lambda x: waves(torch.arange(0, 512, 2, dtype=BF16)),
    "interpolated positions": lambda x: waves(torch.arange(64, dtype=BF16) / 4 + 0.5),
    "head of a long range": lambda x: waves(torch.arange(1024)[:128].to(BF16)),
    "positions in a window": lambda x: waves((POSITIONS % 64).to(BF16)),
    "half a turn": lambda x: (torch.arange(1024, dtype=BF16) / 1024 * math.pi).cos(),
    "activations": lambda x: (30 * x).sin(),
    "activations with a phase": lambda x: (x + torch.arange(8)).sin(),
    "layer": lambda x: (x @ x.T).sin(),
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program, torch.randn(16, 8).to(BF16))


class Rotary(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.register_buffer("frequencies", base ** -torch.arange(8.0))

    def forward(self, positions):
        return (positions[:, None].float() * self.frequencies.float()).cos()


def test_a_rounded_buffer_is_reported():
    assert_left_alone(Rotary(3).to(BF16), POSITIONS, reported=RULE)
    [finding] = scan(Rotary(3).to(BF16), POSITIONS)
    assert "load the model with dtype=torch.bfloat16" in finding.advice


def test_a_buffer_that_lost_nothing():
    assert_left_alone(Rotary(3), POSITIONS)
    assert_left_alone(Rotary(2).to(BF16), POSITIONS)


def test_snapshot():
    assert_expected_inline(
        snapshot(table, FREQUENCIES),
        """\
# before
%0: i64[1024] = arange(0, 1024, 1)
%1: bf16[1024] = cast(%0)
%2: bf16[1024, 8] = matmul(%1, frequencies)
%3: bf16[1024, 8] = sin(%2)
return %3
# after
%0: i64[1024] = arange(0, 1024, 1)
%1: f32[1024] = cast(%0)
%2: f32[8] = cast(frequencies)
%3: f32[1024, 8] = matmul(%1, %2)
%4: f32[1024, 8] = sin(%3)
%5: bf16[1024, 8] = cast(%4)
return %5""",
    )
