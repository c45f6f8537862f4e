"""The checker allows what rounding does to a program as it is written, and no more."""

import pytest
import torch
import torch.nn.functional as F
from harness import cases

from fixed_inductor.testing import assert_keeps_contract
from fixed_inductor.testing.calls import Call
from fixed_inductor.testing.contract import Contract
from fixed_inductor.testing.outcome import RandomRounding, run_in_float64
from harm.support import BF16, LOG, keeps, leaf


def divergence_from_itself(x, log=torch.log):
    p = x.softmax(-1)
    return F.kl_div(log(p), p, reduction="none")


def softmax_by_hand(x, top=lambda x: x.amax(-1, keepdim=True)):
    scores = x * 1.1
    weights = (scores - top(scores)).exp()
    return weights / weights.sum(-1, keepdim=True)


def test_a_stable_logarithm_no_longer_cancels_a_rounded_one():
    keeps(divergence_from_itself, torch.tensor([[18.53, 7.94, 5.99, 5.67]], requires_grad=True), repaired=[LOG])


def test_a_gradient_that_lacks_a_term_is_no_reference():
    def program(x, live):
        total = (weights := x.exp() * live).sum(-1, keepdim=True)
        return weights[:, :1] / total.clamp(min=1e-3), total

    x = torch.tensor([[1, 0.5, torch.inf]], requires_grad=True)
    assert_keeps_contract(program, x, torch.tensor([[True, True, False]]), codegen=False)


def test_the_integer_that_a_nan_becomes_is_no_reference():
    def program(x):
        return (x.exp() / x.exp().sum(-1, keepdim=True)).log().neg().to(torch.uint8)

    keeps(program, torch.tensor([[2000, 1995.3, 1900]]), repaired=[LOG])


EXTREMES = {
    "amax": lambda x: x.amax(-1, keepdim=True),
    "max": lambda x: x.max(),
    "norm": lambda x: x.norm(torch.inf),
}


@cases(EXTREMES, "top")
def test_rounding_leaves_an_extreme_equal_to_its_element(top):
    call = Call("", [leaf(4, 8, dtype=BF16)])
    (gradient,) = run_in_float64(lambda x: softmax_by_hand(x, top), call, RandomRounding(0)).gradients
    assert gradient.isfinite().all()


HARMFUL = {
    "a logarithm in bf16": (divergence_from_itself, lambda p: p.log().bfloat16().float()),
    "an epsilon in a logarithm": (divergence_from_itself, lambda p: (p + 1e-5).log()),
    "a gradient that a clamp stops": (divergence_from_itself, lambda p: p.clamp(max=p.detach() * (1 - 1e-7)).log()),
    "a gradient off by a thousandth": (softmax_by_hand, lambda x: x.amax(-1, keepdim=True) + (x - x.detach()) / 1000),
}


@pytest.mark.parametrize("has_meaning", [False, True])
@cases(HARMFUL, "program, change")
def test_harm_is_found(program, change, has_meaning):
    meant = (lambda x: program(x)) if has_meaning else None
    with pytest.raises(AssertionError, match="the contract is broken"):
        Contract(program, lambda x: program(x, change), [program], meant, meant).check([[leaf(4, 8)]], dynamic=False)


def test_a_hidden_overflow_is_found():
    def hiding(x):
        y = x * 2
        y.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        return y

    with pytest.raises(AssertionError, match="a loss scaler would take the step"):
        Contract(lambda x: x * 2, hiding, [lambda x: x * 2]).check([[leaf(4, 8)]], dynamic=False)
