"""The data flow of one FX graph, and edits to it that can be undone."""

from __future__ import annotations

import bisect
import difflib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from fixed_inductor.patterns.graph.calls import spelling_of
from fixed_inductor.patterns.graph.dialect import Dialect
from fixed_inductor.patterns.graph.node_value import INSERTED, TRACKED, NodeValue
from fixed_inductor.patterns.graph.writes import written
from fixed_inductor.patterns.listing import Printer
from fixed_inductor.patterns.value import CannotRepair, Program

_GRAD_SWITCHES = ("_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode")


@dataclass
class Change:
    """What one edit did to the graph."""

    added: list[Node] = field(default_factory=list)
    removed: list[Node] = field(default_factory=list)
    #: The arguments that nodes had before.
    rewired: dict[Node, tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=dict)
    #: The writers that storages had before.
    writers: dict[Hashable, list[Node]] | None = None
    maybe_unused: list[Node] = field(default_factory=list)


class Flow(Program):
    """An FX graph, read as values that flow from operands to users.

    `unread` holds positions in the flattened output that the caller ignores: Dynamo returns every intermediate of a
    subgraph, and such a use is no evidence of anything.
    """

    def __init__(self, graph: Graph, dialect: Dialect, unread: Collection[int] = ()) -> None:
        super().__init__()
        self.graph, self.dialect, self._unread = graph, dialect, unread
        self._values: dict[Node, NodeValue] = {}
        #: The versions that writes have made.
        self._later: dict[Node, dict[int, NodeValue]] = defaultdict(dict)
        self._dead: set[Node] = set()
        self._changes: list[Change] = []
        self._results: set[Node] | None = None
        #: The nodes that write to each storage, in program order.
        self.writers = self._find_writers()
        calls = (node for node in graph.nodes if node.op == "call_function")
        self._grad_switches = [node for node in calls if spelling_of(node.target) in _GRAD_SWITCHES]
        if graph.find_nodes(op="output"):  # A graph that is still being captured has no output, and nothing is dead.
            for node in reversed(graph.nodes):
                if self._is_unused(node):
                    self._dead.add(node)

    def __iter__(self) -> Iterator[NodeValue]:
        """The live values in program order, including those that are inserted further on meanwhile."""
        return (self.value(node) for node in self.graph.nodes if node not in self._dead)

    # Reading.

    def value(self, node: Node, at: Node | None = None) -> NodeValue:
        """What `node` holds when `at` starts, or else once it has run itself."""
        if at is not None and self.writers and (version := self.version(node, at)):
            return self.version_of(node, version)
        return self._values.get(node) or self._values.setdefault(node, NodeValue(self, node, 0))

    def version_of(self, node: Node, version: int) -> NodeValue:
        return self._later[node].setdefault(version, NodeValue(self, node, version)) if version else self.value(node)

    def version(self, node: Node, at: Node) -> int:
        """How many writes to `node`'s memory have run after `node` and before `at`."""
        writers = self.writers_of(node)
        return max(bisect.bisect_left(writers, at) - bisect.bisect_right(writers, node), 0) if writers else 0

    def write_after(self, node: Node, count: int) -> Node | None:
        """The write that follows the first `count` to `node`'s memory."""
        writers = self.writers_of(node)
        index = bisect.bisect_right(writers, node) + count
        return writers[index] if index < len(writers) else None

    def writers_of(self, node: Node) -> list[Node]:
        return self.writers.get(self.dialect.storage(node), []) if self.writers else []

    def aliases(self, node: Node) -> list[Node]:
        """The nodes that share the memory of one that is written to, in program order."""
        return [alias for alias in self._aliases[self.dialect.storage(node)] if alias not in self._dead]

    def aliases_in(self, storage: Hashable) -> list[Node]:
        """The nodes of one storage that is written to, dead or alive."""
        return self._aliases[storage]

    def grad_scope(self, node: Node) -> int:
        return bisect.bisect_left(self._grad_switches, node)

    def live_users(self, node: Node) -> Iterator[Node]:
        for user in node.users:
            if user not in self._dead and (user.op != "output" or node in self._read_results(user)):
                yield user

    # Editing.

    @contextmanager
    def edit(self) -> Iterator[Change]:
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
        latest = self._changes.pop()
        assert latest is change, "changes are undone in reverse order"
        self._dead.difference_update(change.removed)
        for node, arguments in change.rewired.items():
            self._assign(node, *arguments)
        for node in (*change.removed, *change.added):
            self._touch(node)
        for node in sorted(change.added, reverse=True):
            self.graph.erase_node(node)
        if change.writers is not None:
            self.writers = change.writers
            self._start_again()

    def diff(self, change: Change) -> str:
        """The nodes that the change touched, before and after it, as the body of a unified diff."""
        printer, added, removed = Printer(), set(change.added), set(change.removed)
        now = {node: (node.args, node.kwargs) for node in change.rewired}
        try:
            for node, arguments in change.rewired.items():
                self._assign(node, *arguments)
            before = printer.lines(map(self.value, sorted((removed | set(change.rewired)) - added)))
        finally:
            for node, arguments in now.items():
                self._assign(node, *arguments)
        after = printer.lines(map(self.value, sorted((added | set(change.rewired)) - removed)))
        return "\n".join(list(difflib.unified_diff(before, after, lineterm=""))[3:])

    def add(self, node: Node, *, by_repair: bool = True) -> None:
        """Takes note of a node that was just put in the graph."""
        if by_repair:
            node.meta[INSERTED] = True
        node.meta[TRACKED] = any(self.value(source).requires_grad for source in node.all_input_nodes)
        self._changes[-1].added.append(node)
        self._changes[-1].maybe_unused.append(node)
        self._touch(node)

    def discard(self, node: Node) -> None:
        """Marks a node as dead, whatever its effects."""
        self._dead.add(node)
        self._changes[-1].removed.append(node)
        self._changes[-1].maybe_unused += node.all_input_nodes
        self._touch(node)

    def set_arguments(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        change = self._changes[-1]
        change.maybe_unused += node.all_input_nodes
        change.rewired.setdefault(node, (node.args, node.kwargs))
        self._assign(node, args, kwargs)

    def redirect(self, old: Node, new: Node, users: Collection[Node] | None = None) -> None:
        """Makes `users`, by default all, read `new` in place of `old`."""
        if (writers := self.writers_of(old)) and self.writers_of(new) is not writers:
            if INSERTED not in new.meta:
                raise CannotRepair("a tensor that is written in place would come to share memory with another")
            self.take_storage(new, old)
        self.redirect_reads(old, new, list(old.users if users is None else users))

    def take_storage(self, new: Node, old: Node) -> None:
        """For an inserted node that replaces `old`. The views and writes that follow have examples in that storage."""
        self.dialect.annotate(new, self.dialect.example(old), like=new)
        self.value(new).reread()
        if self.writers_of(old):
            self._forget_aliases()

    def redirect_reads(self, old: Node, new: Node, users: Collection[Node]) -> None:
        """The same for users that only read, where `new` holds what `old` does at that time."""
        for user in users:
            args, kwargs = map_arg((user.args, user.kwargs), lambda node: new if node is old else node)
            self.set_arguments(user, args, kwargs)

    def forget_writes(self, storages: Collection[Hashable]) -> None:
        """Takes note that nothing writes to these storages any more."""
        writers = self._change_writers()
        for storage in storages:
            del writers[storage]
        self._start_again()

    def find_writes_again(self) -> None:
        """Takes note that writes were added or discarded."""
        self._change_writers()
        self.writers = self._find_writers()
        self._start_again()

    def replace_writer(self, old: Node, new: Node) -> None:
        """Lets `new`, just before `old`, make its write and stand for its result."""
        storage = self.dialect.storage(new)
        self._change_writers()[storage] = [new if writer is old else writer for writer in self.writers[storage]]
        self.redirect(old, new)
        self.discard(old)
        self._start_again()

    def commit(self) -> None:
        """Erases what the changes left unused. They can no longer be undone."""
        for node in sorted((node for change in self._changes for node in change.removed), reverse=True):
            if not node.users:
                self.graph.erase_node(node)
        self._changes.clear()

    def _find_writers(self) -> dict[Hashable, list[Node]]:
        writers: dict[Hashable, list[Node]] = {}
        for node in self.graph.nodes:
            targets = [] if node in self._dead else written(node)
            for storage in {self.dialect.storage(target) for target in targets} - {None}:
                writers.setdefault(storage, []).append(node)
        return writers

    def _change_writers(self) -> dict[Hashable, list[Node]]:
        if self._changes[-1].writers is None:
            self._changes[-1].writers = dict(self.writers)
        return self.writers

    def _start_again(self) -> None:
        """Versions are counted anew once the writes have changed."""
        for value in self._values.values():
            value.reread()
        self._later.clear()
        self.memo.clear()
        vars(self).pop("_aliases", None)

    def _assign(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._touch(node)
        node.args, node.kwargs = args, kwargs
        self._touch(node)
        if node.op == "output":
            self._results = None

    def _touch(self, node: Node) -> None:
        """Forgets what was derived from the edges between a node and its inputs."""
        if node in self._values:
            self._values[node].reread()
        self.memo.forget((node, "operands"))
        for source in node.all_input_nodes:
            self.memo.forget((source, "users"))
            if self.writers_of(source):
                self._forget_aliases()

    def _forget_aliases(self) -> None:
        vars(self).pop("_aliases", None)
        self.memo.forget("aliases")

    @cached_property
    def _aliases(self) -> dict[Hashable, list[Node]]:
        aliases: dict[Hashable, list[Node]] = defaultdict(list)
        for node in self.graph.nodes:
            if (storage := self.dialect.storage(node)) in self.writers:
                aliases[storage].append(node)
        return aliases

    def _read_results(self, output: Node) -> set[Node]:
        if self._results is None:
            leaves = enumerate(tree_leaves(output.args))
            self._results = {leaf for index, leaf in leaves if index not in self._unread and isinstance(leaf, Node)}
        return self._results

    def _is_unused(self, node: Node) -> bool:
        if node.op not in ("call_function", "call_method") or next(self.live_users(node), None) is not None:
            return False
        calls_subgraph = any(n.op == "get_attr" and self.value(n).tensor is None for n in node.all_input_nodes)
        return self.value(node).tensor is not None and not (written(node) or node.is_impure() or calls_subgraph)
