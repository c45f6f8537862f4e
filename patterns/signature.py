"""The parameters of one spelling of an op, and how a call's arguments are bound to them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

#: Where an argument sits in a call: a position or a keyword, then an index for each list that it is in.
Slot = tuple[int | str, ...]

#: Other names that torch takes for a parameter.
_ALIASES = {"self": "input", "x": "input", "axis": "dim", "keepdims": "keepdim", "ord": "p"}
_ALIASES |= dict.fromkeys(("mat2", "vec", "vec2"), "other")


class Operand(NamedTuple):
    argument: Any
    #: None if the spelling only implies the operand, as `relu` implies a floor of 0.
    slot: Slot | None
    #: False for a mask, an index or an address, which says where elements come from or go.
    is_data: bool = True


@dataclass(slots=True)
class Arguments:
    operands: list[Operand] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    #: The position or keyword by which each option was passed.
    keys: dict[str, int | str] = field(default_factory=dict)


class _Parameter(NamedTuple):
    name: str
    #: The place among the op's operands, or None for an option.
    rank: int | None
    is_data: bool
    implied: float | None


class Signature:
    """Parameters in call order, separated by spaces.

    | text | means |
    |---|---|
    | `dim` | an option |
    | `other:1` | operand 1 of the op, whatever its place in the call; a list gives several |
    | `index@1` | the same, for an operand that only selects |
    | `min:1=-inf` | an operand that is a constant unless it is given |
    | `*size` | all further positional arguments |
    | `*` | the rest is passed by keyword |
    """

    def __init__(self, text: str) -> None:
        self._positional: list[_Parameter] = []
        self._variadic: _Parameter | None = None
        self._named: dict[str, _Parameter] = {}
        takes_positions = True
        for token in text.split():
            head, _, implied = token.lstrip("*").partition("=")
            name, _, rank = head.replace("@", ":").partition(":")
            parameter = _Parameter(
                name, int(rank) if rank else None, "@" not in head, float(implied) if implied else None
            )
            if name:
                self._named[name] = parameter
            if token.startswith("*"):
                self._variadic, takes_positions = parameter if name else None, False
            elif takes_positions:
                self._positional.append(parameter)
        self._implied = {
            each.rank: [Operand(_plain(each.implied), None)]
            for each in self._named.values()
            if each.rank is not None and each.implied is not None
        }

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments | None:
        """None if there is an argument that the signature does not list."""
        bound = Arguments([], {}, {})
        operands: dict[int, list[Operand]] = {}
        given: Iterator[tuple[int | str, Any]] = chain(enumerate(args), kwargs.items())
        for key, argument in given:
            if isinstance(key, str):
                parameter = self._named.get(key) or self._named.get(_ALIASES.get(key, ""))
            else:
                parameter = self._positional[key] if key < len(self._positional) else self._variadic
            if parameter is None:
                if argument is not None:
                    return None
            elif parameter.rank is None and parameter is self._variadic and isinstance(key, int):
                bound.options[parameter.name] = (*bound.options.get(parameter.name, ()), argument)
            elif parameter.rank is None:
                bound.options[parameter.name], bound.keys[parameter.name] = argument, key
            elif argument is not None:
                parts = flatten(argument, (key,)) if isinstance(argument, list | tuple) else [(argument, (key,))]
                operands.setdefault(parameter.rank, []).extend([Operand(x, at, parameter.is_data) for x, at in parts])
        operands = self._implied | operands
        for rank in sorted(operands):
            bound.operands += operands[rank]
        return bound


def flatten(argument: Any, slot: Slot) -> Iterator[tuple[Any, Slot]]:
    """The items of nested lists, each with its slot."""
    if isinstance(argument, list | tuple):
        for index, item in enumerate(argument):
            if item is not None:
                yield from flatten(item, (*slot, index))
    else:
        yield argument, slot


def _plain(number: float) -> float:
    return int(number) if number.is_integer() else number
