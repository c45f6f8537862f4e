"""The checks that every rule goes through."""

import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fixed_inductor import DefectWarning, FixedInductor
from fixed_inductor.passes import forward_stage
from fixed_inductor.passes.dialects import Forward
from fixed_inductor.passes.review import Review
from fixed_inductor.patterns import builtin_rules
from fixed_inductor.patterns.core.flow import Flow
from fixed_inductor.patterns.core.listing import listing

OPT_IN = [rule.name for rule in builtin_rules() if rule.opt_in]


class Spy(FixedInductor):
    """Keeps the graphs before and after the forward stage, and what a second pass finds in the latter.

    Without `codegen` the repaired graph runs eagerly, which is quick, and leaves out the joint stage's repairs.
    """

    def __init__(self, codegen=True, **settings):
        super().__init__(**{"opt_in": OPT_IN, **settings})
        self.codegen, self.before, self.after, self.second_pass = codegen, [], [], []

    def __call__(self, gm, example_inputs, **settings):
        self.before.append(_listing(gm))
        before_autograd = self._pipeline._before_autograd

        def observed(graph_module):
            stage = before_autograd(graph_module)
            self.after.append(_listing(graph_module))
            again = Review(self._pipeline.policy)
            forward_stage.run(graph_module, Forward(graph_module.graph), again)
            self.second_pass += [finding for finding in again.findings if finding.fixed]
            return stage

        self._pipeline._before_autograd = observed
        try:
            if self.codegen:
                return super().__call__(gm, example_inputs, **settings)
            return self._pipeline.analyse(gm, example_inputs)
        finally:
            del self._pipeline._before_autograd


def _listing(gm):
    return listing(Flow(gm.graph, Forward(gm.graph)))


def evaluate(fn, inputs, backend=None, **compile_settings):
    """`fn`'s results on a copy of `inputs`, then the gradients of those inputs that require one."""
    inputs = tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), inputs)
    if backend is not None:
        torch.compiler.reset()
        fn = torch.compile(fn, backend=backend, **{"fullgraph": True, **compile_settings})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DefectWarning)
        results = [x for x in tree_leaves(fn(*inputs)) if isinstance(x, torch.Tensor)]
    leaves = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor) and x.requires_grad]
    tracked = [x for x in results if x.requires_grad]
    gradients = [torch.zeros_like(x) for x in leaves]
    if leaves and tracked:
        gradients = torch.autograd.grad(tracked, leaves, [_upstream(x) for x in tracked], materialize_grads=True)
    assert not [gap for gap in getattr(backend, "not_analysed", ()) if gap.kind == "rule failure"], backend.not_analysed
    return [x.detach() for x in (*results, *gradients)]


def _upstream(result):
    """Uneven, so that a wrong gradient cannot cancel, and exact in every floating-point dtype."""
    return (torch.arange(result.numel(), device=result.device) % 3 + 1).div(4).view(result.shape).to(result.dtype)


def in_float64(inputs):
    def widen(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    return tree_map_only(torch.Tensor, widen, inputs)


def is_close(got, want, rtol, atol):
    pairs = zip(got, want, strict=True)
    return all(a.shape == b.shape and torch.allclose(a.double(), b.double(), rtol, atol) for a, b in pairs)


def assert_repaired(
    rule, defective, *inputs, exact, rtol, atol=0.0, mended=None, decode=None, codegen=True, **settings
):
    """The rule alone fires and repairs, and values and gradients match `exact` on the inputs in float64.

    The tolerance must be one that the defect fails in eager mode. `decode` maps the program's results to what is
    compared, such as FP8 codes and a scale to their product. `settings` go to `torch.compile`.
    """
    decode = decode or (lambda *results: results)
    want = evaluate(exact, in_float64(inputs))
    try:
        eager = evaluate(defective, inputs)
    except RuntimeError:
        eager = None  # Some defects raise in eager mode, and are silent only when compiled.
    assert eager is None or not is_close(tree_leaves(decode(*eager)), want, rtol, atol), "the defect passes too"

    spy = Spy(codegen)
    got = evaluate(defective, inputs, spy, **settings)
    assert {(finding.rule, finding.fixed) for finding in spy.findings} == {(rule, True)}, spy.findings
    assert not spy.second_pass
    if eager is not None and rule != "embedding-recast":
        assert [x.dtype for x in got] == [x.dtype for x in eager]
    for a, b in zip(tree_leaves(decode(*got)), want, strict=True):
        torch.testing.assert_close(a.double(), b.double(), rtol=rtol, atol=atol)
    if mended is not None:
        assert_left_alone(mended, *inputs)
    return spy


def assert_left_alone(fn, *inputs, reported=None, **settings):
    """The graph reaches Inductor untouched. There is no finding, or just a report from the rule `reported`."""
    spy = Spy(codegen=False)
    got = evaluate(fn, inputs, spy, **settings)
    assert {(f.rule, f.fixed) for f in spy.findings} == ({(reported, False)} if reported else set()), spy.findings
    assert spy.before == spy.after
    for a, b in zip(got, evaluate(fn, inputs), strict=True):
        assert a.dtype == b.dtype
        torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=0, equal_nan=True)
    return spy


def snapshot(fn, *inputs):
    """The graph that stock Inductor is given, and the one that it is given by this backend."""
    stock, spy = Spy(codegen=False, ignore=[rule.name for rule in builtin_rules()]), Spy(codegen=False)
    evaluate(fn, inputs, stock, fullgraph=False)
    evaluate(fn, inputs, spy)
    return "\n".join(["# before", *stock.after, "# after", *spy.after])


def cases(table, names="program"):
    """Parametrizes a test by a dict's values, with its keys as ids."""
    return pytest.mark.parametrize(names, table.values(), ids=table)
