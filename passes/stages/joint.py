"""Runs the rules on the ATen joint graph, for the code that the forward stage could not see into."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fixed_inductor import lowering
from fixed_inductor.passes.adapters.dialects import Joint, argument_of, is_wrapped, real_tensors
from fixed_inductor.passes.adapters.inductor import trace_joint
from fixed_inductor.passes.driver import Driver
from fixed_inductor.passes.review import Review
from fixed_inductor.passes.stages import graphs, kernel
from fixed_inductor.patterns.analysis.paths import within_layer
from fixed_inductor.patterns.analysis.stored import stored
from fixed_inductor.patterns.edits.functionalize import has_pure_spelling
from fixed_inductor.patterns.graph.calls import spelling_of
from fixed_inductor.patterns.graph.writes import written
from fixed_inductor.patterns.location import Location, user_frames
from fixed_inductor.patterns.value import Value
from fixed_inductor.patterns.verdicts import Defect, Verdict

#: Ours, which hide nothing that the forward stage has not seen.
_PLAIN_NAMES = "with_gradient pin_layout scaled_bmm wide_bmm snapshot firm_cast floored_difference open_gate close_gate"
_PLAIN = {f"fixed_inductor::{name}" for name in _PLAIN_NAMES.split()}


class JointStage:
    """The joint stage of one Dynamo graph. It has work only if `lines` is not empty."""

    def __init__(self, gm: GraphModule, forward: Review) -> None:
        self.review = Review(forward.policy)
        #: The user has been told that these stay as they are.
        self.unrepaired = sorted({(x.rule, x.filename, x.lineno) for x in forward.findings if not x.fixed})
        self.has_run = self._has_run_alone = False
        #: Only matches on these lines count. The forward stage has judged the others, with more to go on.
        self.lines = _lines(hidden := _hidden_nodes(gm))
        self._foreign = _lines(node for node in hidden if node.op.startswith("call") and _is_foreign(node))
        if self.lines:  # Cached code may call an op that this stage inserted in another process.
            for module in pkgutil.iter_modules(lowering.__path__):
                importlib.import_module(f"{lowering.__name__}.{module.name}")
        placeholders = gm.graph.find_nodes(op="placeholder")
        self.inputs = [argument_of(node) for node in placeholders if self.lines]
        self._is_dynamic = any(isinstance(node.meta.get("example_value"), torch.SymInt) for node in placeholders)

    @property
    def has_read_data(self) -> bool:
        """Whether its verdicts may rest on what no cache key holds: a sample, or the value of a dynamic size."""
        return self.has_run and (self._is_dynamic or bool(self.review.samples))

    def __call__(self, graph: Graph) -> None:
        self.has_run = True
        review = Review(self.review.policy) if self._has_run_alone else self.review  # It finds the same again.
        if not self.lines or (flow := graphs.read(graph, Joint(graph, self.inputs), review)) is None:
            return
        checks = [(rule, ops, partial(self._judge_new, rule.name, ask)) for rule, ops, ask in graphs.checks(review)]
        with real_tensors():
            Driver(review).run(flow, checks)
        flow.commit()
        if graph.owning_module is not None:
            with real_tensors():
                kernel.run(graph.owning_module, review)
        graphs.note_opaque_ops(flow, review)

    def run_alone(self, gm: GraphModule, example_inputs: Sequence[Any]) -> None:
        """Traces the joint graph and runs on it, with no code generation."""
        trace_joint(gm, example_inputs, self)
        self._has_run_alone = True

    def _judge_new(self, rule: str, ask: Callable[[Value], Verdict], value: Value) -> Verdict:
        verdict = self._judge_hidden(ask, value)
        at = verdict.at.frames[0] if isinstance(verdict, Defect) else None
        return None if at and (rule, at.filename, at.lineno) in self.unrepaired else verdict

    def _judge_hidden(self, ask: Callable[[Value], Verdict], value: Value) -> Verdict:
        """The decomposition of a custom op may also hold the first half of a match."""
        if value.frames[0] in self.lines:
            return ask(value)
        verdict = ask(value) if self._foreign and _is_behind(value, self._foreign) else None
        parts = (verdict.at, *verdict.involves) if isinstance(verdict, Defect) else ()
        return verdict if any(not self._foreign.isdisjoint(part.frames[:1]) for part in parts) else None


@stored
def _is_behind(value: Value, lines: frozenset[Location]) -> bool:
    is_on_a_line = not lines.isdisjoint(value.frames[:1])
    return is_on_a_line or (within_layer(value) and any(_is_behind(operand, lines) for operand in value.operands))


def _lines(nodes: Iterable[Node]) -> frozenset[Location]:
    return frozenset(user_frames(node.stack_trace)[0] for node in nodes if node.stack_trace)


def _hidden_nodes(gm: GraphModule) -> list[Node]:
    hidden: list[Node] = []
    for module in gm.modules():
        if not isinstance(module, GraphModule):
            continue
        # What an op does to a wrapper subclass, or under `vmap`, shows only in the joint graph.
        wrapped = (node for node in module.graph.nodes if is_wrapped(node.meta.get("example_value")))
        reads_wrapper = {user for node in wrapped for user in node.users}
        for node in module.graph.nodes:
            if node.target is torch.ops.higher_order.autograd_function_apply:  # It saves values for its backward.
                hidden += getattr(module, node.args[1].target).graph.nodes
            elif node.op.startswith("call") and (node in reads_wrapper or _is_foreign(node) or _writes_input(node)):
                hidden.append(node)
    return hidden


def _writes_input(node: Node) -> bool:
    """Arithmetic in place on an input, which the forward stage has no pure spelling for."""
    return any(target.op == "placeholder" for target in written(node)) and has_pure_spelling(node)


def _is_foreign(node: Node) -> bool:
    """A custom op, or a function that Dynamo put in the graph without tracing it."""
    spelling = spelling_of(node.target)
    return ("::" in spelling or "." in spelling) and spelling not in _PLAIN
