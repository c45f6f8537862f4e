"""One correct program for each known way in which a repair could do harm, held against stock Inductor's code."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from harness import cases

from fixed_inductor import repair_exported
from fixed_inductor.testing import assert_keeps_contract, assert_left_alone
from fixed_inductor.testing.running import compiled
from fixed_inductor.testing.spy import Spy

pytestmark = pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")
FP16, BF16 = torch.float16, torch.bfloat16
BYTES = torch.arange(256).byte()


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def banned_class(logits, gates):
    probabilities = logits.masked_fill(torch.arange(5) == 4, -math.inf).softmax(-1)
    return (gates.softmax(-1).unsqueeze(-1) * probabilities).sum(-2)[:, :4].log()


def centred_then_padded(x, is_padding):
    centred = x - x.mean(1, keepdim=True)
    centred[is_padding] = 0
    return centred.float()


def masked_by_a_write(q, k):
    scores = q @ k.mT / 4
    scores[torch.ones(5, 5, dtype=torch.bool).triu(1)] = -math.inf
    return scores.float().softmax(-1)


REPAIRED = {
    "a row with no terms": (
        "log-of-exp",
        lambda x, keep: ((x.exp() * keep).sum(-1) + 1).log(),
        lambda: (random(3, 4), torch.tensor([[False], [True], [True]]).expand(3, 4).clone()),
    ),
    "a class that every expert bans": ("log-of-exp", banned_class, lambda: (random(3, 2, 5), random(3, 2))),
    "a write after centring": (
        "premature-downcast",
        centred_then_padded,
        lambda: (random(3, 8, dtype=BF16), torch.tensor([False, True, False])),
    ),
    "a mask that is written": ("fp16-overflow", masked_by_a_write, lambda: random(2, 5, 16, dtype=FP16).detach()),
    "scores under a loss scale": (
        "fp16-overflow",
        lambda a, b: (a @ b.T / 16).float() * 4096,
        lambda: (random(32, 32, dtype=FP16), random(32, 32, dtype=FP16)),
    ),
}


@cases(REPAIRED, "rule, program, make")
def test_the_repair_does_no_harm(rule, program, make):
    spy = assert_keeps_contract(program, *make(), codegen=False)
    assert {(finding.rule, finding.fixed) for finding in spy.findings} == {(rule, True)}


def mark_cells(positions):
    cells = torch.zeros(400, dtype=torch.uint8)
    cells[(positions / 0.25).long()] = 1
    return cells


def two_bytes(seconds):
    ticks = (seconds * 3000).round().int()
    return ticks.byte(), (ticks >> 8).byte()


def unconditioned(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, torch.where(keep, 0.0, torch.finfo().min).to(q.dtype))


def clip_all(a, b):
    coefficient = torch.minimum(0.5 / a.abs().max(), 0.5 / b.abs().max()).clamp(max=1)
    return a * coefficient, b * coefficient


def void_label(labels):
    shifted = (labels - 1).float()
    return torch.where(shifted == 255, -1.0, shifted / 20)


UNCHANGED = {
    "nansum": (None, lambda x: x.exp().nansum(0).log(), lambda: [torch.tensor([[1.0, math.nan], [2, 3]])]),
    "a masked sum": (
        None,
        lambda x, keep: torch.masked.sum(x.exp(), 0, mask=keep).log(),
        lambda: (torch.arange(3.0), torch.tensor([True, False, True])),
    ),
    "the index of a write": (None, mark_cells, lambda: [torch.rand(9) * 99]),
    "the bytes of an integer": (None, two_bytes, lambda: [torch.rand(9) * 20]),
    "a row that fused attention zeroes": (
        None,
        unconditioned,
        lambda: (*random(3, 1, 1, 4, 8, dtype=BF16).detach(), torch.tensor([[True], [False]]).repeat(2, 4)),
    ),
    "cells of points": (
        "embedding-recast",
        lambda points, chosen: (points[chosen] / 0.2).to(chosen.dtype) * 0.2,
        lambda: (torch.rand(9, 3) * 5, torch.tensor([1, 4, 7])),
    ),
    "an infinity that loses": (None, clip_all, lambda: (torch.randn(4), torch.zeros(4))),
    "a label that wraps to void": (None, void_label, lambda: [BYTES[:21]]),
    "hues": ("zero-point-wrap", lambda hue, turn: (hue - turn).float() / 256, lambda: (BYTES, BYTES[40])),
    "offset binary": (None, lambda q, step: step * (q - 128).float(), lambda: (BYTES.char(), torch.tensor(0.5))),
}


@cases(UNCHANGED, "reported, program, make")
def test_nothing_changes(reported, program, make):
    assert_left_alone(program, *make(), reported=reported)


def test_a_saturated_value_keeps_its_straight_through_gradient():
    x, spy = torch.tensor([0.1, -9.0, 50.0], requires_grad=True), Spy()
    y = compiled(lambda x, step: (x / step).to(torch.float8_e4m3fn).float() * step, spy)(x, torch.tensor(2.0**-8))
    assert (
        y[1:].tolist() == [-1.75, 1.75]
        and torch.autograd.grad(y.sum(), x, torch.tensor(256.0))[0].tolist() == [256] * 3
    )


def test_a_loss_scaler_sees_a_gradient_that_was_infinite_before_the_cast():
    class Fp8Gradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 0

        @staticmethod
        def backward(ctx, grad):
            return (grad * 4).to(torch.float8_e5m2).half() / 4

    x, spy = random(2, dtype=FP16), Spy()
    y = compiled(lambda x: Fp8Gradient.apply(x), spy)(x)
    assert torch.autograd.grad(y, x, y.new_tensor([math.inf, 3e4]))[0].tolist() == [math.inf, 57344 / 4]
    assert [finding.fixed for finding in spy.findings] == [True]


def test_a_rate_that_warms_up():
    a, b = (torch.randn(2, 16, 8) / 8).half()
    spy = assert_keeps_contract(
        lambda a, b, rate: rate * (a.T @ b), a, b, torch.tensor(1e-8), later=[(a, b, torch.tensor(0.2))]
    )
    assert [finding.fixed for finding in spy.findings] == [True]


def test_a_slice_that_is_whole_in_one_call_only():
    def program(x, count):
        doubled = x + x
        doubled[:count] *= 3
        return doubled, x.sigmoid().log()

    later = [(torch.randn(size), count) for size, count in ((7, 7), (7, 2))]
    assert assert_keeps_contract(program, torch.randn(5), 4, later=later, codegen=False).findings


@pytest.mark.parametrize("is_counted", [False, True])
def test_backward_reads_the_copy_that_was_made_for_it(is_counted):
    state, x = {"gain": torch.full((3,), 0.5)}, random(3)
    y = compiled(lambda x: x * copy.deepcopy(state)["gain"], Spy())(x)
    (state["gain"] if is_counted else state["gain"].data).zero_()
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [0.5] * 3


def test_a_nested_tensor():
    def program(rows, offsets):
        return torch.nested.nested_tensor_from_jagged(rows, offsets).sigmoid().log().values()

    rows = torch.randn(5, 2)
    torch.testing.assert_close(compiled(program, Spy())(rows, torch.tensor([0, 1, 5])), F.logsigmoid(rows))


def test_float64_keeps_its_digits_under_a_symbolic_count():
    x, spy = torch.randn(3, 11, dtype=torch.float64), Spy()
    got = compiled(lambda x: (x.exp().sum(1) / x.size(1)).log(), spy, dynamic=True)(x)
    torch.testing.assert_close(got, x.logsumexp(1) - math.log(11), rtol=0, atol=64 * torch.finfo(x.dtype).eps)
    assert spy.findings


def test_alpha_by_position_in_an_exported_program():
    class Discounted(torch.nn.Module):
        def forward(self, x):
            return torch.rsub(x.sigmoid(), 1, alpha=0.9).log()

    x = torch.randn(6)
    assert torch.equal(repair_exported(torch.export.export(Discounted(), (x,))).module()(x), Discounted()(x))
