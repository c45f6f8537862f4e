import random

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from harness import cases

from fixed_inductor.testing import assert_left_alone, assert_repaired, snapshot

RULE = "vanishing-epsilon"


def with_a_zero_row(*shape):
    x = torch.randn(shape).half()
    x[0] = 0
    return x


def probabilities(dtype):
    return torch.tensor([0, 0.25, 0.5, 1], dtype=dtype)


def check(program, *inputs, **settings):
    return assert_repaired(RULE, program, *inputs, **{"exact": program, "rtol": 1e-2, "atol": 1e-3, **settings})


def size(x):
    return x.abs().amax(-1, keepdim=True)


def rescale(x):
    return x / (size(x) + 1e-8)


def cross_entropy(p):
    p = p.clamp(1e-3, 1 - 1e-3)
    return -p.log() - 2 * (1 - p).log()


def test_an_added_epsilon():
    check(rescale, with_a_zero_row(4, 16), mended=lambda x: x / (size(x) + 1e-4))


def test_the_default_epsilon_of_normalize():
    check(lambda x: F.normalize(x), with_a_zero_row(4, 16), mended=lambda x: F.normalize(x.float()).half())


def test_one_minus_epsilon_with_its_gradient():
    check(cross_entropy, probabilities(torch.bfloat16).requires_grad_())


def in_place(x):
    divisor = size(x)
    divisor += 1e-8
    return x / divisor


DIVISIONS = {
    "clamp": lambda x: x / size(x).clamp_min(1e-12).expand_as(x),
    "maximum": lambda x: x / torch.max(size(x), torch.full_like(size(x), 1e-8)),
    "where": lambda x: x / torch.where(size(x) == 0, 1e-8, size(x)),
    "lost in a later cast": lambda x: x / (size(x.float()) + 1e-8).to(x.dtype),
    "first of three terms": lambda x: x / (1e-8 + size(x) + size(x.flip(1))),
    "inverse root": lambda x: x * (size(x) + 1e-12).rsqrt(),
    "negative power": lambda x: x * (size(x) + 1e-12) ** -0.5,
    "scaled inverse": lambda x: x * ((size(x) + 1e-8).reciprocal() * 127),
    "both sides of a ratio": lambda x: (size(x) + 1e-8) / (2 * size(x) + 1e-8),
    "addcdiv": lambda x: torch.addcdiv(x, x, x.abs().sqrt() + 1e-8, value=-0.1),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.flip(1)),
    "in place": in_place,
}


@cases(DIVISIONS)
def test_divisions(program):
    check(program, with_a_zero_row(4, 16), codegen=False)


INVERSES = {
    "reciprocal": lambda x: x * size(x).clamp(min=1e-6).reciprocal(),
    "of a sum": lambda x: (1 / (size(x) + 1e-5))[:, 0, None] * x,
    "scaled up": lambda x: x * (size(x).clamp(min=1e-3).reciprocal() * 127) / 127,
    "there and back": lambda x: (x * (scale := 127 / size(x).clamp(min=1e-5))).round() / scale,
}


@cases(INVERSES)
def test_inverses_that_overflow(program):
    check(program, with_a_zero_row(4, 16), codegen=False, atol=0.04)


def test_an_inverse_that_is_returned_is_only_reported():
    def scaled(x):
        return x * (scale := 127 / size(x).clamp(min=1e-5)), scale

    assert_left_alone(scaled, with_a_zero_row(4, 16), reported=RULE)


LOGARITHMS = {
    "log10": lambda p: torch.log10(p.clamp(min=1e-10)),
    "xlogy": lambda p: torch.xlogy(1 - p, p + 1e-10),
    "complement": lambda p: torch.log(1 - p + 1e-8),
    "log1p": lambda p: torch.log1p(-p.clamp(max=1 - 1e-4)),
    "factor": lambda p: torch.log(1 - p * (1 - 1e-4)),
    "logit": lambda p: torch.logit(p, eps=1e-4),
    "atanh": lambda p: torch.atanh(p.clamp(-1 + 1e-4, 1 - 1e-4)),
    "ratio": lambda p: torch.log((p + 1e-8) / (1 - p + 1e-8)),
}


@cases(LOGARITHMS)
def test_logarithms(program):
    check(program, probabilities(torch.float16), codegen=False)


def test_an_epsilon_that_is_a_symbol():
    check(lambda x, eps: x / (size(x) + eps), with_a_zero_row(4, 16), 1e-8, dynamic=True)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_match_float64(seed):
    rng = random.Random(seed)
    dtype, eps = rng.choice([(torch.float16, 1e-4), (torch.float16, 2e-4), (torch.bfloat16, 1e-3)])
    guard = rng.choice(
        [lambda p: p.clamp(max=1 - eps), lambda p: torch.clip(p, eps, 1 - eps), lambda p: p.clamp_max(1 - eps)]
    )
    pole = rng.choice([lambda p: (1 - p).log(), lambda p: torch.log1p(-p), lambda p: 1 / (1 - p)])
    p = torch.rand([rng.randint(2, 9) for _ in range(rng.randint(1, 3))]).clamp(0.1, 0.9).to(dtype)
    p[0] = 1
    check(lambda p: pole(guard(p)), p.requires_grad_(), codegen=False, dynamic=bool(seed % 2))


LOOKALIKES = {
    "explicit zero": lambda p: p / (p + 0.0),
    "normalize with no guard": lambda p: F.normalize(p, dim=0, eps=0),
    "subnormal but held": lambda p: p / (p + 1e-7),
    "an inverse that fits": lambda p: p * (p + 1e-4).reciprocal(),
    "an inverse root that fits": lambda p: p * (p + 1e-6).rsqrt(),
    "an inverse that is capped": lambda p: p * (1 / (p + 1e-6)).clamp(max=1000),
    "a relative guard that is held": lambda p: p / (p + 1e-3 * p.max()),
    "bfloat16": lambda p: p / (p.bfloat16() + 1e-8),
    "numerator": lambda p: (p + 1e-8) / (p.abs() + 1),
    "no pole": lambda p: torch.log1p(p + 1e-8),
    "the lost end is not used": lambda p: p.clamp(1e-4, 1 - 1e-4).log(),
    "backed up later": lambda p: p / (p + 1e-8).clamp(min=1e-3),
    "backed up earlier": lambda p: p / (p.clamp(min=1e-3) + 1e-8),
    "screened": lambda p: torch.where(p > 0, 1 / (p + 1e-8), 0),
    "cleaned": lambda p: (p / (p + 1e-8)).nan_to_num(),
    "decay rate": lambda p: p / (0.9999 * p + 1),
    "layer_norm": lambda p: F.layer_norm(p, [4], eps=1e-12),
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program, probabilities(torch.float16))


def test_a_guard_that_float32_loses_too_is_only_reported():
    assert_left_alone(lambda p: (1 - p.clamp(max=1 - 1e-9)).log(), probabilities(torch.float16), reported=RULE)


def test_snapshot():
    assert_expected_inline(
        snapshot(rescale, with_a_zero_row(2, 8)),
        """\
# before
%0: f16[2, 8] = abs(x)
%1: f16[2, 1] = amax(%0, dim=-1, keepdim=True)
%2: f16[2, 1] = add(%1, 1e-08)
%3: f16[2, 8] = div(x, %2)
return %3
# after
%0: f16[2, 8] = abs(x)
%1: f16[2, 1] = amax(%0, dim=-1, keepdim=True)
%2: f32[2, 1] = cast(%1)
%3: f32[2, 1] = add(%2, 1e-08)
%4: f32[2, 8] = cast(x)
%5: f32[2, 8] = div(%4, %3)
%6: f16[2, 8] = cast(%5)
return %6""",
    )
