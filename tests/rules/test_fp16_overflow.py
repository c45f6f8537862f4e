import math
import random

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from harness import cases
from torch._inductor.utils import run_and_get_code

from fixed_inductor import FixedInductor
from fixed_inductor.testing import assert_left_alone, assert_repaired, snapshot

RULE = "fp16-overflow"


def large(*shape, around=400):
    return (around * (1 + torch.rand(shape))).half().requires_grad_()


def check(program, *inputs, **settings):
    return assert_repaired(RULE, program, *inputs, **{"exact": program, "rtol": 5e-3, "atol": 1e-5, **settings})


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def test_a_square_before_a_root():
    check(rms_norm, large(4, 64), mended=lambda x: rms_norm(x.float()).half())


def test_a_matmul_before_its_scale_stays_in_float16():
    spy = check(scores, large(2, 4, 48, around=40), large(2, 4, 48, around=40))
    assert [line.split()[1][:3] for line in spy.after[0].splitlines() if "scaled_bmm" in line] == ["f16"]


def test_a_scaled_matmul_allocates_its_product_once():
    q, k = large(2, 5, 48).detach(), large(2, 7, 48).detach()
    _, (code,) = run_and_get_code(torch.compile(scores, backend=FixedInductor()), q, k)
    assert "baddbmm" in code and code.count("empty_strided_cpu((2, 5, 7)") == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_matmul_before_a_scale_in_a_tensor_keeps_its_factors_in_float16(device):
    def program(q, k, scale):
        return q @ k.mT * scale

    q, k = (large(2, 4, 48, around=40).detach().to(device).requires_grad_() for _ in range(2))
    spy = check(program, q, k, torch.tensor(1 / 16, device=device).half())
    assert "wide_bmm" in spy.after[0] and "f32[2, 4, 48]" not in spy.after[0]


def test_a_matmul_under_autocast():
    def program(q):
        with torch.autocast("cpu", torch.float16):
            return (q @ q.mT).sqrt()

    check(program, large(4, 64, around=40).detach().float().requires_grad_(), exact=lambda q: (q @ q.mT).sqrt())


def in_place(x, y):
    total = (x * x).sum(1)
    total /= 64
    return total.sqrt_()


STATISTICS = {
    "sum of squares over a size": lambda x, y: x / (x.square().sum(1, True) / x.shape[1] + 1e-5) ** 0.5,
    "inverse root": lambda x, y: x * (1 / (x * x).mean(1, True).sqrt()),
    "cast too early": lambda x, y: x * x.float().pow(2).mean(1, True).to(x.dtype).rsqrt(),
    "variance": lambda x, y: x.detach() * 1 / (4 * x.detach()).var(1, keepdim=True).sqrt(),
    "hypotenuse": lambda x, y: (x * x + y * y).sqrt(),
    "cube": lambda x, y: x.pow(3).mean(1).pow(1 / 3),
    "cosine": lambda x, y: (x * y).sum(1) / ((x * x).sum(1) * (y * y).sum(1)).sqrt(),
    "einsum": lambda x, y: torch.einsum("ij,ij->i", x, x).sqrt(),
    "mse_loss": lambda x, y: F.mse_loss(x, -y).sqrt(),
    "stacked totals": lambda x, y: torch.stack([x.square().sum(), y.square().sum()]).sum().sqrt(),
    "masked": lambda x, y: (x.square() * (y > 600)).sum(1).div((y > 600).sum(1)).sqrt(),
    "logarithm": lambda x, y: x.square().mean(1).log(),
    "sum over a size": lambda x, y: x.sum() / x.numel(),
    "1-norm over a size": lambda x, y: x.norm(1) / x.numel(),
    "sum times one over": lambda x, y: x.sum() * (1 / y.amax()),
    "sum times a negative power": lambda x, y: x.sum() * y.amax() ** -1,
    "share of a sum": lambda x, y: x / x.sum(),
    "running mean": lambda x, y: x.flatten().cumsum(0) / torch.arange(1, 257),
    "in place": in_place,
}


@cases(STATISTICS)
def test_statistics(program):
    check(program, large(4, 64), large(4, 64), codegen=False)


MATMULS = {
    "power of two": lambda q, k: torch.bmm(q, k.transpose(1, 2)) * 0.125,
    "other scale": lambda q, k: torch.einsum("bid,bjd->bij", q, k) * 0.11,
    "tensor scale": lambda q, k: q @ k.mT / torch.tensor(64.0).sqrt(),
    "views between": lambda q, k: (q @ k.mT).permute(0, 2, 1).reshape(2, 16) / 8,
    "two terms": lambda q, k: (q @ k.mT + k @ q.mT) / 16,
    "masked": lambda q, k: (q @ k.mT).tril() / 8,
    "two scales": lambda q, k: ((product := q @ k.mT) / 8, product / 16),
    "soft cap": lambda q, k: torch.tanh(q @ k.mT / 2**18),
}


@cases(MATMULS)
def test_matmuls(program):
    check(program, large(2, 4, 64, around=30), large(2, 4, 64, around=30), codegen=False)


def linear_attention(normalise):
    def attend(q, k, v):
        share = 1 / (torch.einsum("qc,c->q", q, k.sum(0)) + 1e-3)
        return normalise(q, torch.einsum("tc,te->ce", k, v), share)

    return attend


NORMALISERS = {
    "in one einsum": lambda q, memory, share: torch.einsum("qc,ce,q->qe", q, memory, share),
    "afterwards": lambda q, memory, share: (q @ memory) * share[:, None],
}


@cases(NORMALISERS, "normalise")
def test_a_numerator_that_is_multiplied_by_an_inverse(normalise):
    q, k, v = large(4, 32, around=8), large(256, 32, around=1), large(256, 8, around=1)
    check(linear_attention(normalise), q.detach(), k.detach(), v, codegen=normalise is NORMALISERS["in one einsum"])


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_match_float64(seed):
    rng = random.Random(seed)
    shape = [rng.randint(3, 12) for _ in range(rng.randint(1, 3))]
    dim = rng.randrange(len(shape))
    square = rng.choice([lambda x: x * x, lambda x: x**2, lambda x: torch.square(x)])
    mean = rng.choice([lambda x: x.mean(dim, True), lambda x: x.sum(dim).unsqueeze(dim) / x.size(dim)])
    normalise = rng.choice([lambda x, v: x / v.sqrt(), lambda x, v: x * (v + 1e-4).rsqrt(), lambda x, v: x * v**-0.5])
    x = large(*shape, around=rng.choice([300, 3000]))
    check(lambda x: normalise(x, mean(square(x))), x, codegen=False, dynamic=bool(seed % 2))


LAYER = torch.nn.Sequential(torch.nn.Linear(64, 8, bias=False)).half()
LOOKALIKES = {
    "another reader": lambda x: ((total := x.square().sum(1)).sqrt(), total),
    "probed": lambda x: x.square().mean(1).isinf(),
    "compared with infinity": lambda x: x.square().mean(1).sqrt() < math.inf,
    "never scaled down": lambda x: x.square().sum(),
    "bfloat16": lambda x: rms_norm(x.bfloat16()),
    "scaled first": lambda x: (x / 512) @ x.T,
    "halved": lambda x: 0.5 * x.square(),
    "gelu": lambda x: x * torch.tanh(0.8 * x * (1 + x * x * 0.044715)),
    "saturated soft cap": lambda x: torch.tanh(x @ x.T * 0.0625 / 50) * 50,
    "probabilities": lambda x: (p := x.softmax(1).topk(4).values) / p.sum(1, True),
    "softmax by hand": lambda x: (e := (x - x.amax(1, True)).exp()) / e.sum(1, True),
    "mask": lambda x: (x > 600).half().sum(1) / 64,
    "cosines": lambda x: (unit := x / x.norm(dim=1, keepdim=True)) @ unit.T / 8,
    "layer": lambda x: LAYER(x) / 8,
    "an inverse that comes first": lambda x: torch.einsum("i,ij,kj->ik", 1 / x.amax(1), x, x),
    "a layer times an inverse": lambda x: torch.einsum("ij,kj,i->ik", x, LAYER[0].weight, 1 / x.amax(1)),
    "2-norm": lambda x: x / x.norm(dim=1, keepdim=True),
    "builtin norm": lambda x: x / x.std(1, keepdim=True),
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program, large(4, 64).detach())


def test_the_count_of_a_mask_that_is_an_argument():
    assert_left_alone(lambda x, mask: x / mask.sum(1, keepdim=True).clamp_min(1), large(2, 8), torch.ones(2, 8).half())


def test_snapshot():
    assert_expected_inline(
        snapshot(scores, large(2, 64), large(3, 64)),
        """\
# before
%0: f16[64, 3] = mT(k)
%1: f16[2, 3] = matmul(q, %0)
%2: f16[2, 3] = div(%1, 8.0)
return %2
# after
%0: f16[64, 3] = mT(k)
%1: f16[1, 2, 64] = reshape(q)
%2: f16[1, 64, 3] = reshape(%0)
%3: f16[1, 2, 3] = fixed_inductor::scaled_bmm(%1, %2, scale=0.125)
%4: f16[2, 3] = view(%3)
return %4""",
    )
