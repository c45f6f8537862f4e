"""Runs the rules on the graph before autograd, so that gradients follow every repair."""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from fixed_inductor.passes.capture_stage import COPY, FINDINGS
from fixed_inductor.passes.dialects import Forward
from fixed_inductor.passes.review import Review
from fixed_inductor.passes.rewrite import act, rewrite
from fixed_inductor.patterns.core.flow import Flow
from fixed_inductor.patterns.core.out_of_place import respell_writes
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.quant_state_copy import QuantStateCopy


def run(gm: GraphModule, dialect: Forward, review: Review) -> None:
    for module, unread in list(_graphs(gm, ())):
        flow = Flow(module.graph, dialect, unread)
        with flow.edit() as respelling:
            respell_writes(flow)
        if _finish_capture(flow, review) | rewrite(flow, review):
            flow.commit()
            module.recompile()
        else:
            flow.revert(respelling)


def _finish_capture(flow: Flow, review: Review) -> bool:
    """Collects what the capture stage left on the nodes. Only now is it known which copies were needed."""
    copies: dict[object, list[Value]] = defaultdict(list)
    for node in flow.graph.nodes:
        review.findings += node.meta.pop(FINDINGS, ())
        if COPY in node.meta:
            copies[node.meta.pop(COPY)].append(flow.value(node))
    rule = review.policy.find(QuantStateCopy)
    changed = False
    for clones in copies.values():
        if rule is not None:
            changed |= act(rule, clones[0], rule.check_copy(clones), review)
    return changed


def _graphs(gm: GraphModule, unread: Collection[int]) -> Iterator[tuple[GraphModule, Collection[int]]]:
    """`gm` and its subgraphs, each with the positions of the results that nothing reads."""
    yield gm, unread
    references: dict[GraphModule, list[Node]] = defaultdict(list)
    for node in gm.graph.find_nodes(op="get_attr"):
        if isinstance(child := operator.attrgetter(node.target)(gm), GraphModule):
            references[child].append(node)
    for child, nodes in references.items():
        calls = [(call, call.args.index(node)) for node in nodes for call in node.users if node in call.args]
        yield from _graphs(child, _unread_results(child, *calls[0]) if len(calls) == 1 else ())


def _unread_results(child: GraphModule, call: Node, position: int) -> Collection[int]:
    hops = torch.ops.higher_order
    results = child.graph.output_node().args[0]
    if call.target is hops.autograd_function_apply and position == 0:
        results = results[0]  # The rest is what was saved for backward.
    elif call.target.__name__ not in ("tag_activation_checkpoint", "wrap", "invoke_subgraph"):
        return ()
    if not all(user.target is operator.getitem for user in call.users):
        return ()
    read = {user.args[1] for user in call.users if user.users}
    return {index for index in range(len(tree_leaves(results))) if index not in read}
