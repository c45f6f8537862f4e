"""A call of the user's model that can be made any number of times, and leaves no trace."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fixed_inductor.measure.snapshot import Snapshot


class Trial:
    """The inputs of `model`, and the state that each call starts from."""

    def __init__(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not callable(model):
            raise TypeError(f"the model must be a module or a function, not {type(model).__name__}")
        self._inputs = args, kwargs
        # A backward pass must not run on into the history of an input, nor a write in place add to it.
        computed = (x for x in tree_leaves(self._inputs) if isinstance(x, Tensor) and not x.is_leaf)
        self._stand_ins = {id(x): x.detach().requires_grad_() for x in computed}
        self._snapshot = Snapshot(model, self._inputs, self._stand_ins)
        self.tensors = self._snapshot.tensors

    @contextlib.contextmanager
    def inputs(self) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Yields the arguments for one call, and then undoes what the call has changed."""
        copies = {key: leaf.clone() for key, leaf in self._stand_ins.items()}
        with self._snapshot:
            yield tree_map_only(Tensor, lambda x: copies.get(id(x), x), self._inputs) if copies else self._inputs
