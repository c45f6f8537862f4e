"""The rules' own documentation, for the command and for docs/rules.md."""

from collections.abc import Sequence

from fixed_inductor.patterns import Rule
from fixed_inductor.report import format_table

_INTRODUCTION = """\
<!-- Generated from the rules' docstrings: fixed-inductor rules --markdown > docs/rules.md -->

# Rules

A rule that "reports" also repairs once `opt_in` names it. [Usage](usage.md) explains how to switch a rule off, or
silence it on one line."""


def listing(rules: Sequence[Rule]) -> str:
    """One line for each rule."""
    return format_table([[rule.name, _default(rule), rule.summary] for rule in rules])


def section(rule: Rule) -> str:
    """All about one rule, in Markdown."""
    return f"## {rule.name}\n\n{rule.documentation}\n\n**To mend the source,** {_literal(rule.advice)}."


def page(rules: Sequence[Rule]) -> str:
    rows = [[f"[{rule.name}](#{rule.name})", _default(rule), rule.summary.replace("|", r"\|")] for rule in rules]
    table = "\n".join(f"| {' | '.join(row)} |" for row in [["rule", "by default", "defect"], ["---"] * 3, *rows])
    return "\n\n".join([_INTRODUCTION, table, *map(section, rules)])


def _default(rule: Rule) -> str:
    return "reports" if rule.opt_in else "repairs"


def _literal(text: str) -> str:
    """Advice is plain text, in which Markdown would take a pair of asterisks for emphasis."""
    return text.replace("*", r"\*") if text.count("*") > 1 else text
