"""Keeps the ops around each line, without their data, so that the rules can say whether they cover it."""

from collections import deque
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_map_only

from fixed_inductor.measure.sanitizer.events import Line, Site
from fixed_inductor.measure.sanitizer.operators import Role, operator
from fixed_inductor.passes.adapters.recorded import Recorded
from fixed_inductor.passes.review import Policy, Review
from fixed_inductor.passes.stages import forward
from fixed_inductor.patterns.location import Location

#: How many calls before and after a line the rules get to see.
_REACH = 64


class _Elements(NamedTuple):
    """Stands for a tensor, and does not keep it alive."""

    storage: int
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class _Call(NamedTuple):
    func: OpOverload
    args: Any
    kwargs: dict[str, Any]
    result: Any
    site: Site


class Tape:
    """Its size is bounded by the lines of the program."""

    def __init__(self) -> None:
        self._latest: deque[_Call] = deque(maxlen=_REACH)
        self._windows: dict[Line, list[_Call]] = {}
        #: The windows that still take calls, each with its final length.
        self._open: deque[tuple[list[_Call], int]] = deque()
        self._failed: set[Line] = set()
        self._parameters: set[int] = set()

    def record(self, func: OpOverload, args: Any, kwargs: dict[str, Any], result: Any, site: Site) -> None:
        described = {name: self._describe(x) for name, x in kwargs.items()}
        call = _Call(func, self._describe(args), described, self._describe(result), site)
        if func.is_view and call.result == call.args[0]:
            return
        self._latest.append(call)
        while self._open and len(self._open[0][0]) >= self._open[0][1]:
            self._open.popleft()
        for window, _ in self._open:
            window.append(call)
        if site.line not in self._windows:
            self._open_window(site.line)

    def note_failure(self, line: Line) -> None:
        """The line has failed just now. That run of it says more than its first."""
        if line not in self._failed:
            self._failed.add(line)
            self._open_window(line)

    def rule_for(self, site: Site, origin: Site, policy: Policy) -> str | None:
        """A rule that reports the line of either op, provided that the repairs change that op or its operands."""
        gm, dialect, sites = self._graph(self._windows.get(site.line, []))
        # An op that autograd derived is not on the tape, so any op of its line stands for it.
        blamed = (
            node for node, at in sites.items() if at in (site, origin) or (site.backward and at.line == site.line)
        )
        operands = {node: node.all_input_nodes for node in blamed}
        forward.run(gm, dialect, review := Review(policy))
        if all(node.all_input_nodes == before for node, before in operands.items()):  # An erased node has none.
            return None
        lines = site.line, origin.line
        return next((x.rule for x in review.findings if x.fixed and (x.filename, x.lineno) in lines), None)

    def _open_window(self, line: Line) -> None:
        self._windows[line] = window = list(self._latest)
        self._open.append((window, len(window) + _REACH))

    def _describe(self, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [self._describe(item) for item in x]
        if not isinstance(x, Tensor):
            return x
        storage = x.untyped_storage()._cdata
        if isinstance(x, nn.Parameter):
            self._parameters.add(storage)
        return _Elements(storage, int(x.storage_offset()), x.shape, x.stride(), x.dtype, x.device)

    def _graph(self, calls: list[_Call]) -> tuple[GraphModule, Recorded, dict[Node, Site]]:
        """What no call of the window makes is an input, and what none reads is a result."""
        graph = Graph()
        dialect = Recorded(graph)
        nodes: dict[_Elements, Node] = {}
        sites: dict[Node, Site] = {}

        def node_of(x: _Elements) -> Node:
            if x not in nodes:
                is_parameter = x.storage in self._parameters
                nodes[x] = dialect.add_input(x.shape, x.strides, is_parameter, dtype=x.dtype, device=x.device)
            return nodes[x]

        for call in calls:
            trace = Location(*call.site.line).as_stack_entry()
            arguments = call.args, call.kwargs
            args, kwargs = tree_map_only(_Elements, node_of, arguments, is_leaf=lambda x: isinstance(x, _Elements))
            node = dialect.add_call(_target(call.func), tuple(args), kwargs, trace)
            if node is not None:
                sites[node] = call.site
            if call.func._schema.is_mutable:
                continue
            is_list = isinstance(call.result, list)
            for index, x in enumerate(call.result if is_list else [call.result]):
                if isinstance(x, _Elements):
                    nodes.pop(x, None)
                    if made := dialect.add_call(getitem, (node, index), {}, trace) if node and is_list else node:
                        nodes[x] = made
        unread = [node for node in graph.nodes if node.op != "placeholder" and not any(map(_reads_data, node.users))]
        graph.output(tuple(node for node in unread if isinstance(dialect.example(node), Tensor)))
        return GraphModule({}, graph), dialect, sites


def _reads_data(node: Node) -> bool:
    """Not so the `ones_like` of a loss, with which a backward pass starts."""
    return not (isinstance(node.target, OpOverload) and operator(node.target).has(Role.IGNORES_SELF))


def _target(func: OpOverload) -> Any:
    """Rules see through arithmetic in place only as Dynamo spells it: a method, or a function of torch."""
    name = func.overloadpacket.__name__
    if not name.endswith("_"):
        return func
    return name if hasattr(Tensor, name) else getattr(torch, name, func)
