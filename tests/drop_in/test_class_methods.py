"""An `autograd.Function` with class methods, which Dynamo does not trace, is traced only for a repair's sake."""

import pytest
import torch
from programs import CENTRED, ROW, rules_fixed

from fixed_inductor.testing.running import compiled
from fixed_inductor.testing.spy import Spy

pytestmark = pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")


class Centre(torch.autograd.Function):
    @classmethod
    def forward(cls, ctx, x):
        return x * 1

    @classmethod
    def backward(cls, ctx, grad):
        return cls.scale(grad - cls.mean(grad))

    @classmethod
    def mean(cls, grad):
        return grad.mean(-1, keepdim=True)

    @classmethod
    def scale(cls, grad):
        return grad


class Doubled(Centre):
    @classmethod
    def scale(cls, grad):
        return 2 * grad


class Branching(Centre):
    @classmethod
    def mean(cls, grad):
        return grad.mean(-1, keepdim=True) if grad.any() else 0


class Scaled(Centre):
    factor = 2

    @classmethod
    def scale(cls, grad):
        return cls.factor * grad


class Sparing(Centre):
    @classmethod
    def forward(cls, ctx, x):
        ctx.set_materialize_grads(False)
        return x * 1, x * 2

    @classmethod
    def backward(cls, ctx, grad, unused):
        return grad - cls.mean(grad) if unused is None else grad - cls.mean(grad) + 1


class WithContext(Centre):
    @classmethod
    def forward(cls, x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


def program(function):
    def run(x):
        result = function.apply(x + 1)
        return (result[0] if isinstance(result, tuple) else result) * 1

    return run


def gradient(run, upstream=ROW):
    x = torch.zeros_like(upstream, requires_grad=True)
    return torch.autograd.grad(run(x), x, upstream)[0]


@pytest.mark.parametrize("function", [Centre, Doubled])
def test_a_defective_backward_is_repaired(function):
    spy = Spy(codegen=False)
    assert torch.equal(gradient(compiled(program(function), spy)), function.scale(CENTRED))
    assert rules_fixed(spy) == ["premature-downcast"] and not spy.not_analysed


def test_a_method_that_is_replaced_is_traced_again(monkeypatch):
    gradient(run := compiled(program(Doubled), Spy(codegen=False)))
    monkeypatch.setattr(Doubled, "backward", classmethod(lambda cls, ctx, grad: 4 * (grad - cls.mean(grad))))
    assert torch.equal(gradient(run), 4 * CENTRED)


def test_a_helper_that_is_replaced_is_traced_again(monkeypatch):
    gradient(run := compiled(program(Doubled), Spy(codegen=False)))
    monkeypatch.setattr(Doubled, "scale", classmethod(lambda cls, grad: 4 * grad))
    assert torch.equal(gradient(run), 4 * CENTRED)


UNTRACED = {
    "healthy": (Centre, torch.float32, "fix", [], "make them static methods"),
    "only reported": (Centre, torch.bfloat16, "report", ["premature-downcast"], "make them static methods"),
    "untraceable": (Branching, torch.bfloat16, "fix", [], "its backward was not analysed"),
    "data in the class": (Scaled, torch.bfloat16, "fix", [], "its backward was not analysed"),
    "gradients that are None": (Sparing, torch.bfloat16, "fix", [], "its backward was not analysed"),
    "a separate context": (WithContext, torch.bfloat16, "fix", [], "its backward was not analysed"),
}


@pytest.mark.parametrize("function, dtype, action, reported, reason", UNTRACED.values(), ids=UNTRACED)
def test_with_no_repair_the_graphs_are_dynamos_own(function, dtype, action, reported, reason):
    stock, ours = [], []

    class Recording(Spy):
        def __call__(self, gm, example_inputs):
            ours.append(gm.code)
            return super().__call__(gm, example_inputs)

    def record(gm, example_inputs):
        stock.append(gm.code)
        return gm.forward

    spy = Recording(codegen=False, action=action)
    got, want = (gradient(compiled(program(function), x, fullgraph=False), ROW.to(dtype)) for x in (spy, record))
    assert ours == stock and torch.equal(got, want)
    assert [(finding.rule, finding.fixed) for finding in spy.findings] == [(rule, False) for rule in reported]
    # In torch 2.16, `set_materialize_grads` is a graph break of its own.
    gaps = [gap for gap in spy.not_analysed if not (function is Sparing and "unmodeled" in gap.reason)]
    assert gaps and all("class methods of" in gap.reason and reason in gap.reason for gap in gaps)


def test_another_backend_still_breaks_the_graph():
    Spy()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        gradient(compiled(program(Centre), "eager"))
