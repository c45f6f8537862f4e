"""Reads a value as a product, so that it does not matter where a scale is applied or whether it is inverted."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.constants import compute, literal
from fixed_inductor.patterns.analysis.paths import keeps_all, origin
from fixed_inductor.patterns.analysis.stored import stored
from fixed_inductor.patterns.value import Value


@dataclass(frozen=True)
class Product:
    """`coefficient` times each factor to its power, apart from rounding and from the places of the elements."""

    coefficient: float = 1.0
    powers: Mapping[Value, int] = field(default_factory=dict)

    @property
    def numerator(self) -> list[Value]:
        return [factor for factor, power in self.powers.items() if power > 0]

    @property
    def denominator(self) -> list[Value]:
        return [factor for factor, power in self.powers.items() if power < 0]


@stored
def product(value: Value) -> Product:
    source = origin(value, keeps_all)
    if (number := literal(source)) is not None:
        return Product(number)
    parts = [(product(operand), power) for operand, power in _powers(source)]
    scales = [compute(ops.POW, part.coefficient, power) for part, power in parts]
    if not parts or None in scales:
        return Product(1.0, {source: 1})
    coefficient, powers = -1.0 if source.op is ops.NEG else 1.0, Counter[Value]()
    for (part, power), scale in zip(parts, scales, strict=True):
        coefficient *= scale or 0.0
        powers.update({factor: own * power for factor, own in part.powers.items()})
    return Product(coefficient, {factor: power for factor, power in powers.items() if power})


def _powers(value: Value) -> list[tuple[Value, int]]:
    """The operands that `value` is the product of."""
    if value.op is ops.POW:
        exponent = literal(value.operands[1])
        return [(value.operand, int(exponent))] if exponent and float(exponent).is_integer() else []
    powers = {ops.MUL: (1, 1), ops.DIV: (1, -1), ops.RECIPROCAL: (-1,), ops.NEG: (1,)}.get(value.op, ())
    return list(zip(value.operands, powers, strict=False))
