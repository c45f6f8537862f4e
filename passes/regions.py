"""Cuts the code of one defect out of a graph, as it was before its repair and as it is after, to be measured."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.constants import limits
from fixed_inductor.patterns.graph.flow import Change, Flow
from fixed_inductor.patterns.graph.node_value import NodeValue
from fixed_inductor.patterns.ops import Trait
from fixed_inductor.patterns.rule import Rule
from fixed_inductor.patterns.value import Value

#: Two parts of a match that are further apart than this many ops are measured as if nothing joined them.
_MAX_GAP = 8

Code = Callable[..., Sequence[Any]]
Bounds = tuple[float, float]


@dataclass(frozen=True)
class Region:
    """Functions of the same tensors. `before` and `after` have matching results."""

    #: The rule, file and line of the finding.
    key: tuple[str, str, int]
    before: Code
    #: None if there is no repair.
    after: Code | None
    #: Gives the values that fail when they become too large or too small. Each has its bounds, which are on
    #: its magnitude if it fails when small.
    endangered: Code | None = None
    bounds: Sequence[Bounds] = ()
    fails_when: str | None = None


@dataclass(frozen=True)
class Probe:
    """A region, and the place in the graph where its inputs can be had."""

    region: Region
    #: Each with the first node of the region that reads it.
    inputs: dict[Node, Node]
    #: The node after the region.
    end: Node

    def plant(self, flow: Flow, examine: Callable[..., None]) -> None:
        """Makes the graph call `examine(region, *inputs)`. No rule may run on it afterwards."""
        region, graph = self.region, flow.graph

        def probe(*inputs: Any) -> None:
            examine(region, *inputs)

        if any(node._erased for node in (*self.inputs, *self.inputs.values(), self.end)):
            return  # Its repair was undone.
        arguments = []
        for node, reader in self.inputs.items():
            with graph.inserting_before(reader):
                arguments.append(graph.call_method("clone", (node,)) if flow.writers_of(node) else node)
        with graph.inserting_before(self.end):
            graph.call_function(probe, tuple(arguments))


def cut(rule: Rule, at: Value, involved: Iterable[Value], change: Change | None) -> Probe | None:
    """Call it just after `change`. It gives None for a kernel or an unfinished graph, or with nothing to compare."""
    if not isinstance(at, NodeValue) or not at.flow.graph.find_nodes(op="output"):
        return None
    flow, edit = at.flow, _Edit(change or Change())
    matched = {x.node for x in involved if isinstance(x, NodeValue) and x.node.op.startswith("call")}
    inside = edit.joined(matched | (edit.added ^ edit.removed) | edit.adjusted)
    if not (results := edit.results(inside)):
        return None
    inputs: dict[Node, Node] = {}
    for node in sorted(inside):
        inputs |= {source: node for source in edit.sources(node) if source not in inside and source not in inputs}
    passed_on = [node for pair in results for node in pair if node not in inside]
    end = max([*inside, *passed_on]).next
    inputs = dict.fromkeys(passed_on, end) | inputs

    def code(outputs: Iterable[Node], *, is_before: bool) -> Code:
        graph = Graph()
        copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
        for node in sorted(inside - (edit.added if is_before else edit.removed)):
            arguments: Any = edit.old_arguments(node) if is_before else (node.args, node.kwargs)
            copies[node] = graph.create_node(node.op, node.target, *map_arg(arguments, copies.__getitem__))
        graph.output([copies[node] for node in outputs])
        return GraphModule({}, graph).forward

    old = [flow.value(node) for node in sorted(inside - edit.added)]
    watched = {x: bounds for x, bounds in _endangered(rule, at, old, edit) if x in inside or x in inputs}
    region = Region(
        (rule.name, at.frames[0].filename, at.frames[0].lineno),
        code((old for old, _ in results), is_before=True),
        code((new for _, new in results), is_before=False) if change else None,
        code(watched, is_before=True) if watched else None,
        list(watched.values()),
        rule.fails_when,
    )
    return Probe(region, inputs, end)


def skipped_cast(key: tuple[str, str, int], node: Node, dtype: torch.dtype) -> Probe:
    """For a cast that never reached the graph, whose readers read `node`."""
    return Probe(Region(key, lambda x: [x.to(dtype)], lambda x: [x]), {node: node.next}, node.next)


class _Edit:
    """The graph on both sides of a change."""

    def __init__(self, change: Change) -> None:
        self._rewired = {node: old for node, old in change.rewired.items() if node not in change.added}
        self.added, self.removed = set(change.added), set(change.removed)
        #: The nodes that were given another operand, as opposed to those that read a replacement of the same one.
        self.adjusted = {
            node
            for node in self._rewired
            if node.op != "output" and any(old not in self.removed for old, _ in self.swaps(node))
        }

    def old_arguments(self, node: Node) -> Any:
        return self._rewired.get(node, (node.args, node.kwargs))

    def sources(self, node: Node) -> list[Node]:
        old = [] if node in self.added else _nodes_in(self.old_arguments(node))
        return old + ([] if node in self.removed else node.all_input_nodes)

    def joined(self, nodes: set[Node]) -> set[Node]:
        """The calls among `nodes`, and those on the short paths between them."""
        inside = {node for node in nodes if node.op.startswith("call")}
        upstream = front = set(inside)
        for _ in range(_MAX_GAP):
            front = {source for node in front for source in self.sources(node)} - upstream
            upstream = upstream | front
        for node in sorted(upstream):
            if not inside.isdisjoint(self.sources(node)):
                inside.add(node)
        return inside

    def results(self, inside: Collection[Node]) -> list[tuple[Node, Node]]:
        """The last values that both sides compute, each before and after."""
        pairs = [(node, node) for node in sorted(inside) if node not in self.added and node not in self.removed]
        pairs += [pair for node in self._rewired if node not in inside for pair in self.swaps(node)]
        earlier = {source for node in inside for source in self.sources(node)}
        return [(old, new) for old, new in dict.fromkeys(pairs) if old not in earlier or new not in earlier]

    def swaps(self, node: Node) -> list[tuple[Node, Node]]:
        """The operands of a node that have changed, each before and after."""
        pairs = zip(_nodes_in(self.old_arguments(node)), _nodes_in((node.args, node.kwargs)), strict=False)
        return [(old, new) for old, new in pairs if old is not new]


def _endangered(rule: Rule, at: NodeValue, old: Sequence[NodeValue], edit: _Edit) -> Iterator[tuple[Node, Bounds]]:
    """For too large, the defect's own value or what it casts, and the sums that follow an exponential. For too small,
    the operands that have a pole at 0."""

    def operand(value: Value, index: int) -> NodeValue | None:
        assert isinstance(value, NodeValue)
        if not isinstance(now := value.operands[index], NodeValue):
            return None
        return value.flow.value(next((old for old, new in edit.swaps(value.node) if new is now.node), now.node))

    can_overflow = rule.fails_when == "large" and not at.has(Trait.REDUCES_MAGNITUDE)
    if can_overflow and (x := operand(at, 0) if at.op is ops.CAST else at):
        yield x.node, limits(at.dtype)
    if can_overflow and at.op in (ops.EXP, ops.EXP2):
        yield from ((x.node, limits(x.dtype)) for x in old if x.op is ops.SUM and x.node > at.node)
    for value in old if rule.fails_when == "small" else ():
        if 0 in value.op.poles and (x := operand(value, value.op.pole_operand)) and x.is_float:
            info = torch.finfo(x.dtype)
            yield x.node, (1 / info.max if value.op is ops.RECIPROCAL else info.tiny * info.eps, info.max)


def _nodes_in(arguments: Any) -> list[Node]:
    nodes: list[Node] = []
    map_arg(arguments, nodes.append)
    return nodes
