import math

import pytest
import torch
import torch.nn.functional as F
from harness import cases

from fixed_inductor.testing import assert_left_alone, assert_repaired
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy

RULE = "unshifted-softmax"
ORDINARY = torch.tensor([[0.5, 1.25, 2], [0.25, 1, -1], [3, 0, 1]])
#: Too large for `exp` in fp32, and not in float64.
LARGE = (ORDINARY + 100).requires_grad_()
LIVE = torch.tensor([[True, True, False], [False, True, True], [True, True, True]])


def check(program, x=LARGE, **settings):
    """An exponent near 100 that is scaled in fp32 is off by 2^-18."""
    return assert_repaired(RULE, program, x, LIVE, **{"exact": program, "rtol": 2e-5, "atol": 2e-5, **settings})


def share(e, guard=lambda total: total):
    return e / guard(e.sum(-1, keepdim=True))


def pooled(x, live):
    weights = (x.exp() * live)[..., None]
    return (weights * x.sin()).sum(1) / (weights.sum(1) + 1e-8)


def test_pooling_under_a_mask():
    check(pooled)


def in_place(x, live):
    e = x.exp() * live
    e /= e.sum(0)
    return e


SPELLINGS = {
    "plain": lambda x, live: share(x.exp()),
    "computed twice": lambda x, live: torch.exp(x) / torch.exp(x).sum(),
    "unsqueezed": lambda x, live: x.exp() / x.exp().sum(1).unsqueeze(1).expand_as(x),
    "along the other side": lambda x, live: x.exp() / x.exp().sum(1),
    "an inverse": lambda x, live: x.exp() * x.exp().sum(0).reciprocal(),
    "base 2": lambda x, live: share((1.5 * x).exp2()),
    "a mask": lambda x, live: share(live * x.exp()),
    "a fill": lambda x, live: share(x.exp().masked_fill(~live, 0)),
    "a floor": lambda x, live: share(x.exp(), lambda total: total.clamp(min=1e-6)),
    "one more": lambda x, live: share(x.exp(), lambda total: 1 + total),
    "the diagonal": lambda x, live: x.exp().diag() / (x.exp() * ~torch.eye(3, dtype=torch.bool)).sum(1),
    "a positive and negatives": lambda x, live: x[:, 0].exp() / (x[:, 0].exp() + x[:, 1:].exp().sum(1)),
    "one class": lambda x, live: (x.exp() * F.one_hot(live.sum(1) - 1, 3)).sum(1) / x.exp().sum(1),
    "some of the shares": lambda x, live: torch.where(live, x.exp(), 0) / x.exp().sum(1, keepdim=True),
    "the logarithm of a weighted share": lambda x, live: ((x.exp() * (2 - live.int())).sum(1) / x.exp().sum(1)).log(),
    "a sigmoid": lambda x, live: x.exp() / (1 + x.exp()),
    "a logarithm with an epsilon": lambda x, live: (share(x.exp()) + 1e-3).log(),
    "in place": in_place,
}


@cases(SPELLINGS)
def test_spellings(program):
    check(program, codegen=False)


@pytest.mark.parametrize("guard", [lambda total: total + 0.5, lambda total: total.clamp(min=0.5)])
def test_a_guard_keeps_its_meaning(guard):
    x = (ORDINARY + torch.tensor([[100], [-3], [-200]])).requires_grad_()
    check(lambda x, live: share(x.exp() * live, guard), x, codegen=False, dynamic=True)


def test_a_masked_score_is_not_the_maximum():
    x = LARGE.detach().masked_fill(~LIVE, 600).requires_grad_()
    check(SPELLINGS["a mask"], x, codegen=False)


def test_bf16():
    check(SPELLINGS["plain"], LARGE.detach().bfloat16(), rtol=torch.finfo(torch.bfloat16).eps, codegen=False)


LOOKALIKES = {
    "shifted": lambda x, live: share((x - x.amax(-1, keepdim=True)).exp() * live),
    "shifted by the maximum of all": lambda x, live: share(((x - x.max()) / 0.1).exp()),
    "bounded": lambda x, live: share(x.tanh().exp()),
    "cosines": lambda x, live: share((F.normalize(x) @ F.normalize(x).T / 0.07).exp()),
    "cosines by hand": lambda x, live: share(((z := x / x.norm(dim=-1, keepdim=True)) @ z.T / 0.07).exp()),
    "distances": lambda x, live: share((-torch.cdist(x, x.T) / 0.5).exp()),
    "clamped": lambda x, live: share(x.clamp(max=30).exp()),
    "a Gaussian": lambda x, live: share((-x.square()).exp()),
    "log-probabilities": lambda x, live: share((x.log_softmax(-1) / 2).exp()),
    "a negated loss": lambda x, live: share((-F.cross_entropy(x, live.sum(1) - 1, reduction="none") / 0.1).exp()),
    "a negated mean loss": lambda x, live: share((-F.smooth_l1_loss(x, x.T, reduction="none").mean(1)).exp()),
    "tested": lambda x, live: share(x.detach().exp()).nan_to_num(),
    "a ratio": lambda x, live: x.exp() / x.T.exp(),
    "another sum": lambda x, live: x.exp() / x.abs().sum(),
    "a difference": lambda x, live: (x.exp() - (-x).exp()) / (x.exp() + (-x).exp()),
    "masked with -inf and shifted": lambda x, live: share((x.masked_fill(~live, -math.inf) - x.amax()).exp()),
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program, ORDINARY.clone().requires_grad_(), LIVE)


def test_learned_weights():
    class Mixture(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.logits = torch.nn.Parameter(torch.zeros(3))

        def forward(self, x):
            return x * share(self.logits.exp())

    assert_left_alone(Mixture(), ORDINARY)


def test_fp16_exponents_that_overflow_fp32_too():
    x, spy = LARGE.detach().half(), Spy(codegen=False)
    (got,) = evaluate(SPELLINGS["plain"], (x, LIVE), spy)
    assert RULE in {finding.rule for finding in spy.findings}
    torch.testing.assert_close(got.double(), x.double().softmax(-1), rtol=torch.finfo(x.dtype).eps, atol=0)
