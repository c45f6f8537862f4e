"""Runs the rules on the ATen joint graph, for the code that the forward stage could not see into."""

import contextlib
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Graph, GraphModule, Node

from fixed_inductor.passes import coverage, kernel_stage
from fixed_inductor.passes.dialects import Forward, Joint
from fixed_inductor.passes.review import Policy, Review
from fixed_inductor.passes.rewrite import rewrite
from fixed_inductor.patterns.core.flow import Flow
from fixed_inductor.patterns.core.location import Location, user_frames
from fixed_inductor.patterns.core.out_of_place import has_pure_spelling
from fixed_inductor.patterns.core.vocabulary import spelling_of
from fixed_inductor.patterns.core.writes import written


class JointStage:
    """The joint stage of one Dynamo graph. It has work only if `lines` is not empty."""

    def __init__(self, gm: GraphModule, dialect: Forward, policy: Policy) -> None:
        self.review = Review(policy)
        self.has_run = self.has_changed = False
        #: Only matches on these lines count. The forward stage has judged the others, with more to go on.
        self.lines = _hidden_lines(gm, dialect)
        arguments = (node.meta.get("grapharg") for node in gm.graph.find_nodes(op="placeholder"))
        self.inputs = [argument and (argument.source.name, argument.example) for argument in arguments if self.lines]

    def __call__(self, graph: Graph) -> None:
        self.has_run = True
        if not self.lines:
            return
        flow = Flow(graph, Joint(graph, self.inputs))
        self.has_changed |= rewrite(flow, self.review, lambda value: value.frames[0] in self.lines)
        flow.commit()
        if graph.owning_module is not None:
            known = len(self.review.findings)
            kernel_stage.run(graph.owning_module, self.review)
            self.has_changed |= any(finding.fixed for finding in self.review.findings[known:])
        coverage.note_opaque_ops(flow, self.review)

    def run_alone(self, gm: GraphModule, example_inputs: Sequence[Any]) -> None:
        """Traces the joint graph and runs on it, with no code generation."""

        def finish(joint: GraphModule, *args: Any, **kwargs: Any) -> NoReturn:
            for module in joint.modules():
                if isinstance(module, GraphModule):
                    self(module.graph)
            raise _Finished

        trace = aot_autograd(fw_compiler=finish, partition_fn=finish, decompositions=select_decomp_table())
        with contextlib.suppress(_Finished), torch._functorch.config.patch(enable_autograd_cache=False):
            trace(gm, example_inputs)


class _Finished(Exception):
    pass


def _hidden_lines(gm: GraphModule, dialect: Forward) -> set[Location]:
    hidden: list[Node] = []
    for module in gm.modules():
        if not isinstance(module, GraphModule):
            continue
        for node in module.graph.nodes:
            if node.target is torch.ops.higher_order.autograd_function_apply:  # It saves values for its backward.
                hidden += module.get_submodule(node.args[1].target).graph.nodes
            elif node.op.startswith("call") and (dialect.disguise(node) or _is_foreign(node) or _writes_input(node)):
                hidden.append(node)
    return {user_frames(node.meta.get("stack_trace"))[0] for node in hidden if "stack_trace" in node.meta}


def _writes_input(node: Node) -> bool:
    """Arithmetic in place on an input, which the forward stage has no pure spelling for."""
    return has_pure_spelling(node) and any(target.op == "placeholder" for target in written(node))


def _is_foreign(node: Node) -> bool:
    """A custom op, or a function that Dynamo put in the graph without tracing it."""
    spelling = spelling_of(node.target)
    return "::" in spelling or "." in spelling
