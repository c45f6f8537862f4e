"""Random programs with no defect. `FUZZ_PROGRAMS` sets how many."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from fixed_inductor.testing import assert_left_alone
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy

SEEDS = range(int(os.environ.get("FUZZ_PROGRAMS", "24")))
COMPILED_SHARE = 8  # The other programs run their repaired graphs eagerly, which takes a tenth of the time.


def in_place(x):
    y = x * 2
    y += 1
    y[..., 0].zero_()
    return y


def centred(x):
    wide = x.float()
    return (wide - wide.mean(-1, keepdim=True)).to(x.dtype)


#: Each maps a square matrix to one, rightly, with the ops that rules look at.
HEALTHY = [
    lambda x: x.T,
    lambda x: x.flatten().view(x.shape),
    lambda x: x.float().to(x.dtype),
    lambda x: x + x.tanh(),
    lambda x: x - x.amax(-1, keepdim=True),
    lambda x: x.softmax(-1) @ x.tanh(),
    lambda x: x.log_softmax(0),
    lambda x: F.logsigmoid(x),
    lambda x: (x.sigmoid() + 0.01).log(),
    lambda x: F.layer_norm(x, x.shape[-1:]),
    lambda x: x / x.abs().amax().clamp(min=0.01),
    lambda x: x.masked_fill(x.detach() > 1, torch.finfo(x.dtype).min).softmax(-1),
    lambda x: (x * 16).round().clamp(-128, 127).to(torch.int8).to(x.dtype) + x,
    lambda x: (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype),
    lambda x: torch.cat([x[1:], x[:1]]),
    in_place,
    centred,
]


def chain(steps):
    def run(x):
        for step in steps:
            x = step(x)
        return x

    return run


@pytest.mark.parametrize("seed", SEEDS)
def test_a_healthy_program_equals_stock_inductor(seed):
    rng = random.Random(seed)
    program = chain(rng.choices(HEALTHY, k=6))
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    x = torch.randn(8, 8, generator=torch.manual_seed(seed)).to(dtype).requires_grad_(rng.random() < 0.5)
    assert_left_alone(program, x)
    if seed % COMPILED_SHARE == 0:
        ours, stock = evaluate(program, [x], Spy()), evaluate(program, [x], "inductor")
        torch.testing.assert_close(ours, stock, rtol=0, atol=0, equal_nan=True)
