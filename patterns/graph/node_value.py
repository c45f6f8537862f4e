"""An FX node as a `Value`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.graph.calls import describe
from fixed_inductor.patterns.graph.writes import may_write_unseen, written
from fixed_inductor.patterns.location import Location, user_frames
from fixed_inductor.patterns.ops import Operator, Trait
from fixed_inductor.patterns.signature import Arguments, Operand
from fixed_inductor.patterns.value import Call, Input, Value, hint

if TYPE_CHECKING:
    from fixed_inductor.patterns.graph.flow import Flow

#: Marks, in its `meta`, a node that a repair made.
INSERTED = "fixed_inductor_inserted"
#: Whether an input of a new node requires a gradient. The node's example is made with autograd off, and cannot tell.
TRACKED = "fixed_inductor_tracked"


class _lazy:
    """`functools.cached_property` with no lock, which took a tenth of the time to match a graph."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __get__(self, value: Any, owner: Any = None) -> Any:
        result = vars(value)[self._compute.__name__] = self._compute(value)
        return result


class NodeValue(Value):
    """A tensor that is written in place has one value for each of its versions.

    Only the first tells how it was computed. The later ones have the op "mutated", so no match sees through a write.
    """

    flow: Flow

    def __init__(self, flow: Flow, node: Node, version: int) -> None:
        self.flow, self.node, self.version = flow, node, version

    def __repr__(self) -> str:
        return f"<{self.op} {self.node.name}>"

    def reread(self) -> None:
        """Called when the node's arguments or its example have changed."""
        for name in ("call", "op", "_operands", "example"):
            vars(self).pop(name, None)

    @_lazy
    def op(self) -> Operator:
        op: Operator = self.call.op
        return op

    @_lazy
    def call(self) -> Call:
        flow = self.flow
        if self.version:
            sources = (
                [self.writer] if self._is_overwritten else [flow.version_of(self.node, self.version - 1), self.writer]
            )
            return Call(ops.MUTATED, "mutated", Arguments([Operand(source, None) for source in sources]))
        call = describe(self.node, flow.dialect.example)
        if (disguise := flow.dialect.disguise(self.node)) is not None:
            return Call(ops.named(disguise), disguise, Arguments(call.operands))
        if call.op is not ops.ITEM and isinstance(self.example, torch.SymInt | torch.SymFloat):
            return Call(ops.NUMBER, call.spelling)
        return call

    @property
    def operands(self) -> list[Value]:
        self.flow.memo.note((self.node, "operands"))
        operands: list[Value] = self._operands
        return operands

    @_lazy
    def _operands(self) -> list[Value]:
        return [self.read(operand.argument) for operand in self.call.operands]

    @property
    def options(self) -> dict[str, Any]:
        self.flow.memo.note((self.node, "operands"))
        return dict(map_arg(self.call.arguments.options, self.read))  # type: ignore[arg-type]

    def option(self, name: str, default: Any = None) -> Any:
        self.flow.memo.note((self.node, "operands"))
        option = self.call.arguments.options.get(name)
        if name == "dim":  # It may be a symbol, which the call has already tied to one value.
            option = map_arg(option, lambda node: hint(self.flow.dialect.example(node)))
        return default if option is None else map_arg(option, self.read)  # type: ignore[arg-type]

    def read(self, argument: Any) -> Value:
        """An argument of this node, as this node sees it."""
        return self.flow.value(argument, at=self.node) if isinstance(argument, Node) else super().read(argument)

    @property
    def users(self) -> list[Value]:
        flow, node = self.flow, self.node
        flow.memo.note((node, "users"))
        readers = (flow.value(user) for user in flow.live_users(node) if flow.version(node, at=user) == self.version)
        users: list[Value] = [user for user in readers if user._reads(node)]
        return [*users, *self._later_versions()] if flow.writers else users

    def _reads(self, node: Node) -> bool:
        if self.has(Trait.READS_NO_DATA):
            return False
        may_borrow_metadata = self.op in (ops.VIEW, ops.CAST, ops.FULL)  # As in `x.to(y)` and `x.view_as(y)`.
        return not may_borrow_metadata or any(operand.argument is node for operand in self.call.operands)

    # Writes in place.

    @property
    def writer(self) -> NodeValue:
        """The write that made this version of a tensor."""
        writer = self.flow.write_after(self.node, self.version - 1)
        assert self.version and writer is not None
        return self.flow.value(writer)

    @property
    def _is_overwritten(self) -> bool:
        """Whether the write gives all of this version, and so says what it is."""
        writer = self.writer.node
        targets = written(writer)
        is_plain = targets == list(writer.args[:1]) and describe(writer, self.flow.dialect.example).op is not ops.GATHER
        return is_plain and is_same_tensor(self.example, self.flow.dialect.example(targets[0]))

    def _later_versions(self) -> list[Value]:
        """The versions that keep some of this value, or that this value writes, if anything looks at them."""
        flow, node = self.flow, self.node
        versions = [flow.version_of(node, self.version + 1)] if flow.write_after(node, self.version) else []
        for target in written(node) if self.op is not ops.MUTATED else ():
            flow.memo.note("aliases")
            aliases = (alias for alias in flow.aliases(target) if alias < node)
            versions += [flow.version_of(alias, flow.version(alias, at=node) + 1) for alias in aliases]
        return [version for version in versions if version._is_looked_at and self in version.operands]

    @property
    def _is_looked_at(self) -> bool:
        flow, node = self.flow, self.node
        flow.memo.note((node, "users"))
        return self.is_result or any(flow.version(node, at=user) >= self.version for user in flow.live_users(node))

    @property
    def is_result(self) -> bool:
        return self.op is ops.OUTPUT or (self.op is ops.MUTATED and self.node.op in ("placeholder", "get_attr"))

    @property
    def is_written(self) -> bool:
        return bool(self.flow.writers_of(self.node))

    def is_intact_at(self, other: Value) -> bool:
        return self.flow.version(self.node, at=other.position) == self.version

    @property
    def may_be_written(self) -> bool:
        storage, aliases = self.flow.dialect.storage, [self.node]
        for alias in aliases:  # With the nodes that look unused, since such a write does too.
            aliases += [user for user in alias.users if storage(user) == storage(alias) is not None]
        return self.is_written or any(may_write_unseen(user) for alias in aliases for user in alias.users)

    @property
    def target(self) -> Any:
        return self.node.target

    # What the node's `meta` says.

    @_lazy
    def example(self) -> Any:
        return self.flow.dialect.example(self.node)

    @_lazy
    def dtype(self) -> torch.dtype | None:
        tensor = self.tensor
        return None if tensor is None else tensor.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = () if self.tensor is None else map(hint, self.tensor.shape)
        return tuple(-1 if size is None else size for size in sizes)

    @property
    def static_shape(self) -> tuple[int, ...]:
        sizes = () if self.tensor is None else self.tensor.shape
        return tuple(size if isinstance(size, int) else size.node.maybe_as_int() or -1 for size in sizes)

    @property
    def strides(self) -> tuple[int, ...]:
        return () if self.tensor is None else tuple(hint(stride) or 0 for stride in self.tensor.stride())

    @property
    def requires_grad(self) -> bool:
        if TRACKED not in self.node.meta:
            return super().requires_grad
        return self.node.meta[TRACKED] and self.is_float and not self.has(Trait.DETACHES | Trait.FACTORY)

    @property
    def position(self) -> Node:
        return self.node

    @property
    def input(self) -> Input | None:
        return self.flow.dialect.input(self.node) if self.op is ops.INPUT else None

    @property
    def storage(self) -> Hashable:
        return self.flow.dialect.storage(self.node)

    @property
    def grad_scope(self) -> int:
        return self.flow.grad_scope(self.node)

    @property
    def obstacle(self) -> str | None:
        return self.flow.dialect.obstacle(self.node)

    @property
    def is_inserted(self) -> bool:
        return INSERTED in self.node.meta

    @property
    def frames(self) -> list[Location]:
        return user_frames(self.node.meta.get("stack_trace"))

    @property
    def layer(self) -> str | None:
        return next(reversed(self.node.meta.get("nn_module_stack") or [None]))


def is_same_tensor(a: Any, b: Any) -> bool:
    """Whether two fake tensors of one storage have the same elements in every call."""
    return torch.is_tensor(a) and torch.is_tensor(b) and a.dtype == b.dtype and layout_of(a) == layout_of(b)


def layout_of(tensor: torch.Tensor) -> list[str]:
    """The offset, then each size with its stride. Symbols compare by their text, which adds no guard."""
    steps = zip(map(str, tensor.shape), tensor.stride(), strict=True)
    return [str(tensor.storage_offset()), *(size if size == "1" else f"{size} {stride}" for size, stride in steps)]
