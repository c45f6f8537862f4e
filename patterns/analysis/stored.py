"""Makes an analysis of a function of a value."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fixed_inductor.patterns.value import Number, Value

F = TypeVar("F", bound=Callable[..., Any])


def stored(analysis: F) -> F:
    """Keeps the answer for each value until an edit changes something that it was derived from.

    `analysis` takes a value and hashable arguments. It may call itself on the value's operands or users, to any depth.
    It must have no effects, because a deep call is unwound and made again.
    """

    @functools.wraps(analysis)
    def ask(value: Value, *arguments: Any) -> Any:
        if isinstance(value, Number):
            return analysis(value, *arguments)
        return value.flow.memo.answer((analysis, value, *arguments))

    return cast(F, ask)
