import torch
from harness import cases

from fixed_inductor.testing import assert_left_alone, assert_repaired

RULE = "scale-mismatch"
E4M3 = torch.float8_e4m3fn
#: Each has three bits or fewer, so a scale that is a power of two loses nothing.
X = torch.tensor([[0.5, -1.25, 2, 0.75], [20, 3, -6, 1]])


def check(program, exact, **settings):
    return assert_repaired(RULE, program, X, exact=exact, **{"rtol": 1e-6, "codegen": False, **settings})


def scale_of(x, top=448):
    return x.abs().amax(-1, keepdim=True).clamp(min=1e-6) / top


def to_fp8(x):
    return x.clamp(-448, 448).to(E4M3)


def to_int8(x):
    return x.round().clamp(-127, 127).to(torch.int8)


def upwards(scale):
    return scale.log2().ceil().exp2()


def both(program, **settings):
    """`program(x, choose)` quantizes with `choose(plain scale, rounded scale)`."""

    def mended(x):
        return program(x, lambda plain, rounded: rounded)

    check(lambda x: program(x, lambda plain, rounded: plain), mended, mended=mended, **settings)


def round_trip(x, choose, rounding=upwards):
    scale = scale_of(x)
    rounded = rounding(scale)
    return to_fp8(x / choose(scale, rounded)).to(x.dtype) * rounded


def test_a_power_of_two():
    both(round_trip, codegen=True)


ROUNDINGS = {
    "a power": lambda scale: 2 ** scale.log2().floor(),
    "a limited exponent": lambda scale: torch.pow(2.0, scale.log2().ceil().clamp(-127, 127)),
}


@cases(ROUNDINGS, "rounding")
def test_roundings(rounding):
    both(lambda x, choose: round_trip(x, choose, rounding))


def test_blocks_that_are_returned_with_an_inverse():
    def quantize(x, choose):
        blocks = x.view(len(x), -1, 2)
        gain = (1 / scale_of(blocks, 127)).squeeze(-1) * 0.9
        codes = to_int8(blocks * choose(gain, gain.log2().floor().exp2())[..., None])
        return codes.flatten(1), 1 / gain.log2().floor().exp2()

    both(quantize)


def test_a_scale_that_is_applied_twice():
    def program(x, undo=torch.mul):
        gain = 256 / x.abs().amax(-1, keepdim=True).clamp(min=1e-6)
        return undo(to_fp8(x * gain).to(x.dtype), gain)

    check(program, lambda x: program(x, torch.div), mended=lambda x: program(x, torch.div))


def also_its_own(x, s):
    codes = to_fp8(x / s)
    return codes, s, upwards(s)


LOOKALIKES = {
    "one scale": lambda x, s: to_int8(x / s) * s,
    "an inverse": lambda x, s: to_fp8(x * s.reciprocal()).float() * s,
    "a gain": lambda x, s: to_fp8(x / s).float() * (s * x[0, 0]),
    "after a product": lambda x, s: (to_fp8(x * s).float() @ to_fp8(x / s).float().T) * s,
    "half precision": lambda x, s: (to_int8(x / s), s.half()),
    "both scales are returned": also_its_own,
    "another scale": lambda x, s: to_fp8(x / s).float() * upwards(s.flip(0) + 1),
    "made up for": lambda x, s: to_int8(x * s) * s / s.square(),
    "nothing is rounded": lambda x, s: (x * s).clamp(-1, 1) * s,
    "a mask twice": lambda x, s: (x * (s > 0.01)).round() * (s > 0.01),
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program, X, scale_of(X, 127))


REPORTED = {
    "a given scale, twice": lambda x, s: to_int8(x / s) / s,
    "double quantization": lambda x, s: to_int8(x / s) * to_fp8(s).float(),
    "downwards with no clamp": lambda x, s: (x / s).round() * s.log2().floor().exp2(),
}


@cases(REPORTED)
def test_what_is_only_reported(program):
    assert_left_alone(program, X, scale_of(X, 127), reported=RULE)
