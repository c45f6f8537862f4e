"""What a rule is written with. The built-in rules, in `rules/`, use nothing else. See docs/writing-rules.md."""

import importlib
import pkgutil
from functools import cache

from fixed_inductor.patterns import events, ops
from fixed_inductor.patterns.analysis import paths
from fixed_inductor.patterns.analysis.accesses import Access, Layout
from fixed_inductor.patterns.analysis.constants import compute, limits, rounded
from fixed_inductor.patterns.analysis.facts import Facts, facts
from fixed_inductor.patterns.analysis.failures import Failure
from fixed_inductor.patterns.analysis.intervals import Range
from fixed_inductor.patterns.analysis.lookups import RowLookup
from fixed_inductor.patterns.analysis.stored import stored
from fixed_inductor.patterns.edits.kernel_source import (
    add_argument,
    keep_in_fp32,
    keep_in_int64,
    pass_copy,
    rewrite_source,
    source_of,
)
from fixed_inductor.patterns.edits.replace import (
    cast,
    insert,
    redirect,
    repeat,
    replace,
    replay,
    set_operand,
    substitute,
)
from fixed_inductor.patterns.edits.widen import widen
from fixed_inductor.patterns.graph.shifts import EPSILON
from fixed_inductor.patterns.ops import Trait
from fixed_inductor.patterns.pattern import Match, Op, Var
from fixed_inductor.patterns.rule import Rule
from fixed_inductor.patterns.value import BYTES, FP8, HALF, CannotRepair, Value, reach
from fixed_inductor.patterns.verdicts import Defect, LeftAlone, Repair, Verdict

__all__ = [
    "BYTES",
    "EPSILON",
    "FP8",
    "HALF",
    "Access",
    "CannotRepair",
    "Defect",
    "Facts",
    "Failure",
    "Layout",
    "LeftAlone",
    "Match",
    "Op",
    "Range",
    "Repair",
    "RowLookup",
    "Rule",
    "Trait",
    "Value",
    "Var",
    "Verdict",
    "add_argument",
    "builtin_rules",
    "cast",
    "compute",
    "events",
    "facts",
    "insert",
    "keep_in_fp32",
    "keep_in_int64",
    "limits",
    "ops",
    "pass_copy",
    "paths",
    "reach",
    "redirect",
    "repeat",
    "replace",
    "replay",
    "rewrite_source",
    "rounded",
    "set_operand",
    "source_of",
    "stored",
    "substitute",
    "widen",
]


@cache
def builtin_rules() -> tuple[Rule, ...]:
    """The rule of each file and package in `rules/`, by name."""
    folder = importlib.import_module(f"{__name__}.rules")
    modules = [importlib.import_module(f"{folder.__name__}.{m.name}") for m in pkgutil.iter_modules(folder.__path__)]
    members = (member for module in modules for member in vars(module).values())
    rules = [member() for member in members if isinstance(member, type) and Rule in member.__mro__[1:]]
    return tuple(sorted(rules, key=lambda rule: rule.name))
