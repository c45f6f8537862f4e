"""Matching and editing around writes in place, and undoing."""

import pytest
import torch
import torch.nn.functional as F
from harness import cases, first

from fixed_inductor.passes.adapters.dialects import Forward
from fixed_inductor.patterns import CannotRepair, Op, Var, facts, replace, substitute, widen
from fixed_inductor.patterns.edits.functionalize import functionalize
from fixed_inductor.patterns.graph.flow import Flow
from fixed_inductor.patterns.listing import listing
from fixed_inductor.patterns.rules.fp16_overflow.contraction import Contraction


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
            functionalize(flow)
        flow.commit()
        return SOFTPLUS.match(first(flow, "log")) is not None

    x = torch.randn(4, 8)
    matched, result = inspect(program, look, x)
    assert matched == matches
    torch.testing.assert_close(result, program(x), rtol=0, atol=0)


def test_a_respelled_write_still_reaches_the_callers_tensor():
    def look(flow):
        with flow.edit():
            functionalize(flow)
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


def test_an_edit_outdates_the_facts_below_it_and_undoing_brings_them_back():
    def look(flow):
        last = first(flow, "mul")
        ranges = [facts.range(last)]
        with flow.edit() as change:
            replace(first(flow, "sigmoid"), torch.tanh, first(flow, "input"))
        ranges.append(facts.range(last))
        flow.revert(change)
        return [*ranges, facts.range(last)]

    assert inspect(lambda x: (x.sigmoid() + 1) * 2, look)[0] == [(2, 4), (0, 4), (2, 4)]


def test_widening_keeps_a_later_write():
    def program(x):
        y = x - x.mean()
        y[0] = 0
        return y.float()

    def look(flow):
        with flow.edit():
            widen([first(flow, "mean"), first(flow, "sub")])
        flow.commit()

    assert inspect(program, look, torch.tensor([5.0, 1.0]).half())[1].tolist() == [0, -2]


def test_a_result_never_comes_to_share_an_inputs_memory():
    def look(flow):
        with flow.edit():
            substitute(first(flow, "mul"), first(flow, "input"))
        flow.commit()

    x = torch.ones(2)
    assert inspect(lambda x: x * 1, look, x)[1].data_ptr() != x.data_ptr()


PRODUCTS = {
    "broadcast batch": lambda x: x[:, None] @ x[0].mT,
    "batch of one": lambda x: x[:1] @ x.mT,
    "vector first": lambda x: x[0, 0] @ x.mT,
    "vector last": lambda x: x @ x[0, 0],
    "two vectors": lambda x: torch.dot(x[0, 0], x[1, 1]),
    "linear": lambda x: F.linear(x, x[0]),
    "reordered einsum": lambda x: torch.einsum("bid,bjd->jbi", x, x[:, :2]),
    "implicit einsum": lambda x: torch.einsum("...d,kd", x, x[0]),
    "two contractions": lambda x: torch.einsum("aid,bid->ab", x, x),
}


@cases(PRODUCTS)
def test_a_scaled_product_is_the_product_scaled(program):
    def look(flow):
        with flow.edit():
            substitute(first(flow, "matmul"), Contraction.of(first(flow, "matmul")).scaled(0.25))
        flow.commit()

    x = torch.randint(-3, 4, (2, 3, 4)).float().requires_grad_()
    got, want = inspect(program, look, x)[1], program(x) / 4
    assert torch.equal(got, want)
    assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (got, want)))
