import random

import pytest
import torch
from expecttest import assert_expected_inline
from harness import cases
from torch.utils.checkpoint import checkpoint

from fixed_inductor.testing import assert_left_alone, assert_repaired, snapshot

RULE = "premature-downcast"
BF16 = torch.bfloat16
MASK = torch.arange(64) % 4 != 3


def near_three(*shape, dtype=BF16):
    """A few units in the last place apart, so that the mean's rounding error is a large part of each difference."""
    return (3 + torch.randint(-3, 4, shape) * 2 * torch.finfo(dtype).eps).to(dtype).requires_grad_()


def check(program, x=None, **settings):
    x = near_three(4, 64) if x is None else x
    eps = torch.finfo(x.dtype).eps
    return assert_repaired(RULE, program, x, **{"exact": program, "rtol": eps, "atol": eps / 64, **settings})


def cast_mean(x):
    return x - x.float().mean(-1, keepdim=True).to(x.dtype)


def mended(x):
    return (x.float() - x.float().mean(-1, keepdim=True)).to(x.dtype)


@pytest.mark.parametrize("options", [None, {"emulate_precision_casts": True}])
def test_a_cast_mean(options):
    check(cast_mean, mended=mended, options=options)


class SparseGradient(torch.autograd.Function):
    """The backward of sparsemax, for a fixed support."""

    @staticmethod
    def forward(ctx, x):
        return x * MASK

    @staticmethod
    def backward(ctx, grad):
        mean = (grad * MASK).sum(-1, keepdim=True) / MASK.sum()
        return torch.where(MASK, grad - mean, 0)


def test_a_masked_mean_in_a_hand_written_backward():
    weight = near_three(4, 64).detach()

    def program(x):
        return (SparseGradient.apply(x) * weight.to(x.dtype)).float().sum()

    check(program, torch.zeros(4, 64, dtype=BF16, requires_grad=True), atol=1e-5)


class SavesItsMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        mean = x.float().mean(-1)
        ctx.save_for_backward(x, mean.to(x.dtype))
        return (x.float() - mean[:, None]).square().sum()

    @staticmethod
    def backward(ctx, grad):
        x, mean = ctx.saved_tensors
        return 2 * grad.to(x.dtype) * (x - mean[:, None])


class SavesItsLogsumexp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, x.logsumexp(-1, keepdim=True))
        return x.float().logsumexp(-1).sum()

    @staticmethod
    def backward(ctx, grad):
        x, total = ctx.saved_tensors
        return grad.to(x.dtype) * (x - total).exp()


def test_a_mean_saved_for_backward():
    check(lambda x: SavesItsMean.apply(x), options={"emulate_precision_casts": True})


def test_a_logsumexp_saved_for_backward():
    logits = (40 + torch.randint(0, 3, (8, 4)) / 4).to(BF16).requires_grad_()
    check(lambda x: SavesItsLogsumexp.apply(x), logits, rtol=0.015)


def test_values_narrowed_only_to_be_averaged():
    x = torch.tensor([1.003, -1.0]).repeat(2, 32).requires_grad_()
    assert_repaired(RULE, lambda x: x.to(BF16).mean(-1), x, exact=lambda x: x.mean(-1), rtol=0.004)


def in_place(x):
    y = x.clone()
    y -= y.mean(1, keepdim=True)
    return y


def in_a_slice(x):
    y = x.clone()
    y[:, :32] -= x.mean(1, keepdim=True)
    return y[:, :32]


def without_a_gradient(x):
    with torch.no_grad():
        mean = x.mean(1, keepdim=True)
    return x - mean


def beside_a_deviation(x):
    stats = torch.stack([x.float().mean(1), x.float().std(1)]).to(x.dtype)
    return x - stats[0][:, None], 2 * stats[1].detach()


SPELLINGS = {
    "native": lambda x: x - x.mean(1, keepdim=True),
    "whole tensor": lambda x: x - x.mean(),
    "keywords": lambda x: torch.sub(input=x, other=torch.mean(input=x, axis=0, keepdims=True)),
    "reversed": lambda x: x.mean(1, True) - x,
    "negated": lambda x: x + x.mean(1, True) * -1,
    "alpha": lambda x: torch.add(x, x.mean(1, True), alpha=-1),
    "sum over size": lambda x: x - x.sum(1, True) / x.shape[1],
    "sum times inverse": lambda x: x - x.sum(1, True) * (1 / x.shape[1]),
    "sum of shares": lambda x: x - (x / 64).sum(1, True),
    "masked": lambda x: (x - (x * MASK).sum(1, True) / MASK.sum().clamp(min=1)) * MASK,
    "masked on both sides": lambda x: x * MASK - MASK * x.mean(1, True),
    "var_mean": lambda x: x - torch.var_mean(x, 1, keepdim=True)[1],
    "indexed": lambda x: x - x.mean(1)[torch.arange(4)][:, None].expand_as(x),
    "concatenated": lambda x: x - torch.cat([part.mean(1, True) for part in x.split(2)]),
    "stacked beside a deviation": beside_a_deviation,
    "in place": in_place,
    "in place in a slice": in_a_slice,
    "no_grad": without_a_gradient,
    "checkpointed": lambda x: checkpoint(cast_mean, x, use_reentrant=False),
}


@cases(SPELLINGS)
def test_spellings(program):
    check(program, codegen=False)


def test_a_result_written_with_out():
    x = near_three(4, 64).detach()
    check(lambda x: torch.sub(x, x.mean(1, True), out=torch.empty_like(x)), x, codegen=False)


def test_a_logit_minus_logsumexp():
    logits = (24 + torch.randint(-12, -8, (8, 8)) / 4).index_fill(1, torch.tensor(0), 24).to(BF16)
    check(lambda x: x.logsumexp(1) - x[:, 0], logits, codegen=False)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_match_float64(seed):
    rng = random.Random(seed)
    shape = [rng.choice([5, 7, 11]) for _ in range(rng.randint(2, 4))]
    dim = rng.randrange(-len(shape), len(shape))
    mean = rng.choice(
        [
            lambda x: x.mean(dim, keepdim=True),
            lambda x: x.float().mean(dim).unsqueeze(dim).type_as(x),
            lambda x: x.sum(dim, keepdim=True) / x.size(dim),
        ]
    )
    subtract = rng.choice([lambda x, m: x - m, lambda x, m: -m + x, lambda x, m: x.sub(m.expand_as(x))])
    x = near_three(*shape, dtype=rng.choice([BF16, torch.float16]))
    check(lambda x: subtract(x, mean(x)), x, codegen=False, dynamic=bool(seed % 2))


def split_mean(x):
    mean = x.float().mean(1, True)
    high = mean.to(BF16)
    return x - high - (mean - high).to(BF16)


def split_values(x):
    y = x.float() / 3
    high = y.to(BF16)
    return high.mean(1) + (y - high).to(BF16).mean(1)


def stored(x):
    state = torch.zeros(4, 1, dtype=x.dtype)
    mean = x.mean(1, True)
    state.copy_(mean)
    return x - mean, state


LOOKALIKES = {
    "returned": lambda x: (x - (mean := x.mean(1, True)), mean),
    "added back": lambda x: (x - (mean := x.mean(1, True))).round() + mean,
    "stored": stored,
    "hi/lo split of the mean": split_mean,
    "hi/lo split of the values": split_values,
    "fake quantization": lambda x: ((y := x.float() / 3) + (y.to(BF16).float() - y).detach()).mean(1),
    "cast before a norm": lambda x: torch.layer_norm((x.float() / 3).to(BF16), [64]),
    "narrowed values with another reader": lambda x: ((y := (x.float() / 3).to(BF16)).mean(1), y),
    "weighted loss term": lambda x: (x * x).mean() - 0.01 * x.mean(),
    "mean of squares minus another squared mean": lambda x: x.pow(2).mean(1) - x.flip(0).mean(1) ** 2,
    "scaled dot product": lambda x: x - (x * x.flip(0)).sum(1, True) / 8,
    "gradient step": lambda x: x[0] - 0.01 * x.sum(0),
    "maximum": lambda x: x - x.amax(1, True),
    "constant": lambda x: 1 - x.mean(),
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program, near_three(4, 64))


def test_a_round_trip_on_float32_data_is_only_reported():
    assert_left_alone(lambda x: x - x.mean(1, True).to(BF16).float(), torch.randn(4, 64), reported=RULE)


def test_snapshot():
    assert_expected_inline(
        snapshot(cast_mean, near_three(2, 8)),
        """\
# before
%0: f32[2, 8] = cast(x)
%1: f32[2, 1] = mean(%0, dim=-1, keepdim=True)
%2: bf16[2, 1] = cast(%1)
%3: bf16[2, 8] = sub(x, %2)
return %3
# after
%0: f32[2, 8] = cast(x)
%1: f32[2, 1] = mean(%0, dim=-1, keepdim=True)
%2: f32[2, 8] = sub(%0, %1)
%3: bf16[2, 8] = cast(%2)
return %3""",
    )


def weighted_twice(x):
    """As in the backward of entmax."""
    weights = (1 + torch.arange(64) / 64).to(x.dtype)
    result = x * weights
    result -= (result.sum(-1) / weights.sum(-1)).unsqueeze(-1) * weights
    return result


LESS_PLAIN_MEANS = {
    "weighted twice": weighted_twice,
    "both sides scaled": lambda x: 3 * x - x.mean(-1, keepdim=True) * 3,
    "one left out": lambda x: x - (x.sum(-1, keepdim=True) - x) / (x.shape[-1] - 1),
}


@cases(LESS_PLAIN_MEANS)
def test_less_plain_means(program):
    check(program, codegen=False)


def picked(logits):
    return logits.log_softmax(-1).gather(-1, torch.arange(len(logits))[:, None])[:, 0]


BEFORE = torch.full((4,), -4.125)
RATIOS = {
    "two policies": lambda x: picked(x[:2]) - picked(x[2:]),
    "row by row": lambda x: (torch.cat([picked(rows) for rows in x.split(2)]) - BEFORE).exp().log(),
}


@cases(RATIOS)
def test_log_probabilities(program):
    check(program, near_three(4, 64).detach(), codegen=False)


NO_CENTRING = {
    "a ratio of one": lambda x: (picked(x) - picked(x).detach()).exp(),
    "a reward less a log-probability": lambda x: BEFORE - picked(x),
    "a divergence over all tokens": lambda x: x.log_softmax(-1) - x.flip(0).log_softmax(-1),
    "two terms with one weight": lambda x: x[0] * 3 - x.tanh().mean(0) * 3,
}


@cases(NO_CENTRING)
def test_what_centres_nothing(program):
    assert_left_alone(program, near_three(4, 64))


def test_log_probabilities_that_were_stored_rounded():
    assert_left_alone(lambda x, old: (picked(x) - old).exp(), near_three(4, 64), BEFORE.to(BF16), reported=RULE)
