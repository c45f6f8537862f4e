"""What a rule is shown of a Triton kernel, and what it says of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import triton.language as tl

from fixed_inductor.patterns.core.location import Location
from fixed_inductor.patterns.kernels.flow import trace
from fixed_inductor.patterns.kernels.rewrite import Edit
from fixed_inductor.patterns.kernels.source import Function, Reader
from fixed_inductor.patterns.kernels.values import Constant, Value


@dataclass(frozen=True)
class Kernel:
    """One launch of a kernel."""

    function: Function
    #: The type of each argument, or its value if it is a constexpr. One that is missing here is not known.
    arguments: Mapping[str, tl.dtype | Constant]
    #: The value of each integer argument that is not a constexpr, but is the same on every run of the graph.
    integers: Mapping[str, int]
    read: Reader

    @cached_property
    def values(self) -> list[Value]:
        """The data flow, in program order. Raises `UnreadableKernel` if it cannot be followed."""
        return trace(self.function, self.arguments, self.read)


@dataclass(frozen=True)
class KernelDefect:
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
