import pytest
import torch
from harness import cases

from fixed_inductor.testing import assert_left_alone, assert_repaired

RULE = "narrow-integers"
BF16 = torch.bfloat16
LIMITS = torch.tensor([[300.0], [516.0]], dtype=BF16)
IDS = torch.tensor([3, 257, 299, 515])
LIVE = (torch.arange(600) < torch.tensor([[301], [519]])).to(BF16)


def check(program, *inputs, **settings):
    return assert_repaired(RULE, program, *inputs, **{"exact": program, "rtol": 0, "codegen": False, **settings})


def ramp(x, length=600):
    return torch.arange(length, dtype=x.dtype)


def test_a_crop():
    def crop(x, dtype=None):
        columns = torch.arange(600, dtype=dtype or x.dtype)
        return ((columns >= x[0]) & (columns <= x[1])).to(x.dtype)

    check(crop, LIMITS, codegen=True, mended=lambda x: crop(x, torch.float32))


SPELLINGS = {
    "a cast range": lambda x, ids, live: torch.arange(600).type_as(x) < x,
    "promotion": lambda x, ids, live: torch.arange(600) <= x,
    "against integers": lambda x, ids, live: ramp(x) < ids[:, None],
    "a causal mask": lambda x, ids, live: ramp(x)[:, None] >= ramp(x),
    "a window": lambda x, ids, live: (ramp(x)[:, None] - ramp(x)).abs() < 3,
    "a large constant": lambda x, ids, live: ramp(x) > 300,
    "a grid": lambda x, ids, live: torch.meshgrid(ramp(x, 2), ramp(x), indexing="ij")[1] > x,
    "ids beside data": lambda x, ids, live: torch.cat([x[:, 0], ids.to(x.dtype)])[2:].long(),
    "resampling": lambda x, ids, live: (ramp(x) * 0.5).floor().long(),
    "a flat index": lambda x, ids, live: (ramp(x, 30)[:, None] * 30 + ramp(x, 30)).int(),
    "a length": lambda x, ids, live: live.sum(-1).long() - 1,
    "positions from a mask": lambda x, ids, live: (live.cumsum(-1) - 1).long(),
    "a large offset": lambda x, ids, live: live.sum(-1) - 300 > 0,
    "an offset of the other sign": lambda x, ids, live: live.sum(-1) + -live[0, :300].sum() > 0,
    "a capacity": lambda x, ids, live: (live > 0).to(x.dtype).cumsum(-1) <= 300,
}


@cases(SPELLINGS)
def test_spellings(program):
    check(program, LIMITS, IDS, LIVE)


def test_fp16_at_any_size():
    x = torch.full((2100,), 2060, dtype=torch.float16)
    check(lambda x: ramp(x, len(x)) <= x, x, dynamic=True)


LOOKALIKES = {
    "a short range": lambda x, ids, live: ramp(x, 257) < x,
    "a coarse range": lambda x, ids, live: torch.arange(0, 2048, 8, dtype=x.dtype) < x,
    "a wide range": lambda x, ids, live: torch.arange(600.0) < x,
    "a small constant": lambda x, ids, live: ramp(x) < 100,
    "any at all": lambda x, ids, live: live.sum(-1) > 0,
    "more than one": lambda x, ids, live: live.sum(-1) - 1 > 0,
    "any in either": lambda x, ids, live: live[0].sum() + live[1].sum() > 0,
    "any in the batch": lambda x, ids, live: live.sum(-1).sum() >= 1,
    "the longest": lambda x, ids, live: live.sum(-1).max() > 8,
    "an integer that is only tested": lambda x, ids, live: live.sum(-1).long() == 0,
    "any but the first": lambda x, ids, live: ramp(x) * live > 0,
    "a round trip": lambda x, ids, live: ids.to(x.dtype).long() == ids,
    "a remainder": lambda x, ids, live: ids - ids.to(x.dtype).long(),
    "small ids": lambda x, ids, live: (ids % 7).to(x.dtype) < x,
    "a bias that is never compared": lambda x, ids, live: (x * ramp(x)).softmax(-1),
    "a product with data": lambda x, ids, live: x * ramp(x) > x,
    "the best biased score": lambda x, ids, live: (x + ramp(x)) == (x + ramp(x)).amax(),
    "an additive mask": lambda x, ids, live: (1 - live) * -10000 + (ids[0] > 5) * live * -10000 < -5000,
    "dequantized": lambda x, ids, live: ids.to(x.dtype) * 0.01 > 3,
    "rounded data": lambda x, ids, live: x.round().clamp(0, 1023).long(),
    "integers against a mask": lambda x, ids, live: torch.arange(600) > (live > 0).to(x.dtype),
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program, LIMITS, IDS, LIVE)


@pytest.mark.parametrize("program", [lambda times, t: times >= t, lambda times, t: times >= t.to(times.dtype)])
def test_a_schedule_that_was_rounded_alike(program):
    assert_left_alone(program, IDS.to(BF16), IDS[:, None], reported=RULE)


@pytest.mark.parametrize(
    "program", [lambda x, ids: ids.to(x.dtype) == x, lambda x, ids: ids == x, lambda x, ids: (ids * 2**20).to(x) < x]
)
def test_what_is_only_reported(program):
    assert_left_alone(program, LIMITS, IDS, reported=RULE)
