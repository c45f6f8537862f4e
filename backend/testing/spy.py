"""A backend that keeps what it was given and what it made of that."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fixed_inductor.backend import FixedInductor
from fixed_inductor.passes.adapters.dialects import Forward
from fixed_inductor.passes.pipeline import Pipeline
from fixed_inductor.passes.review import Finding, Review
from fixed_inductor.passes.stages import forward
from fixed_inductor.passes.stages.joint import JointStage
from fixed_inductor.patterns import builtin_rules
from fixed_inductor.patterns.graph.flow import Flow
from fixed_inductor.patterns.listing import listing


class Spy(FixedInductor):
    """Keeps the graphs before and after the forward stage, and what a second pass repairs in the latter.

    Every rule may repair, unless `opt_in` is given. Without `codegen` the repaired graph runs eagerly, which is quick,
    and leaves out the joint stage's repairs.
    """

    def __init__(self, codegen: bool = True, **settings: Any) -> None:
        settings["extra_rules"] = extra = list(settings.get("extra_rules", ()))
        super().__init__(**{"opt_in": [rule.name for rule in (*builtin_rules(), *extra) if rule.opt_in], **settings})
        self.codegen = codegen
        self.before: list[str] = []
        self.after: list[str] = []
        self.second_pass: list[Finding] = []
        self._pipeline = _Observed(self)

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        if self.codegen:
            return super().__call__(gm, example_inputs, **settings)
        return self._pipeline.analyse(gm, example_inputs)


class _Observed(Pipeline):
    def __init__(self, spy: Spy) -> None:
        super().__init__(spy._pipeline.policy, spy._publish)
        self._spy = spy

    def _before_autograd(self, gm: GraphModule) -> JointStage:
        self._spy.before.append(_listing(gm))
        stage = super()._before_autograd(gm)
        self._spy.after.append(_listing(gm))
        forward.run(gm, Forward(gm.graph), again := Review(self.policy))
        self._spy.second_pass += [finding for finding in again.findings if finding.fixed]
        return stage


def _listing(gm: GraphModule) -> str:
    return listing(Flow(gm.graph, Forward(gm.graph)))
