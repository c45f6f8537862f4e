"""What the matcher needs to know about the kind of graph that it reads."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from torch.fx import Graph, Node

from fixed_inductor.patterns.value import Input


class Dialect(Protocol):
    """Implemented in `passes`, once for the graphs before autograd and once for the joint graph."""

    def example(self, node: Node) -> Any:
        """The node's fake value."""

    def annotate(self, node: Node, example: Any, like: Node) -> None:
        """Gives a new node its fake value, and the source position of `like`."""

    def evaluate(self, node: Node) -> Any:
        """Computes a new node's fake value from those of its inputs."""

    def trace(self, fn: Callable[..., Any], examples: Sequence[Any]) -> Graph:
        """Traces `fn` into ops that this kind of graph may hold."""

    def disable_autocast(self, node: Node) -> list[Node]:
        """Makes a new node run in the dtypes of its inputs. Returns the nodes inserted for that."""

    def storage(self, node: Node) -> Hashable:
        """A key that is equal for values that share memory, and None for what is not a tensor."""

    def input(self, node: Node) -> Input | None:
        """What the user passed for an input node."""

    def disguise(self, node: Node) -> str | None:
        """A name that replaces the node's op, if the node must not be taken at face value."""

    def obstacle(self, node: Node) -> str | None:
        """Why the node cannot be rewritten here, if it cannot."""
