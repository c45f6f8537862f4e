"""The data flow of one FX graph, and edits to it that can be undone."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from fixed_inductor.patterns.core.dialect import Dialect
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.vocabulary import spelling_of
from fixed_inductor.patterns.core.writes import written

_INSERTED = "fixed_inductor_inserted"
_GRAD_SWITCHES = ("_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode")
_READ_NO_DATA = ("number", "size", "_assert_tensor_metadata", "empty_like", "new_empty", "rand_like", "randn_like")


class CannotRepair(Exception):
    """A repair that would be unsafe in this graph. The defect is reported with this reason, and left."""


@dataclass
class Change:
    """What one edit did to the graph."""

    added: list[Node] = field(default_factory=list)
    removed: list[Node] = field(default_factory=list)
    #: The arguments that nodes had before.
    rewired: dict[Node, tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=dict)
    maybe_unused: list[Node] = field(default_factory=list)


class Flow:
    """An FX graph, read as values that flow from operands to users.

    `unread` holds positions in the flattened output that the caller ignores: Dynamo returns every intermediate of a
    subgraph, and such a use is no evidence of anything.
    """

    def __init__(self, graph: Graph, dialect: Dialect, unread: Collection[int] = ()) -> None:
        self.graph, self.dialect, self._unread = graph, dialect, unread
        self._values: dict[tuple[Node, int], Value] = {}
        self._dead: set[Node] = set()
        self._changes: list[Change] = []
        self._results: set[Node] | None = None
        #: The nodes that write to each storage, in program order.
        self.writers: dict[Hashable, list[Node]] = defaultdict(list)
        self._grad_switches: list[Node] = []
        for node in graph.nodes:
            if spelling_of(node.target) in _GRAD_SWITCHES:
                self._grad_switches.append(node)
            for target in written(node):
                if (storage := dialect.storage(target)) is not None:
                    self.writers[storage].append(node)
        if graph.find_nodes(op="output"):  # A graph that is still being captured has no output, and nothing is dead.
            for node in reversed(graph.nodes):
                if self._is_unused(node):
                    self._dead.add(node)

    def __iter__(self) -> Iterator[Value]:
        """The live values in program order, including those that are inserted further on meanwhile."""
        return (self.value(node) for node in self.graph.nodes if node not in self._dead)

    def version(self, node: Node, at: Node) -> int:
        """How many writes to `node`'s memory have run once `at` starts, or once `node` itself has run."""
        writers = self.writers.get(self.dialect.storage(node), ()) if self.writers else ()
        return (bisect.bisect_right if at is node else bisect.bisect_left)(writers, at)

    def grad_scope(self, node: Node) -> int:
        """Equal for two nodes if grad mode is not switched between them."""
        return bisect.bisect_left(self._grad_switches, node)

    def value(self, node: Node, at: Node | None = None) -> Value:
        key = (node, self.version(node, at or node))
        if key not in self._values:
            self._values[key] = Value(self, *key)
        return self._values[key]

    def users(self, value: Value) -> list[Value]:
        users = (self.value(user) for user in self._live_users(value.node))
        return [user for user in users if user.op not in _READ_NO_DATA and self._reads(user, value.node)]

    def is_inserted(self, node: Node) -> bool:
        return _INSERTED in node.meta

    def is_written(self, node: Node) -> bool:
        return bool(self.writers.get(self.dialect.storage(node)))

    @contextmanager
    def edit(self) -> Iterator[Change]:
        """Groups the calls that change the graph. If the block raises, the graph is as it was."""
        change = Change()
        self._changes.append(change)
        try:
            yield change
        except BaseException:
            self.revert(change)
            raise
        while change.maybe_unused:
            node = change.maybe_unused.pop()
            if node not in self._dead and self._is_unused(node):
                self.discard(node)

    def revert(self, change: Change) -> None:
        """Undoes the latest change."""
        assert self._changes.pop() is change
        self._dead.difference_update(change.removed)
        for node, arguments in change.rewired.items():
            self._assign(node, *arguments)
        for node in sorted(change.added, reverse=True):
            self.graph.erase_node(node)

    def add(self, node: Node, *, by_repair: bool = True) -> None:
        """Takes note of a node that was just put in the graph."""
        if by_repair:
            node.meta[_INSERTED] = True
        change = self._changes[-1]
        change.added.append(node)
        change.maybe_unused.append(node)

    def discard(self, node: Node) -> None:
        """Marks a node as dead, whatever its effects."""
        self._dead.add(node)
        self._changes[-1].removed.append(node)
        self._changes[-1].maybe_unused += node.all_input_nodes

    def set_arguments(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        change = self._changes[-1]
        change.maybe_unused += node.all_input_nodes
        change.rewired.setdefault(node, (node.args, node.kwargs))
        self._assign(node, args, kwargs)

    def redirect(self, old: Node, new: Node, users: Collection[Node] | None = None) -> None:
        """Makes `users`, by default all, read `new` in place of `old`."""
        if self.is_written(old):
            self.writers[self.dialect.storage(new)] = self.writers[self.dialect.storage(old)]
        for user in list(old.users if users is None else users):
            args, kwargs = map_arg((user.args, user.kwargs), lambda node: new if node is old else node)
            self.set_arguments(user, args, kwargs)

    @contextmanager
    def before(self, change: Change) -> Iterator[None]:
        """Shows the nodes that the latest change rewired as they were."""
        now = {node: (node.args, node.kwargs) for node in change.rewired}
        try:
            for node, arguments in change.rewired.items():
                self._assign(node, *arguments)
            yield
        finally:
            for node, arguments in now.items():
                self._assign(node, *arguments)

    def forget_writes(self, storages: Collection[Hashable]) -> None:
        """Takes note that nothing writes to these storages any more."""
        for storage in storages:
            del self.writers[storage]
        self._values.clear()

    def replace_writer(self, old: Node, new: Node) -> None:
        """Lets `new`, just before `old`, make its write and stand for its result."""
        for writers in self.writers.values():
            writers[:] = [new if writer is old else writer for writer in writers]
        self.redirect(old, new)
        self.discard(old)

    def commit(self) -> None:
        """Erases what the changes left unused. They can no longer be undone."""
        for node in sorted((node for change in self._changes for node in change.removed), reverse=True):
            if not node.users:
                self.graph.erase_node(node)
        self._changes.clear()

    def _assign(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        node.args, node.kwargs = args, kwargs
        vars(self.value(node)).pop("call", None)
        if node.op == "output":
            self._results = None

    def _live_users(self, node: Node) -> Iterator[Node]:
        for user in node.users:
            if user not in self._dead and (user.op != "output" or node in self._read_results(user)):
                yield user

    def _read_results(self, output: Node) -> set[Node]:
        if self._results is None:
            leaves = enumerate(tree_leaves(output.args))
            self._results = {leaf for index, leaf in leaves if index not in self._unread and isinstance(leaf, Node)}
        return self._results

    def _is_unused(self, node: Node) -> bool:
        if node.op not in ("call_function", "call_method") or next(self._live_users(node), None) is not None:
            return False
        value = self.value(node)
        calls_subgraph = any(n.op == "get_attr" and self.value(n).tensor is None for n in node.all_input_nodes)
        return value.tensor is not None and not (written(node) or node.is_impure() or calls_subgraph)

    @staticmethod
    def _reads(user: Value, node: Node) -> bool:
        only_operands = user.op in ("view", "cast", "full")
        return not only_operands or any(argument is node for argument, _ in user.call.operands)
