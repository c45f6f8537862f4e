"""Defects that `diagnose` must find. A comment in each marks the line to blame, with the kind of event."""

import inspect
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fixed_inductor import diagnose

HALF, BF16 = torch.float16, torch.bfloat16
DEFECTS = []


def defect(program):
    """The program takes the dtype that it computes in, and is sound in float64."""
    DEFECTS.append(program)
    return program


def marked_line(program, mark):
    lines, first = inspect.getsourcelines(program)
    return next((first + index, found[1]) for index, line in enumerate(lines) if (found := re.search(mark, line)))


def diagnosed(program, *args):
    with diagnose() as report:
        program(*args)
    return report


def backward(fn, x):
    y = fn(x.requires_grad_())
    y.backward(torch.ones_like(y))
    return x.grad


@defect
def square_overflows(dtype=HALF):
    x = (300 * torch.randn(4, 64)).to(dtype)
    variance = x.pow(2).mean(-1, keepdim=True)  # infinity
    return x * torch.rsqrt(variance + 1e-5)


@defect
def scores_overflow(dtype=HALF):
    q = torch.full((4, 64), 40.0, dtype=dtype)
    scores = q @ q.T  # infinity
    return (scores / 8).softmax(-1) @ q


@defect
def overflow_is_clamped(dtype=HALF):
    hidden = torch.tensor([1.0, 400.0, 900.0], dtype=dtype) * 300  # infinity
    return hidden.clamp(max=torch.finfo(dtype).max - 1000)


@defect
def checkpoint_does_not_fit(dtype=HALF):
    layer = nn.Linear(2, 2, bias=False, dtype=dtype)
    layer.load_state_dict({"weight": torch.tensor([[1e5, 1.0], [2.0, 3.0]])})  # infinity
    return layer(torch.ones(2, dtype=dtype))


@defect
def epsilon_vanishes(dtype=HALF):
    x = torch.tensor([[0.0, 0.0], [3.0, 4.0]], dtype=dtype)
    length = x.norm(dim=-1, keepdim=True) + 1e-8  # origin
    return x / length  # nan


@defect
def probability_underflows(dtype=torch.float32):
    p = torch.tensor([-120.0, 1.0], dtype=dtype).sigmoid()  # origin
    return p.log()  # infinity


@defect
def likelihood_underflows(dtype=HALF):
    return torch.full((4, 12), 0.1, dtype=dtype).prod(-1)  # underflow


@defect
def gradient_underflows(dtype=HALF):
    def loss(x):
        y = x * 1e-5  # underflow
        return y * 1e-4

    return backward(loss, torch.full((64,), 3e4, dtype=dtype))


@defect
def variance_from_moments(dtype=torch.float32):
    x = (3000 + torch.randn(8, 256)).to(dtype)
    squares, mean = (x * x).mean(-1), x.mean(-1)
    return squares - mean * mean  # cancellation


@defect
def rounded_mean_is_subtracted(dtype=BF16):
    x = torch.tensor([1, 1 + 2**-7], dtype=dtype).repeat(4, 16)
    mean = x.mean(-1, keepdim=True)  # origin
    return x - mean  # cancellation


@defect
def handwritten_backward_cancels(dtype=BF16):
    class Centre(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x - x.mean()

        @staticmethod
        def backward(ctx, g):
            return g - g.mean()  # cancellation

    weights = torch.tensor([1, 1 + 2**-7], dtype=dtype).repeat(16)
    return backward(lambda x: Centre.apply(x) * weights, torch.arange(32, dtype=dtype))


@defect
def positions_are_rounded(dtype=BF16):
    angles = torch.arange(2048).to(dtype)  # origin
    return angles.cos()  # amplification


@defect
def running_total_stalls(dtype=BF16):
    total, one = torch.full((4,), 200.0, dtype=dtype), torch.ones(4, dtype=dtype)
    for _ in range(100):
        total = total + one  # stall
    return total


@defect
def moving_average_stalls(dtype=BF16):
    average, weights = torch.ones(64, dtype=dtype), torch.full((64,), 1.5, dtype=dtype)
    for _ in range(20):
        average.lerp_(weights, 1e-3)  # stall
    return average


@defect
def decayed_average_stalls(dtype=BF16):
    average, weights = torch.ones(64, dtype=dtype), torch.full((64,), 2.0, dtype=dtype)
    for _ in range(100):
        average = 0.999 * average + 0.001 * weights  # stall
    return average


@defect
def weights_stall(dtype=BF16):
    weight = nn.Parameter(torch.ones(64, dtype=dtype))
    optimizer = torch.optim.SGD([weight], lr=1e-4)
    weight.sum().backward()
    optimizer.step()  # stall


@defect
def bytes_wrap(dtype=torch.uint8):
    centred = torch.arange(16).to(dtype) - 8  # wrap
    return centred.float() * 0.5


@defect
def offsets_wrap(dtype=torch.int32):
    return torch.arange(4).to(dtype) * 2**30  # wrap


@defect
def pixels_wrap(dtype=torch.uint8):
    return (torch.tensor([0.5, 1.02]) * 255).to(dtype)  # wrap


@defect
def experts_are_ranked_after_rounding(dtype=BF16):
    p = (1e-3 * torch.randn(32, 16)).softmax(-1).to(dtype)  # origin
    return p.topk(2).indices  # flip


@defect
def ids_pass_through_floats(dtype=HALF):
    ids = torch.tensor([7, 2049]).to(dtype)  # origin
    return F.embedding(ids.long(), torch.randn(2050, 2))  # flip


@defect
def rounded_columns_are_compared(dtype=HALF):
    columns = torch.arange(4096, dtype=dtype)
    is_inside = (columns >= 1000) & (columns <= 3000)  # flip
    return is_inside.to(dtype)


@pytest.mark.parametrize("program", DEFECTS)
def test_a_defect_is_one_event_on_its_line(program):
    report = diagnosed(program)
    lineno, kind = marked_line(program, r"# (?!origin)(\w+)$")
    assert [(x.kind, x.filename, x.lineno) for x in report.events] == [(kind, __file__, lineno)]
    if "# origin" in inspect.getsource(program):
        assert report.events[0].origin.lineno == marked_line(program, "# (origin)")[0]


@pytest.mark.parametrize("program", DEFECTS)
def test_it_has_no_event_in_float64(program):
    report = diagnosed(program, torch.float64)
    assert report.ops and not report.events


def test_the_error_is_that_against_exact_values():
    (event,) = diagnosed(rounded_mean_is_subtracted).events
    # The mean 1 + 2**-8 rounds to 1, so each element is off by all of its true size.
    assert (event.op, event.origin.op, event.error) == ("sub", "mean", pytest.approx(1, rel=1e-12))


def test_a_backward_op_is_blamed_on_its_forward_line_and_module():
    class Length(nn.Module):
        def forward(self, x):
            return x.square().sum(-1).sqrt()  # here

    (event,) = diagnosed(backward, nn.Sequential(nn.Identity(), Length()), torch.zeros(2, 4)).events
    assert (event.lineno, event.module, event.backward) == (marked_line(Length, "# (here)")[0], "1", True)
    assert event.error == math.inf and "in the backward pass" in event.message


def test_a_line_that_fails_in_many_layers_and_calls_is_one_event():
    class Norm(nn.Module):
        def forward(self, x):
            return x + 512 * (x / x.square().mean().sqrt())

    model, x = nn.Sequential(*(Norm() for _ in range(5))), torch.full((8,), 512.0, dtype=HALF)
    report = diagnosed(lambda: [model(x) for _ in range(3)])
    assert [(x.op, x.module, x.count) for x in report.events] == [("pow", "0", 3)]
    assert report.layers["0"].headroom == 65504 / 512**2


def test_events_are_in_the_order_in_which_they_happened():
    def program():
        return variance_from_moments(), bytes_wrap(), scores_overflow()

    assert [x.kind for x in diagnosed(program).events] == ["cancellation", "wrap", "infinity"]


@pytest.mark.parametrize("foreach", [False, True])
def test_adamw_on_half_weights_is_one_event(foreach):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 1)).half()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
    with diagnose() as report:
        for _ in range(3):
            optimizer.zero_grad()
            (1e-2 * model(torch.randn(8, 16).half()).mean()).backward()
            optimizer.step()
    (event,) = report.events
    assert event.kind in ("nan", "infinity") and "addcdiv" in event.op and "optimizer.step()" in str(report)
    assert event.rule == "vanishing-epsilon"


def test_a_constant_that_makes_an_op_raise_is_an_event():
    with pytest.raises(RuntimeError, match="overflow"), diagnose() as report:
        torch.zeros(2, dtype=HALF).masked_fill(torch.tensor([True, False]), -1e9)
    assert [(x.kind, x.op) for x in report.events] == [("infinity", "masked_fill")]


@pytest.mark.parametrize(
    ("program", "rule"),
    [
        (square_overflows, "fp16-overflow"),
        (epsilon_vanishes, "vanishing-epsilon"),
        (probability_underflows, "log-of-exp"),
        (rounded_mean_is_subtracted, "premature-downcast"),
        (positions_are_rounded, None),  # That rule only reports.
        (offsets_wrap, None),
    ],
)
def test_a_rule_that_repairs_the_line_is_named(program, rule):
    report = diagnosed(program)
    assert [x.rule for x in report.events] == [rule]
    assert ("repairs" in str(report)) == (rule is not None)


def test_a_rule_that_repairs_something_else_on_the_line_is_not_named():
    report = diagnosed(lambda x: (x.sigmoid().log(), x.to(torch.uint8) - 2), torch.ones(2))
    assert [(x.kind, x.rule) for x in report.events] == [("wrap", None)]


def test_the_report_reads_as_a_warning_does():
    lineno, _ = marked_line(probability_underflows, "# (infinity)")
    assert str(diagnosed(probability_underflows)).splitlines() == [
        "[infinity] log gives an infinity, because an operand has underflowed to zero in float32.",
        f"  --> {__file__}:{lineno}",
        "   | return p.log()  # infinity",
        f"   = Origin: sigmoid at {__file__}:{lineno - 1}.",
        '   = Compiling with backend="fixed_inductor" repairs it, by the rule log-of-exp.',
        "",
        f"1 event in 2 ops. Start at {__file__}:{lineno}. Compiling with this backend repairs 1.",
    ]


def test_a_modules_name_stays_text():
    model = nn.Sequential()
    model.add_module("a\x1b[2J\nb", nn.Softmax(-1))
    text = str(diagnosed(model, torch.full((2,), -math.inf)))
    assert "in a\\x1b[2J\\nb" in text and "\x1b" not in text


def test_a_nan_in_the_data_is_no_event_and_does_not_read_as_clean():
    report = diagnosed(F.gelu, torch.tensor([math.nan]))
    assert not report.events and "NaN that no op was seen to make" in report.not_analysed[0].reason
