"""One launch of a Triton kernel as a `Program`."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.kernels.rewrite import Edit, Rewritten, rewrite
from fixed_inductor.patterns.kernels.source import Function, Grid, Launch, Memory, Reader, Site
from fixed_inductor.patterns.kernels.value import Expression, KernelValue
from fixed_inductor.patterns.kernels.widening import Widening
from fixed_inductor.patterns.location import Location
from fixed_inductor.patterns.value import Call, Program
from fixed_inductor.patterns.verdicts import Defect, Repair


@dataclass(frozen=True)
class Copy:
    """The graph passes a copy of an argument: a contiguous one, or one of another dtype that it then writes back."""

    parameter: str
    dtype: torch.dtype | None = None

    def __str__(self) -> str:
        name = self.parameter
        return f"-{name}={name}\n+{name}={name}." + (f"to({self.dtype})" if self.dtype else "contiguous()")


#: An edit of the source, a value to compute in a wider type, or an argument to copy.
Step = Edit | KernelValue | Copy


class Kernel(Program):
    """Its values stay as they are. An edit is recorded, and goes into the source of a copy.

    An autotuner gives one `Kernel` for each configuration. They are `variants` of each other, and share their edits.
    `Launch` describes the arguments. `validate` raises if an edited source is no kernel any more.
    """

    shows_edits = False

    def __init__(
        self,
        function: Function,
        arguments: Mapping[str, Any],
        integers: Mapping[str, int | torch.SymInt],
        read: Reader,
        grid: Grid = (),
        *,
        memory: Mapping[str, Memory] | None = None,
        is_supposed: bool = False,
        launched_at: Sequence[Location] = (),
        validate: Callable[[Rewritten], None] = lambda rewritten: None,
        variant_of: "Kernel | None" = None,
    ) -> None:
        super().__init__()
        self.function, self.arguments, self.integers, self.read = function, arguments, integers, read
        frames = variant_of.launch.frames if variant_of else {}
        self.launch: Launch = Launch(function, arguments, integers, read, grid, memory or {}, frames)
        self.is_supposed = is_supposed
        self._launched_at, self._validate = launched_at, validate
        self._changes: list[list[Step]] = variant_of._changes if variant_of else []
        self.variants: list[Kernel] = variant_of.variants if variant_of else []
        self.variants.append(self)

    @property
    def values(self) -> list[KernelValue]:
        """The data flow, in program order. Raises `UnreadableKernel` if it cannot be followed."""
        return self._trace[0]

    @property
    def expressions(self) -> dict[Site, Expression]:
        return self._trace[1]

    @cached_property
    def _trace(self) -> tuple[list[KernelValue], dict[Site, Expression]]:
        from fixed_inductor.patterns.kernels.tracer import trace  # It needs Triton, which the graph rules do not.

        values, expressions = trace(self, self.launch)
        outer_frames = [self.function.location, *self._launched_at]
        for value in values:
            value.outer_frames = outer_frames
        return values, expressions

    def __iter__(self) -> Iterator[KernelValue]:
        return iter(self.values)

    @property
    def paths(self) -> list["Kernel"]:
        """One variant for each way through the source that the configurations take."""
        return list({frozenset(variant.expressions): variant for variant in self.variants}.values())

    @property
    def has_other_paths(self) -> bool:
        return len(self.paths) > 1

    def operand_sites(self, reader: KernelValue, operand: KernelValue) -> list[Site]:
        """The expressions by which `reader` is given `operand`."""
        at = reader.site or (reader.readers[0].site if reader.op is ops.CAST else None)  # A store implies a cast.
        if at is None:
            return []
        sites, nodes = [], list(ast.iter_child_nodes(at.node))
        for node in nodes:
            site = Site(at.frame, node) if isinstance(node, ast.expr) else None
            if site in self.expressions and self.expressions[site].value is operand:
                sites.append(site)
            elif site not in self.expressions or isinstance(node, ast.Tuple):  # A keyword, or the owner of a method.
                nodes += ast.iter_child_nodes(node)
        return sites

    @property
    def repaired(self) -> Rewritten | None:
        """The source with all the changes, or None if they leave it as it is."""
        return self._rewrite([step for change in self._changes for step in change])

    @property
    def copies(self) -> list[Copy]:
        return list(dict.fromkeys(step for change in self._changes for step in change if isinstance(step, Copy)))

    @contextmanager
    def edit(self) -> Iterator[list[Step]]:
        change: list[Step] = []
        before = self.repaired
        self._changes.append(change)
        try:
            yield change
            if (after := self.repaired) and after != before:
                for variant in self.paths:
                    variant._validate(after)
            self._note_widened()
        except BaseException:
            self.revert(change)
            raise

    def record(self, *steps: Step) -> None:
        self._changes[-1] += steps

    def revert(self, change: list[Step]) -> None:
        latest = self._changes.pop()
        assert latest is change, "changes are undone in reverse order"
        self._note_widened()

    def diff(self, change: list[Step]) -> str:
        source = self._rewrite(change)
        return "\n".join([*([source.diff] if source else []), *(str(x) for x in change if isinstance(x, Copy))])

    def _rewrite(self, steps: list[Step]) -> Rewritten | None:
        edits = [step for step in steps if isinstance(step, Edit)] + self._widening(steps).edits()
        return rewrite(edits) if edits else None

    def _widening(self, steps: list[Step]) -> Widening:
        return Widening([step for step in steps if isinstance(step, KernelValue)], self.variants)

    def _note_widened(self) -> None:
        widened = self._widening([step for change in self._changes for step in change]).computed
        for variant in self.variants:
            variant.widened = widened


@dataclass(frozen=True)
class KernelDefect:
    """What `Rule.check_kernel` returns."""

    #: The line to report, which may be in a helper and in another file.
    location: Location
    problem: str
    #: What `edits` achieve.
    repair: str
    edits: tuple[Step, ...]
    #: Why the kernel is to be left as it is, if it is.
    doubt: str | None = None
    #: Further lines on which a comment may silence the rule.
    related: tuple[Location, ...] = ()

    def as_verdict(self, kernel: Kernel) -> Defect:
        place = KernelValue(kernel, Call(ops.OUTPUT, "output"), 0)
        place.outer_frames = [self.location, *self.related, *kernel.values[-1].frames]
        return Defect(place, self.problem, self.doubt or Repair(self.repair, lambda: kernel.record(*self.edits)))
