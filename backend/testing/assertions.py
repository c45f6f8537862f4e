"""What must hold of a defective program, and of a look-alike."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fixed_inductor.patterns import Rule, builtin_rules
from fixed_inductor.testing.contract import Contract, baselines
from fixed_inductor.testing.running import Program, assert_no_rule_failed, compiled, evaluate, in_float64, is_close
from fixed_inductor.testing.spy import Spy


def assert_repaired(
    rule: str | Rule,
    defective: Program,
    *inputs: Any,
    exact: Program,
    rtol: float,
    atol: float = 0.0,
    mended: Program | None = None,
    decode: Callable[..., Any] | None = None,
    codegen: bool = True,
    **settings: Any,
) -> Spy:
    """The rule alone fires and repairs, and values and gradients match `exact` on the inputs in float64.

    The same compiled program then has to keep the contract, as in `assert_keeps_contract`.

    Args:
        rule: The name of a built-in rule, or a rule of your own.
        rtol, atol: A tolerance that the defect fails in eager mode.
        mended: The program mended by hand, which must be left alone.
        decode: Maps the results to what is compared, such as FP8 codes and a scale to their product.
        codegen: If false, the repaired graph runs eagerly, which takes a tenth of the time.
        settings: For `torch.compile`.
    """
    name, extra = (rule, []) if isinstance(rule, str) else (rule.name, [rule])
    decoded = decode or (lambda *results: results)
    want = evaluate(exact, in_float64(inputs))
    try:
        eager = evaluate(defective, inputs)
    except RuntimeError:
        eager = None  # Some defects raise in eager mode, and are silent only when compiled.
    if eager is not None and is_close(tree_leaves(decoded(*eager)), want, rtol, atol):
        raise AssertionError("the defective program is within the tolerance too, so this shows nothing")

    spy = Spy(codegen, extra_rules=extra)
    ours = compiled(defective, spy, **settings)
    got = evaluate(ours, inputs)
    assert_no_rule_failed(spy)
    _expect({(finding.rule, finding.fixed) for finding in spy.findings}, {(name, True)}, spy)
    if spy.second_pass:
        raise AssertionError(f"a second pass repairs again: {spy.second_pass}")
    acts_during_capture = any(each.name == name and each.subscribes for each in (*builtin_rules(), *extra))
    if eager is not None and not acts_during_capture and [x.dtype for x in got] != [x.dtype for x in eager]:
        raise AssertionError(f"the dtypes are {[x.dtype for x in got]}, and were {[x.dtype for x in eager]}")
    for a, b in zip(tree_leaves(decoded(*got)), want, strict=True):
        torch.testing.assert_close(a.double(), b.double(), rtol=rtol, atol=atol)

    def widened(*inputs: Any) -> Any:
        return exact(*tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs))

    meaning = {} if exact is defective else {"meant": exact, "exact": widened}
    stock = [defective] * codegen + baselines(defective, codegen, **settings)  # Most calls are fine by eager mode.
    Contract(defective, ours, stock, decode=decode, **meaning).check([inputs], settings.get("dynamic"))
    assert_no_rule_failed(spy)
    if mended is not None:
        assert_left_alone(mended, *inputs, extra_rules=extra)
    return spy


def assert_left_alone(
    program: Program, *inputs: Any, reported: str | None = None, extra_rules: Iterable[Rule] = (), **settings: Any
) -> Spy:
    """The graph reaches Inductor untouched. There is no finding, or just a report from the rule named `reported`."""
    spy = Spy(codegen=False, extra_rules=extra_rules)
    got = evaluate(program, inputs, spy, **settings)
    _expect(
        {(finding.rule, finding.fixed) for finding in spy.findings}, {(reported, False)} if reported else set(), spy
    )
    if spy.before != spy.after:
        raise AssertionError("\n".join(["the graph has changed", "# before", *spy.before, "# after", *spy.after]))
    for a, b in zip(got, evaluate(program, inputs), strict=True):
        if a.dtype != b.dtype:
            raise AssertionError(f"a result is {a.dtype}, and {b.dtype} in eager mode")
        torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=0, equal_nan=True)
    return spy


def snapshot(program: Program, *inputs: Any, extra_rules: Iterable[Rule] = ()) -> str:
    """The graph that stock Inductor is given, and the one that it is given by this backend."""
    stock = Spy(codegen=False, ignore=[rule.name for rule in builtin_rules()])
    spy = Spy(codegen=False, extra_rules=extra_rules)
    evaluate(program, inputs, stock, fullgraph=False)
    evaluate(program, inputs, spy)
    return "\n".join(["# before", *stock.after, "# after", *spy.after])


def _expect(found: set[tuple[str, bool]], wanted: set[tuple[str, bool]], spy: Spy) -> None:
    if found != wanted:
        raise AssertionError(f"expected the rules and repairs {wanted or 'none'}, and found {spy.findings}")
