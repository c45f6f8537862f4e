"""Failures, products and samples."""

import pytest
import torch
from harness import cases, first, flow_of, result_of

from fixed_inductor.patterns import Failure, Op, Var, facts, ops, paths

NAN, PLUS, MINUS, WRAP = Failure.NAN, Failure.PLUS_INFINITY, Failure.MINUS_INFINITY, Failure.WRAP


def buffered(y, test):
    buffer = torch.zeros_like(y)
    buffer[0].copy_(y[0])
    return test(buffer)


#: What follows the failed value `y`, which is computed from `x`; whether the failure reaches a result, and is checked.
FATES = {
    "returned": (NAN, lambda x, y: y + 1, True, False),
    "replaced": (NAN, lambda x, y: y.nan_to_num(), False, True),
    "skipped": (NAN, lambda x, y: y.nansum(), False, True),
    "an infinity is not skipped": (PLUS, lambda x, y: y.nansum(), True, False),
    "compared": (NAN, lambda x, y: y > 0, False, False),
    "tested and returned": (NAN, lambda x, y: (y, y.isnan().any()), True, True),
    "tested through a sum of its own": (NAN, lambda x, y: (y, y.sum().isnan()), True, True),
    "a loss that is tested": (NAN, lambda x, y: ((loss := y.mean()), loss.isnan()), True, False),
    "tested behind a layer": (NAN, lambda x, y: ((z := y @ x), z.isnan()), True, False),
    "a guard on the loss of a layer": (NAN, lambda x, y: (y @ x).mean().nan_to_num(), True, False),
    "loses a minimum": (PLUS, lambda x, y: y.minimum(x), False, False),
    "wins a minimum": (MINUS, lambda x, y: y.minimum(x), True, False),
    "negated, then capped": (MINUS, lambda x, y: (y * -2).clamp(max=9), False, False),
    "a NaN passes a clamp": (NAN, lambda x, y: y.clamp(0, 1), True, False),
    "an inverse hides it": (PLUS, lambda x, y: y.rsqrt().nan_to_num(), True, False),
    "screened by its own data": (NAN, lambda x, y: torch.where(x > 0, y, 0), False, False),
    "on both sides of a where": (NAN, lambda x, y: torch.where(x > 0, y, 2 * y), True, False),
    "through a buffer": (NAN, lambda x, y: buffered(y, torch.neg), True, False),
    "tested in a buffer": (NAN, lambda x, y: buffered(y, torch.isnan), False, True),
    "written to an input": (NAN, lambda x, y: (x.copy_(y), None)[1], True, False),
    "a wrap is no NaN": (WRAP, lambda x, y: y.float().nan_to_num(), True, False),
    "a wrap is masked": (WRAP, lambda x, y: (y + 1) & 15, False, True),
}


@cases(FATES, "failure, program, reaches, is_checked")
def test_the_fate_of_a_failure(failure, program, reaches, is_checked):
    x = torch.ones(2, 2, dtype=torch.uint8 if failure is WRAP else torch.float32)
    value = first(flow_of(lambda x: program(x, x.abs()), x), "abs")
    assert (facts.reaches_a_result(value, failure), facts.is_checked(value, failure)) == (reaches, is_checked)


@pytest.mark.parametrize("distance", [1, 31, 32, 3000])
def test_a_test_counts_at_any_distance(distance):
    def program(x):
        y = x.log()
        for _ in range(distance):
            y = y + 1
        return y, y.isnan()

    assert facts.is_checked(first(flow_of(program, torch.ones(1)), "log"), NAN)


def test_a_product_gathers_constants_and_powers():
    flow = flow_of(lambda x, y, z: -(x * 3).T.half() * (2 / y) ** 2 * z / z * y.reciprocal(), *torch.ones(3, 2, 2))
    x, y, _ = (value for value in flow if value.op is ops.INPUT)
    product = facts.product(result_of(flow))
    assert (product.coefficient, product.powers) == (-12, {x: 1, y: -3})


def test_the_same_call_twice_is_the_same_at_any_depth():
    def program(x):
        a, b = x, x
        for _ in range(2000):
            a, b = a.tanh(), b.tanh()
        return a, b, x.sum(0), x.sum(1), torch.rand_like(x), torch.rand_like(x)

    flow = flow_of(program, torch.ones(2, 2))
    results = flow.value(flow.graph.output_node()).operands
    assert [paths.same_elements(*results[i : i + 2]) for i in (0, 2, 4)] == [True, False, False]


def test_each_way_to_match_is_found():
    flow = flow_of(lambda x: x.exp() * x.log(), torch.ones(1))
    matches = (Var("a") * Var("b")).matches_at(result_of(flow))
    assert [match["a"].op for match in matches] == ["exp", "log"]
    assert not list(Op("exp").matches_at(result_of(flow)))
