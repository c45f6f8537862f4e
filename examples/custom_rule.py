"""A rule of your own, outside the package, with a snapshot test of its graph diff.

After a change to the rule, `EXPECTTEST_ACCEPT=1 python examples/custom_rule.py` rewrites the snapshot.
"""

import torch
from expecttest import assert_expected_inline
from torch import Tensor

from fixed_inductor import FixedInductor
from fixed_inductor.patterns import Defect, Facts, LeftAlone, Match, Op, Repair, Rule, Var, Verdict, ops, replace


class ExpMinusOne(Rule):
    """`exp(x) - 1` cancels to 0 for small `x`."""

    name = "exp-minus-one"
    advice = "use torch.expm1"
    pattern = Op(ops.EXP, Var("x"), direct=True) - 1  # It also matches `-1 + exp(x)`, and looks through casts.

    def judge(self, match: Match, facts: Facts) -> Verdict:
        if facts.range(match["x"]).absolute().low >= 1:
            return LeftAlone("x is never small")
        repair = Repair("expm1 takes its place", lambda: replace(match.root, torch.expm1, match["x"]))
        return Defect(match.root, "the difference exp(x) - 1 loses the digits of a small x", repair)


def growth(rate: Tensor) -> Tensor:
    return rate.exp() - 1


def main() -> None:
    backend = FixedInductor(extra_rules=[ExpMinusOne()])
    rate = torch.tensor([1e-10])
    print(f"eager: {growth(rate).item():.3g}")
    print(f"fixed-inductor: {torch.compile(growth, backend=backend)(rate).item():.3g}")

    [finding] = backend.findings
    assert_expected_inline(
        finding.diff,
        """\
-%0: f32[1] = exp(rate)
-%1: f32[1] = sub(%0, 1)
+%2: f32[1] = expm1(rate)""",
    )


if __name__ == "__main__":
    main()
