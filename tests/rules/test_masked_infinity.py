import math

import pytest
import torch
import torch.nn.functional as F
from harness import cases
from torch.utils.checkpoint import checkpoint

from fixed_inductor.testing import assert_left_alone, assert_repaired
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy

RULE = "masked-infinity"
LIVE = torch.tensor([[True, True, True, False], [True, False, True, False]])
ORDINARY = torch.tensor([[0.5, 1.25, 2, 1], [0.25, 1, 3, 1]])
#: Finite in float64, which can so compute each program as it is written.
PADDED = ORDINARY.masked_fill(~LIVE, 200).requires_grad_()
ZEROED = (ORDINARY * LIVE).requires_grad_()


def check(program, x, *others, **settings):
    settings = {"exact": program, "rtol": 1e-5, "atol": 1e-6, "codegen": False, **settings}
    return assert_repaired(RULE, program, x, *others, **settings)


def penalty(gap, live):
    return ((gap.exp() - gap - 1) * live).sum(-1)


def test_a_divergence_over_padded_tokens():
    check(penalty, PADDED, LIVE.float(), mended=lambda x, live: penalty(x.masked_fill(live == 0, 0), live))


def test_a_clipped_policy_ratio():
    def loss(log_ratio, advantage):
        ratio = log_ratio.exp()
        return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()

    check(loss, PADDED, torch.tensor([[0.5], [2.0]], requires_grad=True), codegen=True)


def in_place(x, live):
    y = x.exp() - 1
    y *= live
    return y


def overwritten(x, live):
    y = x.exp() - 1
    y[~live] = 0
    return y


OVERFLOWS = {
    "boolean mask": lambda x, live: live * x.exp(),
    "inverted mask": lambda x, live: x.expm1() * (1 - (~live).float()),
    "mask first": lambda x, live: x * live * torch.exp2(x),
    "weights from a mask": lambda x, live: x.exp() * (live / live.sum()),
    "two masks": lambda x, live: x.exp() * (torch.arange(4) < 3) * live,
    "two exponentials": lambda x, live: ((x.exp() - x) * (x / 2).exp()).square() * live,
    "views between": lambda x, live: x.exp().t().flatten() * live.t().flatten(),
    "a trained scalar": lambda x, live: x.exp() * x[0, 0] * live,
    "a sum of rows": lambda x, live: x.exp().sum(0) * live.all(0),
    "where": lambda x, live: torch.where(live, x.exp(), 0),
    "masked_fill": lambda x, live: x.exp().masked_fill(~live, 1),
    "elu": lambda x, live: torch.where(x > 1, x, x.exp() - 1),
    "softplus": lambda x, live: torch.where(x > 20, x, x.exp().log1p()),
    "clamp": lambda x, live: (x.exp() - 1 - x).clamp(-10, 10),
    "floor under a negation": lambda x, live: (5 - x.exp()).relu(),
    "triangle": lambda x, live: (x[0, None, :] - x[0, :, None]).exp().tril(),
    "in place": in_place,
    "indexed write": overwritten,
    "checkpointed": lambda x, live: checkpoint(penalty, x, live, use_reentrant=False),
}


@cases(OVERFLOWS)
def test_overflows(program):
    check(program, PADDED, LIVE)


#: With the function whose operand is 0 as a parameter.
POLES = {
    "logarithm": (torch.log, lambda f, x, live: f(x) * live),
    "selected logarithm": (torch.log2, lambda f, x, live: torch.where(x > 0, f(x), 0)),
    "root": (torch.sqrt, lambda f, x, live: f(x) * live),
    "gamma curve": (lambda x: x ** (1 / 2.4), lambda f, x, live: torch.where(x > 0.003, 1.055 * f(x), 12.92 * x)),
    "inverse root": (torch.rsqrt, lambda f, x, live: f(x).masked_fill(x == 0, 0)),
}


@cases(POLES, "function, program")
def test_poles(function, program):
    def exact(x, live):
        return program(lambda y: function(torch.where(y == 0, 1, y)), x, live)

    check(lambda x, live: program(function, x, live), ZEROED, LIVE, exact=exact)


def test_a_norm_with_a_floor():
    def exact(x):
        return x / x.square().sum(0).clamp(min=1e-6).sqrt()

    check(lambda x: x / x.square().sum(0).sqrt().clamp(min=1e-3), ZEROED, exact=exact)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_at_any_size(dtype):
    x = PADDED.detach().to(dtype).requires_grad_()
    check(lambda x, live: x.exp() * live, x, LIVE.long(), rtol=2 * torch.finfo(dtype).eps, dynamic=True)


def test_only_nans_change():
    x = PADDED.detach().clone()
    x[0, 0] = 200
    inputs = x.requires_grad_(), LIVE
    for ours, eager in zip(evaluate(in_place, inputs, Spy(codegen=False)), evaluate(in_place, inputs), strict=True):
        assert ours[0, 0] == math.inf
        assert torch.equal(ours, eager.nan_to_num(0, math.inf))


SCALE = torch.nn.Parameter(torch.ones(4))
CAP, CAUSAL = torch.tensor(-1e-6), torch.ones(8, ORDINARY.shape[1], dtype=torch.bool).tril()
LOOKALIKES = {
    "shifted": lambda x, live: ((x - x.amax(-1, keepdim=True).detach()) / 0.1).exp() * live,
    "log-probabilities": lambda x, live: x.log_softmax(-1).exp() * live,
    "clamped first": lambda x, live: x.clamp(max=20).exp() * live,
    "capped by a tensor": lambda x, live: torch.where(x > 0, x, torch.min(x, CAP).expm1()),
    "a negated loss": lambda x, live: (-F.l1_loss(x, x.flip(0), reduction="none")).exp() * live,
    "masked first": lambda x, live: (-(x * live)).exp() * live,
    "filled first": lambda x, live: x.masked_fill(~live, -math.inf).exp().tril(),
    "a Gaussian": lambda x, live: torch.exp(-(x**2) / (2 * x[0] ** 2)) * live,
    "a ratio of one": lambda x, live: (x - x.detach()).exp() * live,
    "a learned scale": lambda x, live: x * SCALE.exp().clamp(max=100) * live,
    "a sigmoid": lambda x, live: 1 / (1 + x.exp()) * live,
    "no gradient passes": lambda x, live: x.exp().clamp(max=5).detach() * x,
    "selected and then multiplied": lambda x, live: torch.where(live, x.detach().exp(), 0) * live,
    "tested": lambda x, live: (x.detach().exp() * live).nan_to_num(),
    "a floor that keeps the infinity": lambda x, live: F.relu(x.exp() - 1),
    "an epsilon": lambda x, live: (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * x * live,
    "an epsilon in a logarithm": lambda x, live: (x + 1e-8).log() * live,
    "an epsilon for the zeros": lambda x, live: (x + (x == 0).float() * 1e-16).sqrt() * (x != 0),
    "two wheres": lambda x, live: torch.where(x > 0, torch.where(x > 0, x, 1).sqrt(), 0),
    "log1p": lambda x, live: x.log1p() * live,
    "a root with no gradient": lambda x, live: x.detach().sqrt() * live,
    "one scale for a row": lambda x, live: (x * x.mean(-1, keepdim=True).exp()).masked_fill(~live, -1),
    "one bias for a key": lambda x, live: x.T.exp().T[:, None].expand(-1, len(CAUSAL), -1).masked_fill(~CAUSAL, -1),
    "a product with data": lambda x, live: x.exp() * x.flip(0),
    "behind a layer": lambda x, live: (x.exp() @ x.T @ x) * live,
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program, ORDINARY.clone().requires_grad_(), LIVE)


def test_log_probabilities_that_are_passed_in():
    assert_left_alone(lambda x, live: x.exp() * live, ORDINARY.log_softmax(-1).requires_grad_(), LIVE)
