"""The rules, one to a file, and what a rule outside this package is written with."""

import importlib
import pkgutil
from functools import cache

from fixed_inductor.patterns.core.edit import replace
from fixed_inductor.patterns.core.pattern import Op, Var
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.widen import widen

__all__ = ["Defect", "Op", "Repair", "Rule", "Value", "Var", "builtin_rules", "replace", "widen"]


@cache
def builtin_rules() -> tuple[Rule, ...]:
    """The rule of each file in this folder, by name."""
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    names = {module.__name__ for module in modules}
    return tuple(sorted((rule() for rule in Rule.__subclasses__() if rule.__module__ in names), key=lambda r: r.name))
