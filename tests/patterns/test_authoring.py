"""What the author of a rule is given."""

import logging

import pytest
import torch
from harness import cases, flow_of, result_of

from fixed_inductor import DefectWarning, FixedInductor
from fixed_inductor.patterns import Defect, LeftAlone, Op, Repair, Rule, Var, ops, replace
from fixed_inductor.testing import assert_left_alone, assert_repaired, snapshot
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy


class SqrtOfSquare(Rule):
    name, advice = "sqrt-of-square", "use abs"
    pattern = Op(ops.SQRT, Op(ops.POW, Var("x"), 2, direct=True))

    def judge(self, match, facts):
        if facts.range(match["x"]).magnitude < 1e19:
            return LeftAlone("the square fits")
        repair = Repair("it is computed as abs", lambda: replace(match.root, torch.abs, match["x"]))
        return Defect(match.root, "a square is taken only to take its root", repair)


def root(x):
    return x.square().sqrt()


def test_the_checks_take_a_rule_of_ones_own():
    x = torch.tensor([-1e30, 2.0], requires_grad=True)
    assert_repaired(SqrtOfSquare(), root, x, exact=root, mended=lambda x: x.abs(), rtol=1e-7)
    assert snapshot(root, x, extra_rules=[SqrtOfSquare()]).endswith("%0: f32[2] = abs(x)\nreturn %0")
    with pytest.raises(AssertionError, match="sqrt-of-square"):
        assert_left_alone(root, x, extra_rules=[SqrtOfSquare()])
    with pytest.raises(AssertionError, match="within the tolerance too"):
        assert_repaired(SqrtOfSquare(), root, torch.ones(2), exact=root, rtol=1e-7)


def test_a_near_miss_says_why_at_debug():
    logger, said = logging.getLogger("fixed_inductor"), []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        assert_left_alone(lambda x: root(x.tanh()), torch.ones(2), extra_rules=[SqrtOfSquare()])
    finally:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(handler)
    assert f"{__file__}:{root.__code__.co_firstlineno + 1}: sqrt-of-square: left alone: the square fits" in said


MISTAKES = {
    "a typing error": ({"anchors": ("sigmod",)}, "no op 'sigmod'; did you mean 'sigmoid'"),
    "a spelling": ({"anchors": ("relu",)}, "'relu' is a spelling of the op 'clamp'"),
    "inside a pattern": ({"pattern": Op("log", Op("softmx"))}, "did you mean 'softmax'"),
    "a missing comma": ({"anchors": "log"}, "anchors is a string"),
}


@cases(MISTAKES, "members, message")
def test_a_wrong_op_name_gives_a_warning(members, message):
    with pytest.warns(DefectWarning, match=message):
        FixedInductor(extra_rules=[type("Typo", (Rule,), {"name": "typo", "advice": "none", **members})()])


@pytest.mark.filterwarnings("error")
def test_an_op_outside_the_table_is_no_mistake():
    members = {"name": "rare", "advice": "none", "anchors": ("erfinv", "mylib::quantize", "add_")}
    assert type("Rare", (Rule,), members)().mistakes == []


READINGS = {
    "a listed option": (lambda x: x.sum(0, keepdim=True), "sum"),
    "an unlisted option": (lambda x: x.round(decimals=1), "opaque round"),
    "another op by one letter": (lambda x: x.nansum(), "nansum"),
    "alpha by position": (lambda x: torch.ops.aten.rsub.Scalar(x, 1, 0.5), "scaled_sub"),
    "an alpha of -1": (lambda x: x.add(x, alpha=-1), "sub"),
    "in place": (lambda x: x.clone().exp_(), "exp_"),
}


@cases(READINGS, "program, op")
def test_how_a_call_is_read(program, op):
    assert result_of(flow_of(program, torch.ones(2))).op == op


def test_a_finding_has_its_parts_and_counts_its_layers():
    class Block(torch.nn.Module):
        def forward(self, x):
            return x.sigmoid().log() + (-x).sigmoid().log()

    model, spy = torch.nn.Sequential(Block(), Block(), Block()), Spy(codegen=False)
    evaluate(lambda x: model(x), [torch.ones(2)], spy)
    (finding,) = spy.findings
    assert finding.layers == 3
    assert finding.outcome == "Repaired: the stable form takes its place."
    assert finding.message == f"{finding.problem}\n{finding.outcome}\n{finding.advice}"
