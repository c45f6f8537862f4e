"""Random programs. `FUZZ_PROGRAMS=500 make test ARGS=tests/drop_in/test_fuzz.py` runs many more of them."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from harness import Spy, assert_left_alone, assert_repaired, evaluate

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

#: Each leaves every element where it was.
DETOURS = [
    lambda x: x,
    lambda x: x.clone(),
    lambda x: x[None][0],
    lambda x: x.T.contiguous().T,
    lambda x: x.flatten().view(x.shape),
    lambda x: x.unsqueeze(-1).squeeze(-1),
    lambda x: x.to(x.dtype),
    lambda x: x.flip(0).flip(0),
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


def plant(rng):
    """A rule, a program with its defect, the program as it was meant, an input and a tolerance."""
    a, b = (chain(rng.choices(DETOURS, k=2)) for _ in range(2))
    widen = rng.choice([lambda x: x, lambda x: x.float(), lambda x: x.double()])
    is_swapped, rows = rng.random() < 0.5, (rng.randint(2, 5), 2 * rng.randint(2, 20))

    def add(x, y):
        return y + x if is_swapped else x + y

    def mul(x, y):
        return y * x if is_swapped else x * y

    signs = torch.tensor([1.0, -1.0]).repeat(rows[0], rows[1] // 2)
    return rng.choice(
        [
            ("log-of-exp", lambda x: b(widen(a(x.sigmoid()))).log(), F.logsigmoid, 150 * signs, 1e-6),
            ("log-of-exp", lambda x: widen(b(add(a(x.exp()), 1))).log(), F.softplus, 150 * signs, 1e-6),
            (
                "premature-downcast",
                lambda x: add(y := b(x), -a(y.mean(-1, keepdim=True))),
                lambda x: x - x.mean(-1, keepdim=True),
                (1 + (signs + 1) / 256).bfloat16(),
                2**-7,
            ),
            (
                "fp16-overflow",
                lambda x: mul(x, b(a(x * x).mean(-1, keepdim=True)).rsqrt()),
                lambda x: x * x.square().mean(-1, keepdim=True).rsqrt(),
                (300 * signs).half(),
                2**-9,
            ),
            (
                "zero-amax-scale",
                lambda x: x.detach() / widen(b(mul(a(x.detach().abs()).amax(-1, keepdim=True), 0.25))),
                lambda x: 4 * x.detach().sign(),
                signs * torch.arange(rows[0])[:, None],
                1e-6,
            ),
        ]
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_planted_defect_is_repaired(seed):
    rule, defective, meant, x, rtol = plant(random.Random(seed))
    codegen = seed % COMPILED_SHARE == 0
    assert_repaired(rule, defective, x.requires_grad_(), exact=meant, rtol=rtol, atol=1e-6, codegen=codegen)
