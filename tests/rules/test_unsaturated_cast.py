import random

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from fixed_inductor.testing import assert_left_alone, assert_repaired, snapshot
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy

RULE = "unsaturated-cast"
E4M3, E5M2, E4M3_UZ = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
TARGETS = [E5M2, E4M3_UZ, torch.float8_e5m2fnuz, torch.int8, torch.uint8]


def ends(dtype):
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def outliers(target, shape=(4, 32), dtype=torch.float32):
    """Values, and a scale that takes some of them beyond each end of the range."""
    x = torch.randn(shape)
    x[..., 0], x[..., -1] = 3, -3
    return x.to(dtype), torch.full((*shape[:-1], 1), 2 / ends(target)[1], dtype=dtype)


def tolerance(target):
    return (
        {"rtol": 0.07 if target == E4M3_UZ else 0.13, "atol": 0.01}
        if target.is_floating_point
        else {"rtol": 0, "atol": 2}
    )


@pytest.mark.parametrize(("target", "dynamic"), [(E5M2, False), (E4M3_UZ, True), (torch.int8, False)])
def test_static_scale(target, dynamic):
    def saturated(x, scale):
        return (x / scale).clamp(*ends(target))

    assert_repaired(
        RULE,
        lambda x, scale: (x / scale).to(target),
        *outliers(target),
        exact=saturated,
        mended=lambda x, scale: saturated(x, scale).to(target),
        dynamic=dynamic,
        **tolerance(target),
    )


def test_image_output():
    def exact(x):
        return ((x / 2 + 0.5) * 255).round().clamp(0, 255).permute(1, 2, 0)

    def defective(x):
        return (x / 2 + 0.5).mul(255).round().permute(1, 2, 0).byte()

    assert_repaired(RULE, defective, torch.randn(3, 8, 8), exact=exact, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_audio_output(dtype):
    wave = torch.tensor([0.25, -0.5, 1, -1, 1.25, -1.5], dtype=dtype).repeat(8)
    assert_repaired(
        RULE,
        lambda x: (x * 32768).to(torch.int16),
        wave,
        exact=lambda x: (x * 32768).clamp(-32768, 32767),
        mended=lambda x: (x.float() * 32768).clamp(-32768, 32767).short(),
        rtol=0,
    )


WORDS = {
    "a peak of exactly 1": (lambda x: x.clamp(-1, 1) * 2**15, torch.int16, torch.float32),
    "a limit that half precision rounds up": (lambda x: x.clamp(-1, 1) * 32767, torch.int16, torch.bfloat16),
    "a clamp that it rounds up": (lambda x: (x * 32767).clamp(-32767, 32767), torch.int16, torch.bfloat16),
    "a 16-bit image": (lambda x: (x * 65535).round(), torch.uint16, torch.float32),
}


@pytest.mark.parametrize(("scaled", "target", "dtype"), WORDS.values(), ids=WORDS)
def test_sixteen_bits(scaled, target, dtype):
    x = torch.tensor([0.25, -0.5, 1, 1.25], dtype=dtype)
    exact = {"exact": lambda x: scaled(x).clamp(*ends(target)), "rtol": 0, "atol": 1}
    assert_repaired(RULE, lambda x: scaled(x).to(target), x, codegen=False, **exact)


def test_what_is_not_finite_stays_so_and_gradients_pass():
    x = torch.tensor([1.0, 1e6, -torch.inf, torch.nan], requires_grad=True)
    values, gradient = evaluate(lambda x: (x * 2).to(E5M2).float(), [x], Spy())
    want = torch.tensor([2, 57344, -torch.inf, torch.nan])
    torch.testing.assert_close(values, want, rtol=0, atol=0, equal_nan=True)
    assert gradient.tolist() == [0.5, 1, 1.5, 0.5]


def test_a_quotient_that_overflows_float16_saturates():
    x, scale = torch.tensor([1.0, 1000.0]).half(), torch.tensor(2.0**-10).half()
    assert evaluate(lambda x, scale: (x / scale).to(E5M2), [x, scale], Spy(codegen=False))[0].tolist() == [1024, 57344]


SCALINGS = {
    "divided": lambda x, scale: x / scale,
    "by the inverse": lambda x, scale: torch.mul(scale.reciprocal(), x),
    "in place": lambda x, scale: x.clone().div_(scale),
    "widened": lambda x, scale: x.float().div(other=scale.float()),
    "rounded": lambda x, scale: torch.round(x / scale),
    "with a zero point": lambda x, scale: 3 + (x / scale).floor(),
    "views": lambda x, scale: (x / scale).mT.contiguous().flatten(),
    "joined": lambda x, scale: torch.cat([x / scale, x]),
    "masked": lambda x, scale: x / scale * (x != 0),
    "one-sided clamp": lambda x, scale: (x / scale).relu(),
    "clamp too wide": lambda x, scale: (x / scale).clamp(-65000, 65000),
    "NaN replaced": lambda x, scale: (x / scale).nan_to_num(),
    "delayed scale": lambda x, scale: x * (1 / scale.max()),
}


def assigned(y, target):
    codes = torch.empty_like(y, dtype=target)
    codes[...] = y
    return codes


CASTS = {
    "to": lambda y, target: y.to(target),
    "keyword": lambda y, target: y.to(device=y.device, dtype=target, copy=True),
    "type": lambda y, target: y.type(target),
    "type_as": lambda y, target: y.type_as(torch.empty(0, dtype=target)),
    "copied": lambda y, target: torch.empty_like(y, dtype=target).copy_(y),
    "assigned": assigned,
}


def assert_spelling_repaired(scaling, cast, target, *inputs, **settings):
    def defective(x, scale):
        return CASTS[cast](SCALINGS[scaling](x, scale), target)

    def exact(x, scale):
        return SCALINGS[scaling](x, scale).clamp(*ends(target))

    assert_repaired(RULE, defective, *inputs, exact=exact, codegen=False, **tolerance(target), **settings)


@pytest.mark.parametrize("name", SCALINGS)
def test_ways_to_scale(name):
    assert_spelling_repaired(name, "to", E4M3_UZ, *outliers(E4M3_UZ))


@pytest.mark.parametrize("name", CASTS)
def test_ways_to_cast(name):
    assert_spelling_repaired("divided", name, torch.int8, *outliers(torch.int8))


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    target = choose(TARGETS)
    dtype = choose([torch.bfloat16, torch.float32, torch.float64] + [torch.float16] * (ends(target)[1] < 256))
    inputs = outliers(target, choose([(1, 2), (5, 33), (2, 3, 16)]), dtype)
    assert_spelling_repaired(
        choose(list(SCALINGS)), choose(list(CASTS)), target, *inputs, dynamic=choose([False, True])
    )


def amax(x):
    return x.abs().amax(-1, keepdim=True).clamp(min=1e-12)


@pytest.mark.parametrize(
    "scaled",
    [
        lambda x: x / (amax(x) / 128),
        lambda x: x * (255 / amax(x)),
        lambda x: (x @ x.new_ones(32, 32)) / (amax(x) / 127),
        lambda x: x / x.norm(dim=-1, keepdim=True) / 0.001,
        lambda x: x / (amax(x).clamp(max=1) / 127),
        lambda x: (x * 100).round().int() + 3,
    ],
    ids=[
        "one too many",
        "the range of uint8",
        "of another tensor",
        "a norm and a static scale",
        "capped",
        "through int32",
    ],
)
def test_scales_that_do_not_bound(scaled):
    x = outliers(torch.int8)[0]
    assert_repaired(
        RULE, lambda x: scaled(x).char(), x, exact=lambda x: scaled(x).clamp(-128, 127), rtol=0, atol=1, codegen=False
    )


def min_max(x):
    low, high = torch.aminmax(x)
    scale = (high - low).clamp(min=1e-6) / 255
    return (torch.round(x / scale) - torch.round(low / scale)).to(torch.uint8)


def mx(x):
    blocks = x.reshape(-1, 32)
    exponent = torch.ceil(torch.log2(amax(blocks) / 448)).clamp(-127, 127)
    return (blocks * torch.exp2(-exponent)).to(E4M3)


def with_history(x):
    history = torch.ones(4)
    history[0] = x.abs().max()
    return (x * (448 / history.max())).to(E4M3)


CORRECT = {
    "not scaled": lambda x: x.to(E4M3),
    "a gate": lambda x: (F.silu(x) * x).to(E4M3),
    "clamped in place": lambda x: x.mul(255).add_(0.5).clamp_(0, 255).byte(),
    "clamped before": lambda x: ((x / 2 + 0.5).clamp(0, 1) * 255).round().byte(),
    "clamped side by side": lambda x: (x * 100).clamp_min(-128).clamp_max(127).char(),
    "clamped by tensors": lambda x: torch.minimum((x * 100).relu(), torch.tensor(255.0)).byte(),
    "clamped to a learned range": lambda x: (x.clamp(-(a := x.std()), a) * (127 / a)).char(),
    "unsigned codes in int8": lambda x: (x * 100).clamp(0, 255).char(),
    "sigmoid": lambda x: (x.sigmoid() * 255).byte(),
    "tanh": lambda x: ((x.tanh() + 1) * 127.5).byte(),
    "hardtanh": lambda x: (F.hardtanh(x) * 127).char(),
    "probabilities": lambda x: (x.softmax(-1) * 448).to(E4M3),
    "shifted exponentials": lambda x: ((x - x.amax(-1, True)).exp() * 448).to(E4M3),
    "a mask": lambda x: ((x > 0).float() * 255).byte(),
    "from bytes": lambda x: (x.view(torch.uint8) / 255 * 200).byte(),
    "resized bytes": lambda x: (F.interpolate(x.view(torch.uint8)[None] / 255, scale_factor=2) * 255).byte(),
    "unit vectors": lambda x: (F.normalize(x) * 127).round().char(),
    "own maximum": lambda x: (x / (amax(x) / 448)).to(E4M3),
    "own maximum, inverted": lambda x: (x.double() * (127 / amax(x)).double()).round().char(),
    "own maximum, with a margin": lambda x: (x / (amax(x) / 448 * 2 + 1e-6)).to(E4M3),
    "own maximum, smoothed": lambda x: ((y := x / x.std(0)) * 127 / amax(y)).char(),
    "shared maximum": lambda x: (x[0] / (torch.maximum(amax(x[0]), amax(x[1])) / 448)).to(E4M3),
    "maximum in a history": with_history,
    "scales of blocks": lambda x: (amax(x) / (x.abs().max().clamp(min=1e-12) / 448)).to(E4M3),
    "MX": mx,
    "min-max": min_max,
    "min-max image": lambda x: ((x - x.min()) / (x.max() - x.min()) * 255).byte(),
    "heat map": lambda x: (255 * (y := x.relu()) / y.max()).byte(),
    "clipped audio": lambda x: (x.clamp(-1, 1) * 32767).short(),
    "normalised audio": lambda x: (x / amax(x) * 32767).short(),
    "unsigned samples in int16": lambda x: (x * 65535).clamp(0, 65535).short(),
    "coordinates": lambda x: (x * 640).round().short(),
    "int16 before a clamp": lambda x: ((x * 5000).round().short() + 3).clamp(-128, 127).char(),
    "a phase accumulator": lambda x: ((x * 65536).short() * (torch.pi / 32768)).sin(),
    "overflow probe": lambda x: (x * 1e5).to(E5M2).float().isinf().any(),
    "round trip probe": lambda x: (y := (x * 100).round()).char() != y,
    "bits": lambda x: (x * 100).char() & 15,
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_programs(name):
    assert_left_alone(CORRECT[name], torch.randn(4, 32))


def test_ranges_that_are_passed_in():
    def fn(x, top, ratio):
        codes = (x * 100).clamp(-top, top).to(E4M3)
        return (codes.float() * ratio).to(E4M3), (x.tanh() * top).to(E4M3)

    assert_left_alone(fn, torch.randn(4, 32), 448.0, torch.tensor(0.5), dynamic=True)


def test_snapshot():
    assert_expected_inline(
        snapshot(lambda x, scale: (x / scale).to(E5M2), *outliers(E5M2)),
        """\
# before
%0: f32[4, 32] = div(x, scale)
%1: f8_e5m2[4, 32] = cast(%0)
return %1
# after
%0: f32[4, 32] = div(x, scale)
%1: f32[4, 32] = abs(%0)
%2: bool[4, 32] = lt(%1, inf)
%3: f32[4, 32] = clamp(%0, -57344.0, 57344.0)
%4: f32[4, 32] = where(%2, %3, %0)
%5: f8_e5m2[4, 32] = cast(%4)
return %5""",
    )
