import math
import random

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from harness import cases
from torch.utils.checkpoint import checkpoint

from fixed_inductor.testing import assert_left_alone, assert_repaired, snapshot
from fixed_inductor.testing.running import compiled, forward_and_backward
from fixed_inductor.testing.spy import Spy

RULE = "log-of-exp"
LOGITS = torch.tensor([[-120.0, -3, 0, 2, 130], [1, 2, 3, 4, -200]], requires_grad=True)
MASKED_LOGITS = torch.tensor([[0, 1, -math.inf], [2, -math.inf, 1]], requires_grad=True)
PROBABILITIES = torch.tensor([[0, 0.25, 0.75], [0.5, 0.5, 0]], requires_grad=True)
LABELS = torch.tensor([0, 4])
MASK = torch.tensor([True, False, False, True, True])


def check(program, x, **settings):
    return assert_repaired(RULE, program, x, **{"exact": program, "rtol": 1e-5, "atol": 2e-5, **settings})


def log_sigmoid(x):
    return x.sigmoid().log()


def test_log_of_sigmoid():
    check(log_sigmoid, LOGITS, mended=lambda x: F.logsigmoid(x))


def test_log_of_a_picked_softmax():
    check(lambda x: x.softmax(1).gather(1, LABELS[:, None]).log(), LOGITS)


def test_entropy_of_masked_logits():
    def entropy(x):
        p = x.softmax(1)
        return -(p * p.log()).sum(1)

    check(entropy, MASKED_LOGITS, exact=lambda x: entropy(x.clamp(min=-600)))


def without_a_gradient(x):
    p = x.sigmoid()
    with torch.no_grad():
        weight = p.log()
    return weight * x


SPELLINGS = {
    "base two": lambda x: torch.special.expit(x).log2(),
    "views between": lambda x: x.sigmoid().t().reshape(-1)[1:].log(),
    "sigmoid by hand": lambda x: torch.log(1 / (1 + torch.exp(-x))),
    "sigmoid as a ratio": lambda x: torch.log((e := x.exp()) / (e + 1)),
    "softplus": lambda x: torch.log(1 + x.exp()),
    "log1p": lambda x: torch.log1p(torch.exp(-x)),
    "another constant": lambda x: torch.log(x.exp() + 2),
    "a power of e": lambda x: torch.log1p(math.e**x),
    "powers of ten": lambda x: (10 ** (x / 2)).sum(1).log10(),
    "clamped too loosely": lambda x: torch.log(1 + x.clamp(max=200).exp()),
    "softmax": lambda x: F.softmax(x, dim=0).log(),
    "softmin": lambda x: F.softmin(x, 1).log(),
    "softmax by hand": lambda x: ((e := (x - x.amax(1, True)).exp()) / e.sum(1)[:, None]).log(),
    "contrastive": lambda x: -((e := x.exp())[:, 0] / e.sum(1)).log(),
    "one-hot": lambda x: (x.softmax(1) * F.one_hot(LABELS, 5)).sum(1).log(),
    "a chunk": lambda x: x.softmax(1).chunk(2)[1].log(),
    "concatenated": lambda x: torch.cat([x.softmax(1), x.sigmoid()]).log(),
    "product": lambda x: (x.sigmoid() * x.flip(1).sigmoid()).log(),
    "xlogy": lambda x: torch.xlogy(MASK * 0.5, x.sigmoid()),
    "logsumexp": lambda x: x.exp().t().sum(0).log(),
    "masked logsumexp": lambda x: (x.exp() * MASK).sum(1).log(),
    "log1p of a masked sum": lambda x: (x.exp() * MASK).sum(1).log1p(),
    "log of a mean": lambda x: x.exp().mean(1).log(),
    "logcumsumexp": lambda x: x.exp().cumsum(1).log(),
    "logaddexp": lambda x: (x.exp() + x.flip(1).exp()).log(),
    "back from log_softmax": lambda x: x.log_softmax(1).exp().log(),
    "no_grad": without_a_gradient,
    "checkpointed": lambda x: checkpoint(log_sigmoid, x, use_reentrant=False),
}


@cases(SPELLINGS)
def test_spellings(program):
    check(program, LOGITS, codegen=False)


COMPLEMENTS = {
    "difference": lambda x: (1 - x.sigmoid()).log(),
    "log1p": lambda x: torch.log1p(-x.sigmoid()),
    "by hand": lambda x: torch.log(1 - 1 / (1 + torch.exp(-x))),
}


@cases(COMPLEMENTS)
def test_complements(program):
    check(program, LOGITS, exact=lambda x: F.logsigmoid(-x), codegen=False)


def log_rest(x):
    return torch.where(x > -1, (-x.expm1()).log(), torch.log1p(-x.clamp(max=-1).exp()))


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.bfloat16, 2**-7), (torch.float32, 1e-5)])
def test_the_odds_of_a_confident_answer(dtype, rtol):
    x = -torch.logspace(-12, 1.5, 32).to(dtype).requires_grad_()
    mended = {"mended": lambda x: (-x.expm1()).log()}
    check(lambda x: torch.log1p(-x.exp()), x, exact=log_rest, rtol=rtol, atol=0, **mended)


RESTS = {
    "difference": lambda x: (1 - x.exp()).log(),
    "sum": lambda x: torch.log(-torch.exp(x) + 1),
    "views and a cast": lambda x: (1.0 - x.exp().t().double()).t().log().float(),
}


@cases(RESTS)
def test_one_minus_an_exponential(program):
    check(program, -torch.logspace(-9, 1, 8).view(2, 4).requires_grad_(), exact=log_rest, codegen=False)


REFERENCE = torch.linspace(-1, 1, 5).log_softmax(0).expand(2, 5)


def divergence(log_p, log_q):
    return log_p.exp() * (log_p - log_q)


def test_a_cold_target_of_kl_div():
    def program(x):
        return F.kl_div(REFERENCE, x.softmax(1), reduction="batchmean")

    def mended(x):
        return F.kl_div(REFERENCE, x.log_softmax(1), reduction="batchmean", log_target=True)

    check(program, LOGITS, exact=lambda x: divergence(x.log_softmax(1), REFERENCE).sum() / 2, mended=mended)


@pytest.mark.parametrize("log_target", [False, True])
def test_kl_div_of_masked_logits(log_target):
    def program(x, fill=-math.inf):
        log_p, log_q = ((x / heat).masked_fill(~MASK, fill).log_softmax(1) for heat in (50, 100))
        return F.kl_div(log_q, (log_p if log_target else log_p.exp()).detach(), reduction="none", log_target=log_target)

    check(program, LOGITS, exact=lambda x: program(x, -1e4), codegen=False)


def test_kl_div_where_both_distributions_are_zero():
    def program(p):
        return F.kl_div((p * p).log(), p, reduction="sum")

    check(program, PROBABILITIES, exact=lambda p: program(torch.where(p == 0, 1, p)), codegen=False)


DOT_PRODUCTS = {
    "dot": lambda p, log: torch.dot(row := p[0], log(row)),
    "einsum": lambda p, log: torch.einsum("ij, ij -> i", log(p), p),
}


@cases(DOT_PRODUCTS)
def test_entropies_as_dot_products(program):
    def exact(p):
        return program(p, lambda x: torch.where(x == 0, 1, x).log())

    check(lambda p: program(p, torch.log), PROBABILITIES, exact=exact, codegen=False)


ENTROPIES = {
    "plain": lambda p, log: p * log(p),
    "scaled": lambda p, log: -0.5 * p * (log(p) / math.log(2)),
    "divergence": lambda p, log: p * (math.log(0.3) - log(p)),
    "ratio": lambda p, log: p * log(p / 0.3),
}


@cases(ENTROPIES)
def test_entropies(program):
    def exact(p):
        return torch.where(p == 0, 0, program(torch.where(p == 0, 1, p), torch.log))

    check(lambda p: program(p, torch.log), PROBABILITIES, exact=exact, codegen=False)


@pytest.mark.parametrize("seed", range(10))
def test_random_programs_match_float64(seed):
    rng = random.Random(seed)
    shape = [rng.randint(2, 7) for _ in range(rng.randint(2, 3))]
    dim, dtype = rng.randrange(len(shape)), rng.choice([torch.float32, torch.bfloat16, torch.float16])
    positive = rng.choice(
        [torch.sigmoid, lambda x: x.softmax(dim), lambda x: 1 + x.exp(), lambda x: x.exp().sum(dim, keepdim=True)]
    )
    arrange = rng.choice([lambda y: y, lambda y: y.transpose(0, 1), lambda y: y.flatten()[None]])
    x = 100 * torch.randn(shape)
    x.view(-1)[[0, -1]] = torch.tensor([-250.0, 250.0])
    eps = 8 * torch.finfo(dtype).eps
    x = x.to(dtype).requires_grad_()
    check(lambda x: arrange(positive(x)).log(), x, rtol=eps, atol=max(eps, 1e-4), codegen=False, dynamic=bool(seed % 2))


def test_a_count_that_is_a_symbol():
    check(lambda x: (x.exp().sum(1) / x.shape[1]).log(), LOGITS, dynamic=True, codegen=False)


def filled_afterwards(x):
    terms = x.abs() * x.abs().log()
    terms[x == 0] = 0
    return terms


LOOKALIKES = {
    "epsilon": lambda x: (x.sigmoid() + 1e-6).log(),
    "clamped probability": lambda x: x.softmax(1).clamp(min=1e-8).log(),
    "clamped logit": lambda x: x.clamp(-30, 30).softmax(1).log(),
    "clamped logarithm": lambda x: (-x.sigmoid().log()).clamp(max=100),
    "threshold": lambda x: torch.where(x > 20, x, torch.log1p(x.exp())),
    "stable softplus": lambda x: x.relu() + torch.log1p(torch.exp(-x.abs())),
    "stable logsumexp": lambda x: ((x - x.max(1, keepdim=True).values) / 0.1).exp().sum(1).log(),
    "stable cross-entropy": lambda x: (top := (-x).clamp(min=0)) + ((-top).exp() + (-x - top).exp()).log(),
    "cosines": lambda x: (F.normalize(x) @ F.normalize(x).T / 0.07).exp().sum(1).log(),
    "positive parameter": lambda x: x.exp().log(),
    "complex": lambda x: torch.log(1 + torch.exp(1j * x)).real,
    "far from zero": lambda x: torch.log1p(x.sigmoid()),
    "probed": lambda x: x.sigmoid().log().isinf(),
    "entropy with an epsilon": lambda x: (p := x.abs() + 1e-9) * p.log(),
    "entropy of a floored marginal": lambda x: (p := ((q := x.clamp(min=1e-8)) / q.sum()).sum(0)) * p.log(),
    "screened entropy": lambda x: torch.where(x > 0, x * x.log(), 0),
    "entropy filled afterwards": filled_afterwards,
    "stable rest": lambda x: torch.where(x < -0.7, torch.log1p(-x.exp()), (-x.expm1()).log()),
    "rest of a bounded exponent": lambda x: torch.log1p(-x.clamp(max=-1e-3).exp()),
    "rest with an epsilon": lambda x: (1 - x.exp() + 1e-6).log(),
    "ratio of two negative rests": lambda x: ((1 - (x / 9).exp()) / (1 - (x / 8).exp())).log(),
    "a fixed target": lambda x: F.kl_div(REFERENCE, x.softmax(1), reduction="sum"),
    "every pair of rows": lambda x: torch.einsum("ik,jk->ij", p := x.abs(), p.log()),
    "outer product": lambda x: torch.outer(p := x[0].abs(), p.log()),
    "x times exp(x)": lambda x: x * x.exp(),
    "softmaxes along two dimensions": lambda x: x.softmax(1) * x.log_softmax(0),
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program, LOGITS.detach())


TARGETS = {
    "smoothed": lambda x: x.softmax(1) * 0.9 + 0.02,
    "clamped": lambda x: x.softmax(1).clamp(min=1e-8),
    "filled": lambda x: (p := x.softmax(1)).masked_fill(p == 0, 1),
    "detached": lambda x: x.softmax(1).detach(),
}


@cases(TARGETS, "target")
def test_targets_that_are_safe(target):
    assert_left_alone(lambda x: F.kl_div(x.log_softmax(1), target(x.flip(1)), reduction="sum"), LOGITS)


def test_snapshot():
    assert_expected_inline(
        snapshot(log_sigmoid, LOGITS),
        """\
# before
%0: f32[2, 5] = sigmoid(x)
%1: f32[2, 5] = log(%0)
return %1
# after
%0: f32[2, 5] = log_sigmoid(x)
return %0""",
    )


EMPTY_SUMS = {
    "a sum": lambda x, keep: (x.exp() * keep).sum(-1).log1p(),
    "a running sum": lambda x, keep: (x.exp() * keep).cumsum(-1).log1p(),
    "two sums": lambda x, keep: ((x.exp() * keep).sum(-1) + (x.neg().exp() * keep).sum(-1)).log1p(),
}


@cases(EMPTY_SUMS, "program")
def test_a_sum_of_masked_terms_shows_a_gradient_that_has_overflowed(program):
    x = torch.tensor([[150.0, -150, 1]], requires_grad=True)
    ours = compiled(program, spy := Spy())
    for scale, want in (1, 0), (torch.inf, torch.nan), (torch.nan, torch.nan):
        _, (gradient,) = forward_and_backward(ours, (x, torch.zeros(1, 3, dtype=torch.bool)), scale)
        torch.testing.assert_close(gradient, torch.full_like(x, want), rtol=0, atol=0, equal_nan=True)
    assert {(finding.rule, finding.fixed) for finding in spy.findings} == {("log-of-exp", True)}
