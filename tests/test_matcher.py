"""The parts of the matcher that every rule rests on."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import cases

from fixed_inductor.passes.dialects import Forward
from fixed_inductor.patterns import Op, Var, replace, widen
from fixed_inductor.patterns.core.bounds import bounds, is_exact
from fixed_inductor.patterns.core.flow import CannotRepair, Flow
from fixed_inductor.patterns.core.listing import listing
from fixed_inductor.patterns.core.numbers import literal
from fixed_inductor.patterns.core.out_of_place import respell_writes

INF = math.inf


def inspect(program, look, x=None):
    """Calls `look` on the flow of `program`. Returns what it returns, and what the graph then computes."""
    seen = []

    def backend(gm, example_inputs):
        flow = Flow(gm.graph, Forward(gm.graph))
        seen.append(look(flow))
        gm.recompile()
        return gm.forward

    result = torch.compile(program, backend=backend, fullgraph=True)(torch.randn(4, 8) if x is None else x)
    return seen[0], result


def result_of(flow):
    return flow.value(flow.graph.output_node()).operand


def first(flow, op):
    return next(value for value in flow if value.op == op)


BOUNDS = {
    "unknown": (lambda x: x + 1, (-INF, INF)),
    "affine": (lambda x: 1 - 3 * x.clamp(-1, 2), (-5, 4)),
    "square": (lambda x: (y := x.tanh()) * y, (0, 1)),
    "sum of a mask": (lambda x: (x > 0).sum(1), (0, 8)),
    "shifted": (lambda x: (x - x.amax(1, keepdim=True)).exp(), (0, 1)),
    "over its norm": (lambda x: x / (x.norm(dim=1, keepdim=True) + 1e-6), (-1, 1)),
    "range": (lambda x: torch.arange(2, 11, 4), (2, 10)),
    "head of a range": (lambda x: torch.arange(100)[:5], (0, 4)),
    "nibble": (lambda x: (x.abs().byte() >> 4) ^ 8, (0, 15)),
    "wraps around": (lambda x: x.abs().byte() - 8, (0, 255)),
    "padded": (lambda x: F.pad(F.relu6(x), (1, 1), value=-2.0), (-2, 6)),
}


@cases(BOUNDS, "program, expected")
def test_bounds(program, expected):
    (low, high), result = inspect(program, lambda flow: bounds(result_of(flow)))
    assert (low, high) == expected
    assert low <= result.min() and result.max() <= high


@pytest.mark.parametrize("end, scale", [(257, 1), (258, 1), (257, 0.25), (64, 3), (128, 3), (64, 0.1)])
def test_exactness_agrees_with_rounding(end, scale):
    exact, result = inspect(lambda x: torch.arange(end).bfloat16() * scale, lambda flow: is_exact(result_of(flow)))
    assert exact == torch.equal(result.double(), torch.arange(end).double() * scale)


def test_a_literal_is_folded_before_rounding():
    number, _ = inspect(lambda x: torch.ones_like(x).half() * 1e-9, lambda flow: literal(result_of(flow)))
    assert number == 1e-9


SOFTPLUS = Op("log", 1 + Op("exp", Var("x")))


def overwritten(x):
    y = x.exp()
    y[0] = 0
    return (y + 1).log()


def accumulated(x):
    y = x.exp()
    y += 1
    return y.log()


def aliased(x):
    y = x.exp()
    row = y[0]
    y += 1
    return y.log(), row


@pytest.mark.parametrize(
    "program, matches",
    [(lambda x: torch.add(x.exp().t(), 1).log(), True), (accumulated, True), (overwritten, False), (aliased, False)],
)
def test_a_match_sees_through_views_and_private_writes_only(program, matches):
    def look(flow):
        with flow.edit():
            respell_writes(flow)
        flow.commit()
        return SOFTPLUS.match(first(flow, "log")) is not None

    x = torch.randn(4, 8)
    matched, result = inspect(program, look, x)
    assert matched == matches
    torch.testing.assert_close(result, program(x), rtol=0, atol=0)


def test_a_respelled_write_still_reaches_the_callers_tensor():
    def look(flow):
        with flow.edit():
            respell_writes(flow)
        flow.commit()
        return [value.op for value in flow]

    x = torch.ones(4, 8)
    ops, result = inspect(lambda x: x.sub_(3) * 2, look, x)
    assert "sub" in ops
    assert x.unique().tolist() == [-2] and result.unique().tolist() == [-4]


def test_a_repair_cannot_read_a_tensor_that_was_overwritten():
    def program(x):
        y = x.exp()
        x.zero_()
        return y.log()

    def look(flow):
        before = listing(flow)
        with pytest.raises(CannotRepair, match="overwritten"), flow.edit():
            replace(first(flow, "log"), torch.clone, first(flow, "exp").operand)
        return before == listing(flow)

    assert inspect(program, look)[0]


def test_undoing_an_edit_restores_the_graph():
    def look(flow):
        before = str(flow.graph)
        with flow.edit() as change:
            widen([first(flow, "mean"), first(flow, "sub")])
        changed = str(flow.graph)
        flow.revert(change)
        return before, changed, str(flow.graph)

    (before, changed, after), _ = inspect(lambda x: x - x.mean(), look, torch.randn(8).half())
    assert before == after != changed


def test_regions_that_touch_are_rounded_once():
    def look(flow):
        for op in ("exp", "log"):
            with flow.edit():
                widen([first(flow, op)])
        flow.commit()

    x = torch.tensor([20.0], dtype=torch.float16)
    assert torch.equal(inspect(lambda x: x.exp().log(), look, x)[1], x)
