import pytest
import torch
import torch.nn.functional as F
from harness import cases

from fixed_inductor.testing import assert_keeps_contract, assert_left_alone, assert_repaired

RULE = "narrow-accumulator"
BF16 = torch.bfloat16
#: One large term and many that are each below half of its last digit. Their sums are exact in fp32.
TERMS = torch.cat([torch.ones(1, 4), torch.full((23, 4), 2.0**-9)]).to(BF16)
PLACES = torch.zeros(24, dtype=torch.long)


def check(program, *inputs, **settings):
    """One rounding is within half a unit in the last place."""
    settings = {"exact": program, "rtol": torch.finfo(BF16).eps / 2, "codegen": False, **settings}
    return assert_repaired(RULE, program, *inputs, **settings)


def chunked(x, add=lambda total, row: total + row):
    total = x.new_zeros(x.shape[1:])
    for row in x:
        total = add(total, row)
    return total


def test_a_gradient_that_is_summed_by_chunk():
    def gradient(x, dtype=None):
        total = torch.zeros(4, 4, dtype=dtype or x.dtype)
        for chunk in x.split(1):
            total += chunk.T @ torch.ones_like(chunk)
        return total.to(x.dtype)

    check(gradient, TERMS, mended=lambda x: gradient(x, torch.float32))


LOOPS = {
    "the built-in sum": lambda x: sum(x.unbind()),
    "the total on the right": lambda x: chunked(x, lambda total, row: row + total),
    "subtraction": lambda x: chunked(x, torch.sub),
    "alpha": lambda x: chunked(x, lambda total, row: total.add_(row, alpha=0.5)),
    "addcmul": lambda x: chunked(x, lambda total, row: torch.addcmul(total, row, x[0])),
    "wide terms": lambda x: chunked(x, lambda total, row: total.add_(row.float())),
    "rounded by hand": lambda x: chunked(x, lambda total, row: (total.float() + row).to(x.dtype)),
}


@cases(LOOPS)
def test_loops(program):
    check(program, TERMS)


SCATTERS = {
    "index_add": lambda x, i: x.new_zeros(1).index_add(0, i, x[:, 0]),
    "in place": lambda x, i: x.new_zeros(1).index_add_(0, i, x[:, 0]),
    "index_put": lambda x, i: x.new_zeros(1, 4).index_put_((i,), x, accumulate=True),
    "one frequent index": lambda x, i: x.new_zeros(100, 4).index_put((i,), x, True),
}


@cases(SCATTERS)
def test_sums_by_index(program):
    check(program, TERMS, PLACES, rtol=torch.finfo(BF16).eps)


@pytest.mark.parametrize("how", ["sum", "mean", None])
def test_scatters(how):
    """Eager mode on the CPU already sums these in fp32, so its result is the one to keep."""

    def program(x, i):
        total = x.new_zeros(1)
        return total.scatter_reduce(0, i, x[:, 0], how) if how else total.scatter_add_(0, i, x[:, 0])

    spy = assert_keeps_contract(program, TERMS, PLACES, codegen=False)
    assert [(finding.rule, finding.fixed) for finding in spy.findings] == [(RULE, True)]


def test_a_sum_by_index_and_its_gradient():
    check(SCATTERS["in place"], TERMS.clone().requires_grad_(), PLACES, codegen=True, dynamic=True)


def test_differences_of_a_running_sum():
    def windows(x):
        totals = F.pad(x.cumsum(0), (0, 0, 1, 0))
        return totals[3:] - totals[:-3]

    check(windows, TERMS)


def residual_stream(x):
    for row in x:
        x = x + x.tanh() * row + x.sigmoid()
    return x


def compensated(x):
    total = error = x.new_zeros(4)
    for row in x:
        term = row - error
        following = total + term
        total, error = following, (following - total) - term
    return total


def every_expert(x):
    scores, chosen = x.T.topk(2)
    weights = torch.zeros_like(x.T).scatter(1, chosen, scores)
    return sum(weights[:, expert, None] * (x[:4] * x[expert]) for expert in range(len(x)))


LOOKALIKES = {
    "few terms": lambda x: chunked(x[:16]),
    "a wide total": lambda x: chunked(x.float()).to(x.dtype),
    "a residual stream": residual_stream,
    "a compensated sum": compensated,
    "every expert, weighted": every_expert,
    "a count": lambda x: sum((row > 0).to(x.dtype) for row in x),
    "eight experts for a token": lambda x: x.new_zeros(3, 4).index_add_(0, torch.arange(24) % 3, x),
    "a maximum by index": lambda x: x.new_zeros(1).scatter_reduce(0, PLACES, x[:, 0], "amax"),
    "a short running sum": lambda x: x.cumsum(1),
    "a wide running sum": lambda x: x.cumsum(0, dtype=torch.float32),
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program, TERMS)


@pytest.mark.parametrize("dim", [0, 1])
def test_indices_that_repeat_only_across_rows(dim):
    index = torch.arange(24).expand(24, 24).movedim(1, dim).contiguous()
    assert_left_alone(lambda x, i: torch.zeros_like(x).scatter_add(dim, i, x), torch.randn(24, 24).to(BF16), index)
