import math
import random

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from fixed_inductor.testing import assert_left_alone, assert_repaired, snapshot
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy

RULE = "mask-overflow"
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def case(dtype, shape=(4, 8)):
    """Scores, and two masks that are true where they hide. Both hide all of the first row, and none of the first column
    elsewhere."""
    masks = torch.rand(2, *shape) < 0.3
    masks[..., 0] = False
    masks[..., 0, :] = True
    return torch.randn(shape).to(dtype), *masks


def exact(z, a, b):
    """A row that is all hidden is uniform."""
    return z.masked_fill(a | b, -1e300).softmax(-1)


def lowest(z):
    return torch.finfo(z.dtype).min


def additive(z, mask):
    return torch.zeros_like(z).masked_fill(mask, lowest(z))


def two_masks(z, a, b):
    return (z + additive(z, a) + additive(z, b)).softmax(-1)


def one_mask(z, a, b):
    return (z + additive(z, a | b)).softmax(-1)


@pytest.mark.parametrize(("dtype", "dynamic"), [(BF16, False), (FP32, True)])
def test_the_sum_of_two_masks(dtype, dynamic):
    def added(z, a, b):
        """The masks swallow the scores, whose gradient still flows."""
        return (z + (a | b).double() * -1e300).softmax(-1)

    z, a, b = case(dtype)
    assert_repaired(
        RULE, two_masks, z.requires_grad_(), a, b, exact=added, mended=one_mask, rtol=0.01, atol=0.004, dynamic=dynamic
    )


def test_a_constant_that_fp16_cannot_hold():
    def defective(z, a, b):
        return z.masked_fill(a | b, -1e9).softmax(-1)

    z, a, b = case(FP16)
    assert_repaired(RULE, defective, z.requires_grad_(), a, b, exact=exact, rtol=2e-3, atol=5e-4)


def assigned(z, a, b):
    z = z.clone()
    z[a | b] = torch.finfo(FP32).min
    return z


def filled_in_a_view(z, a, b):
    z = z.clone()
    z[..., :].masked_fill_(a | b, torch.finfo(FP32).min)
    return z


def accumulated(z, a, b):
    mask = additive(z, a)
    mask += additive(z, b)
    return z + mask


HUGE = torch.finfo(FP32).max
MASKINGS = {
    "filled": lambda z, a, b: torch.masked_fill(z, mask=a | b, value=-HUGE),
    "filled in place": lambda z, a, b: z.clone().masked_fill_(a | b, -HUGE),
    "filled in a view": filled_in_a_view,
    "filled twice": lambda z, a, b: z.masked_fill(a, -HUGE).masked_fill(b, -HUGE),
    "assigned": assigned,
    "selected": lambda z, a, b: torch.where(a | b, -HUGE, z),
    "selected from a tensor": lambda z, a, b: z.where(~(a | b), torch.tensor(-HUGE)),
    "selected from a full tensor": lambda z, a, b: torch.where(a | b, torch.full_like(z, -HUGE), z),
    "multiplied": lambda z, a, b: z + (a | b).to(z.dtype) * -HUGE,
    "one minus": lambda z, a, b: z + (1.0 - (~a & ~b).to(z.dtype)) * -HUGE,
    "minus one": lambda z, a, b: z + ((~a & ~b).to(z.dtype) - 1) * HUGE,
    "subtracted": lambda z, a, b: z - HUGE * (a | b).type_as(z),
    "negated": lambda z, a, b: z + -(HUGE * (a | b).type_as(z)),
    "cast": lambda z, a, b: z + additive(z.float(), a | b)[None].to(z.dtype)[0],
    "cast when positive": lambda z, a, b: z - ((a | b) * HUGE).to(z.dtype),
    "cast after adding": lambda z, a, b: (z + additive(z.float(), a | b)).type_as(z),
    "added in place": lambda z, a, b: z.clone().add_(additive(z.float(), a | b)),
    "two in turn": lambda z, a, b: z + additive(z, a) + additive(z, b),
    "two summed": lambda z, a, b: torch.add(additive(z, a), additive(z, b)) + z,
    "two accumulated": accumulated,
    "two products": lambda z, a, b: z + a.to(z.dtype) * lowest(z) - b.to(z.dtype) * -lowest(z),
    "filled and added": lambda z, a, b: z.masked_fill(a, lowest(z)) + additive(z, b),
    "three": lambda z, a, b: z + additive(z, a) + additive(z, b) + additive(z, a),
    "with a temperature": lambda z, a, b: (z / 2).masked_fill(a | b, lowest(z)) / 0.5,
}


def by_hand(z):
    weights = (z - z.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


SOFTMAXES = {
    "method": lambda z: z.softmax(-1),
    "in fp32": lambda z: F.softmax(z, dim=-1, dtype=FP32),
    "widened": lambda z: torch.softmax(z.float().flatten(0, -2), -1).view_as(z),
    "module": torch.nn.Softmax(-1),
    "shifted": lambda z: (z - z.amax(-1, keepdim=True)).softmax(-1),
    "by hand": by_hand,
}


def assert_spelling_repaired(masking, softmax, *inputs, **settings):
    def defective(z, a, b):
        return SOFTMAXES[softmax](MASKINGS[masking](z, a, b))

    codegen = masking == "assigned"  # In torch 2.16 it raises in eager mode, and is silent only when compiled.
    assert_repaired(RULE, defective, *inputs, exact=exact, rtol=0.03, atol=1e-3, codegen=codegen, **settings)


@pytest.mark.parametrize("name", MASKINGS)
def test_ways_to_mask(name):
    assert_spelling_repaired(name, "method", *case(FP16))


@pytest.mark.parametrize("name", SOFTMAXES)
def test_ways_to_take_the_softmax(name):
    assert_spelling_repaired("two in turn", name, *case(BF16))


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    inputs = case(choose([FP16, BF16]), choose([(2, 2), (5, 33), (2, 3, 4, 16)]))
    assert_spelling_repaired(choose(list(MASKINGS)), choose(list(SOFTMAXES)), *inputs, dynamic=choose([False, True]))


def test_a_constant_that_is_passed_in():
    def defective(z, a, b, constant):
        return (z + (a | b).to(z.dtype) * constant).softmax(-1)

    for constant in (-1e9, torch.tensor(-1e9)):
        inputs = *case(FP16), constant
        assert_repaired(
            RULE, defective, *inputs, exact=lambda *x: exact(*x[:3]), rtol=0.01, codegen=False, dynamic=True
        )


def test_masks_that_are_passed_in_keep_their_infinities():
    z, a, b = case(BF16)
    first, second = additive(z, a), additive(z, b)
    first[0, 1:] = -math.inf
    (got,) = evaluate(lambda z, first, second: (z + first + second).softmax(-1), (z, first, second), Spy())
    want = exact(z.double(), a, b)
    want[0] = torch.eye(8)[0]
    torch.testing.assert_close(got.double(), want, rtol=0.01, atol=0)


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, mask: torch.baddbmm(mask, q, q.mT).softmax(-1) @ q,
        lambda q, mask: (q @ q.mT + mask).softmax(-1, dtype=BF16) @ q,
    ],
    ids=["baddbmm", "dtype of the softmax"],
)
def test_an_fp32_mask_under_autocast(attend):
    def defective(q, hidden):
        with torch.autocast("cpu", BF16):
            return attend(q, torch.where(hidden, -HUGE, 0))

    q, hidden, _ = case(FP32, (2, 8, 8))
    assert_repaired(
        RULE, defective, q / 2, hidden, exact=lambda q, a: exact(q @ q.mT, a, a) @ q, rtol=0, atol=0.02, codegen=False
    )


def test_fused_attention_gives_zeros_and_is_left_alone():
    def attend(q, hidden):
        return F.scaled_dot_product_attention(q, q, q, torch.where(hidden, -HUGE, 0).to(q.dtype))

    assert_left_alone(attend, *case(BF16, (2, 8, 8))[:2])


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
@pytest.mark.parametrize("softmax", ["method", "by hand"])
def test_a_position_masked_once_still_outweighs_one_masked_twice(dtype, softmax):
    z, a = torch.zeros(2, 2, dtype=dtype), torch.ones(2, 2, dtype=torch.bool)
    b = torch.tensor([[False, True], [True, True]])
    (got,) = evaluate(lambda *x: SOFTMAXES[softmax](MASKINGS["two in turn"](*x)), (z, a, b), Spy())
    assert got.tolist() == [[1, 0], [0.5, 0.5]]


CORRECT = {
    "literal infinity": lambda z, a, b: z.masked_fill(a, -math.inf),
    "two infinities": lambda z, a, b: z + torch.where(a, -math.inf, 0).to(z) + torch.where(b, -math.inf, 0).to(z),
    "infinity and a minimum": lambda z, a, b: z.masked_fill(a, -math.inf) + additive(z, b),
    "small constants": lambda z, a, b: z + a.to(z) * -2e4 + b.to(z) * -2e4,
    "filled twice": lambda z, a, b: z.masked_fill(a, lowest(z)).masked_fill(b, lowest(z)),
    "added, then filled": lambda z, a, b: (z + additive(z, a)).masked_fill(b, lowest(z)),
    "minimum": lambda z, a, b: z + torch.minimum(additive(z, a), additive(z, b)),
    "clamped": lambda z, a, b: (z + additive(z, a) + additive(z, b)).clamp(min=lowest(z)),
    "maximum": lambda z, a, b: torch.max(z + additive(z, a) + additive(z, b), torch.tensor(lowest(z), dtype=z.dtype)),
    "clamped before the cast": lambda z, a, b: z + (a * -1e9).clamp(min=lowest(z)).to(z.dtype),
    "promoted to fp32": lambda z, a, b: z + a * -1e9 + b * -1e9,
    "summed in fp32": lambda z, a, b: z + additive(z, a).float() + additive(z, b),
    "scaled down": lambda z, a, b: (z + additive(z, a)) / 8,
    "causal": lambda z, a, b: z + torch.full_like(z, lowest(z)).triu(1) * (torch.arange(8) > 2),
    "overflow replaced": lambda z, a, b: (z + additive(z, a) + additive(z, b)).nan_to_num(),
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_masks(name):
    assert_left_alone(lambda *inputs: CORRECT[name](*inputs).softmax(-1), *case(FP16))


CAUSAL = {
    "triu": lambda z, _: z + torch.full_like(z, lowest(z)).triu(1),
    "tril": lambda z, _: z.masked_fill(torch.tril(torch.ones(8, 8)) == 0, lowest(z)),
    "positions": lambda z, _: z + additive(z, torch.arange(8) > torch.arange(8)[:, None]),
    "buffer": lambda z, seen: torch.where(seen[:8, :8], z, lowest(z)),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_mask_spares_the_diagonal(name):
    z, padding, _ = case(BF16, (8, 8))
    inputs = z, padding, torch.ones(16, 16, dtype=torch.bool).tril()
    assert_left_alone(lambda z, a, seen: (CAUSAL[name](z, seen) + additive(z, a)).softmax(-1), *inputs)

    def with_two_others(z, a, seen):
        return (CAUSAL[name](z, seen) + additive(z, a) + additive(z, a)).softmax(-1)

    assert evaluate(with_two_others, inputs)[0].isnan().any()
    assert evaluate(with_two_others, inputs, Spy(codegen=False))[0].isfinite().all()


@pytest.mark.parametrize("handle", [lambda p, a: p.nan_to_num(), lambda p, a: p.masked_fill(a, 0)])
def test_rows_that_are_handled_afterwards(handle):
    assert_left_alone(lambda z, a, b: handle(two_masks(z, a, b), a), *case(BF16))


def test_snapshot():
    assert_expected_inline(
        snapshot(lambda z, a, _: torch.where(a, -1e9, z).softmax(-1), *case(FP16)),
        """\
# before
%0: f16[4, 8] = where(a, -1000000000.0, z)
%1: f16[4, 8] = softmax(%0, dim=-1)
return %1
# after
%0: f16[4, 8] = where(a, -1000000000.0, z)
%1: f32[4, 8] = cast(%0)
%2: bool[4, 8] = eq(%1, -inf)
%3: bool[4, 8] = eq(%1, -3.4028234663852886e+38)
%4: f32[4, 8] = where(%3, -3.4028230607371207e+38, %1)
%5: f32[4, 8] = where(%2, -3.4028234663852886e+38, %4)
%6: f32[4, 8] = softmax(%5, dim=-1)
%7: f16[4, 8] = cast(%6)
return %7""",
    )


def left_padded(x, is_padding, future=-math.inf):
    causal = torch.full((4, 4), future, dtype=x.dtype).triu(1)
    padding = torch.zeros(4, dtype=x.dtype).masked_fill(is_padding, torch.finfo(FP16).min)
    return (-x @ x.T + (causal + padding)).softmax(-1)


def test_a_minimum_plus_a_low_score():
    x, is_padding = (2 + torch.randint(3, (4, 8)) / 4).to(FP16), torch.arange(4) < 2
    eps = torch.finfo(FP16).eps
    spy = assert_repaired(RULE, left_padded, x, is_padding, exact=left_padded, rtol=eps, atol=eps, codegen=False)
    assert "a low score" in spy.findings[0].message
    assert_left_alone(left_padded, x.to(BF16), is_padding)
