"""What is known of each storage: its values in float64, their error, and whose fault that is."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fixed_inductor.measure.deviation import Deviation, deviation
from fixed_inductor.measure.dispatch import can_be_twin, storage_length, view_like, whole_storage
from fixed_inductor.measure.sanitizer.events import Site
from fixed_inductor.measure.sanitizer.ledger import Cause


@dataclass(eq=False, slots=True)
class Shadow:
    """It belongs to a storage, so views and writes in place need no code of their own."""

    dtype: torch.dtype
    #: The op that computed the values, and the one whose rounding is most of their error.
    site: Site
    origin: Site
    deviation: Deviation
    #: One for each element of the storage, in float64 or int64. None stands for the program's own values.
    values: Tensor | None = None
    #: The failure upstream that the values come from, and whether they are still wrong for it.
    cause: Cause | None = None
    is_wrong: bool = False
    #: For how many more ops a cause that no longer shows is kept in mind.
    grace: int = 0
    #: The error that the values would have without the cause.
    background: float = 0.0
    #: A wrong value that no op reads is one of the program's results.
    is_read: bool = False
    #: Whether the storage was there before the first op that was seen to write it.
    is_state: bool = False
    #: Such as a mean near zero, whose relative error says nothing of the op that reads it.
    is_statistic: bool = False
    #: How many updates in a row, by one line, were each rounded away in part.
    streak: int = 0
    #: The update whose running total this is, perhaps scaled or cast since, and how often it has gone round.
    loop: Site | None = None
    rounds: int = 0

    def describes(self, tensor: Tensor) -> bool:
        return self.dtype == tensor.dtype and (self.values is None or len(self.values) == storage_length(tensor))

    def is_stale(self, tensor: Tensor) -> bool:
        """Whether something that no mode sees, such as a Triton kernel or NumPy, has written to the storage."""
        if self.values is None:
            return False
        return deviation(whole_storage(tensor), self.values).error > 2 * self.deviation.error + 1e-3

    def restart(self) -> None:
        self.values, self.background = None, 0.0
        self.deviation = Deviation(has_nan=self.deviation.has_nan, has_infinity=self.deviation.has_infinity)

    def store(self, tensor: Tensor, exact: Tensor, earlier: Tensor | None) -> None:
        """`earlier` holds the values of the rest of the storage, if `tensor` is only a part of it."""
        if can_be_twin(exact, tensor):
            self.values = whole_storage(exact)
            return
        self.values = whole_storage(tensor).to(exact.dtype, copy=True) if earlier is None else earlier
        view_like(self.values, tensor).copy_(exact)


class Shadows:
    """Keeps no storage alive. `on_death` is called with the shadow of each that is freed."""

    def __init__(self, on_death: Callable[[Shadow], None]) -> None:
        self._on_death = on_death
        self._shadows: dict[int, Shadow] = {}
        self._parameters: set[int] = set()
        self._references: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def __iter__(self) -> Iterator[Shadow]:
        return iter(list(self._shadows.values()))

    def get(self, tensor: Tensor) -> Shadow | None:
        return self._shadows.get(tensor.untyped_storage()._cdata) if self._shadows else None

    def put(self, tensor: Tensor, shadow: Shadow) -> None:
        self._shadows[self._key(tensor)] = shadow

    def drop(self, tensor: Tensor) -> None:
        self._shadows.pop(tensor.untyped_storage()._cdata, None)

    def note_parameter(self, tensor: Tensor) -> None:
        self._parameters.add(self._key(tensor))

    def is_parameter(self, tensor: Tensor) -> bool:
        """Also for a view of one, or its `data`."""
        return tensor.untyped_storage()._cdata in self._parameters

    def retain(self, is_kept: Callable[[Shadow], bool]) -> None:
        self._shadows = {key: shadow for key, shadow in list(self._shadows.items()) if is_kept(shadow)}

    def clear(self) -> None:
        for table in self._references, self._shadows, self._parameters:
            table.clear()

    def _key(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self._references:
            self._references[key] = weakref.ref(storage, lambda _: self._forget(key))
        return key

    def _forget(self, key: int) -> None:
        self._references.pop(key, None)
        self._parameters.discard(key)
        if (shadow := self._shadows.pop(key, None)) is not None:
            self._on_death(shadow)
