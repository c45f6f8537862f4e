"""One launch of a Triton kernel as a `Program`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.kernels.rewrite import Edit, Rewritten, rewrite
from fixed_inductor.patterns.kernels.source import Function, Launch, Reader
from fixed_inductor.patterns.kernels.value import KernelValue
from fixed_inductor.patterns.location import Location
from fixed_inductor.patterns.value import Call, Program
from fixed_inductor.patterns.verdicts import Defect, Repair


class Kernel(Program):
    """Its values stay as they are. An edit is recorded, and goes into the source of a copy.

    `validate` raises if an edited source is no kernel any more.
    """

    shows_edits = False

    def __init__(
        self,
        function: Function,
        arguments: Mapping[str, Any],
        integers: Mapping[str, int],
        read: Reader,
        grid: tuple[int | None, ...] = (),
        launched_at: Sequence[Location] = (),
        validate: Callable[[Rewritten], None] = lambda rewritten: None,
    ) -> None:
        super().__init__()
        self.function, self.arguments, self.integers, self.read = function, arguments, integers, read
        self.grid, self._launched_at, self._validate = grid, launched_at, validate
        self._changes: list[list[Edit]] = []

    @cached_property
    def values(self) -> list[KernelValue]:
        """The data flow, in program order. Raises `UnreadableKernel` if it cannot be followed."""
        from fixed_inductor.patterns.kernels.tracer import trace  # It needs Triton, which the graph rules do not.

        values = trace(self, Launch(self.function, self.arguments, self.integers, self.read, self.grid))
        for value in values:
            value.outer_frames = [self.function.location, *self._launched_at]
        return values

    def __iter__(self) -> Iterator[KernelValue]:
        return iter(self.values)

    @property
    def repaired(self) -> Rewritten | None:
        """The source with all the changes, or None if there are none."""
        edits = [edit for change in self._changes for edit in change]
        return rewrite(edits) if edits else None

    @contextmanager
    def edit(self) -> Iterator[list[Edit]]:
        change: list[Edit] = []
        self._changes.append(change)
        try:
            yield change
            if change and (repaired := self.repaired):
                self._validate(repaired)
        except BaseException:
            self.revert(change)
            raise

    def record(self, *edits: Edit) -> None:
        self._changes[-1] += edits

    def revert(self, change: list[Edit]) -> None:
        latest = self._changes.pop()
        assert latest is change, "changes are undone in reverse order"

    def diff(self, change: list[Edit]) -> str:
        return rewrite(change).diff if change else ""


@dataclass(frozen=True)
class KernelDefect:
    """What `Rule.check_kernel` returns."""

    #: The line to report, which may be in a helper and in another file.
    location: Location
    problem: str
    #: What `edits` achieve.
    repair: str
    edits: tuple[Edit, ...]
    #: Why the kernel is to be left as it is, if it is.
    doubt: str | None = None
    #: Further lines on which a comment may silence the rule.
    related: tuple[Location, ...] = ()

    def as_verdict(self, kernel: Kernel) -> Defect:
        place = KernelValue(kernel, Call(ops.OUTPUT, "output"), 0)
        place.outer_frames = [self.location, *self.related, *kernel.values[-1].frames]
        return Defect(place, self.problem, self.doubt or Repair(self.repair, lambda: kernel.record(*self.edits)))
