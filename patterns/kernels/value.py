"""An expression of a Triton kernel as a `Value`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from fixed_inductor.patterns.kernels.source import Constant, Memory, Site
from fixed_inductor.patterns.location import Location
from fixed_inductor.patterns.value import Call, Input, Program, Value

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
_DTYPES |= {"fp8e4nv": torch.float8_e4m3fn, "fp8e4b8": torch.float8_e4m3fnuz, "int1": torch.bool}
_DTYPES |= {"fp8e5": torch.float8_e5m2, "fp8e5b16": torch.float8_e5m2fnuz}
_DTYPES |= {f"{u}int{bits}": getattr(torch, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)}

#: The shape of a block whose rank is not known.
UNKNOWN_SHAPE = (-1,) * 9


class Expression(NamedTuple):
    """What a site gave, and what each variable held there."""

    value: KernelValue
    variables: Mapping[str, KernelValue]


class KernelValue(Value):
    """What one expression computes, in one call of its function. A block is a tensor, and a constant a number."""

    def __init__(self, kernel: Program, call: Call, index: int, site: Site | None = None) -> None:
        self.flow, self.call, self._index, self.site = kernel, call, index, site
        self.inputs: list[KernelValue] = [operand.argument for operand in call.operands]
        #: Triton's type of an element, which may be a pointer. None where it is not known, and for constants.
        self.type: Any = None
        self.block: tuple[int, ...] = ()
        self.constant: Constant | None = None
        #: Whether Triton computes it while compiling, though its value is not known here.
        self.is_constexpr = False
        #: For an argument: its name, and its value if that is an integer or a tensor.
        self.parameter: str | None = None
        self.integer: int | torch.SymInt | None = None
        self.memory: Memory | None = None
        #: The expression that names its dtype, where the source has one.
        self.dtype_site: Site | None = None
        #: Values with one number are computed alike, and differ at most in shape.
        self.number = 0
        self.readers: list[KernelValue] = []
        #: The reads of its `.dtype`.
        self.type_readers: list[KernelValue] = []
        #: The kernel's `def`, and the lines that launch it.
        self.outer_frames: list[Location] = []

    @property
    def known(self) -> object:
        """The constant, or None if this is not one."""
        return self.constant.value if self.constant else None

    @property
    def is_pointer(self) -> bool:
        return self.type is not None and bool(self.type.is_ptr())

    @property
    def operands(self) -> list[Value]:
        return [*self.inputs]

    @property
    def users(self) -> list[Value]:
        return [*self.readers]

    def is_computed_like(self, other: Value) -> bool:
        return isinstance(other, KernelValue) and self.number == other.number

    @property
    def is_in_source(self) -> bool:
        return self.site is not None

    @property
    def is_inserted(self) -> bool:
        """Whether a repair has widened it."""
        return self in self.flow.widened

    @property
    def example(self) -> Any:
        return self.known if self.constant else self.integer

    @property
    def dtype(self) -> torch.dtype | None:
        return _DTYPES.get(str(self.type))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.block

    @property
    def position(self) -> int:
        return self._index

    @property
    def input(self) -> Input | None:
        return None if self.parameter is None else Input(self.parameter, None)

    @property
    def frames(self) -> list[Location]:
        sites = [self.dtype_site, self.site, *(self.site.frame.callers if self.site else ())]
        return [*(site.location for site in sites if site), *self.outer_frames]


def in_kernel(values: Iterable[Value]) -> list[KernelValue]:
    found = list(values)
    if strays := [value for value in found if not isinstance(value, KernelValue)]:
        raise TypeError(f"expected a value of a Triton kernel, not {strays[0]!r}")
    return [value for value in found if isinstance(value, KernelValue)]
