"""The settings that the checking commands share: their flags, and `[tool.fixed-inductor]` in pyproject.toml."""

import argparse
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from fixed_inductor.base import Action, Settings
from fixed_inductor.cli.errors import UsageError
from fixed_inductor.cli.formats import FORMATS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Config:
    """What the flags and the project's file ask for together."""

    backend: Settings
    check: bool
    #: The checkout, which holds the user's own files.
    root: Path
    strict: bool = False
    baseline: Path | None = None
    update_baseline: bool = False
    diff: bool = False
    format: str = "text"
    output: Path | None = None


#: Each is a flag and a key of the table: its type or its choices, and its help.
_OPTIONS: dict[str, tuple[Any, str]] = {
    "action": (get_args(Action), "what to do on a finding (default: fix)"),
    "ignore": (list, "rules to switch off"),
    "opt-in": (list, "report-only rules that may also repair"),
    "check": (bool, "fail on any finding, or if nothing was checked"),
    "strict": (bool, "check, and also fail on any code that was not analysed"),
    "baseline": (Path, "check, and accept the findings that this file lists"),
    "diff": (bool, "show the change that each repair makes"),
    "format": (tuple(FORMATS), "the summary's format (default: text)"),
    "output": (Path, "write the summary to a file"),
}
_FLAG_FORMS: dict[Any, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    Path: {"type": Path, "metavar": "FILE"},
    list: {"type": lambda text: text.replace(",", " ").split(), "action": "extend", "metavar": "RULE,..."},
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    for name, (kind, about) in _OPTIONS.items():
        parser.add_argument(f"--{name}", dest=name, help=about, **_FLAG_FORMS.get(kind, {"choices": kind}))
    parser.add_argument("--update-baseline", action="store_true", help="write this run's findings to the baseline")


def resolve(options: argparse.Namespace, *, always_checks: bool) -> Config:
    """A flag takes the place of its key."""
    flags = {name: value for name in _OPTIONS if (value := getattr(options, name)) is not None}
    values = _project_settings() | flags
    if options.update_baseline and "baseline" not in values:
        raise UsageError("--update-baseline needs --baseline FILE, or the key baseline in pyproject.toml")
    if flags.get("strict") or "baseline" in flags:
        values["check"] = flags.get("check", True)
    values.setdefault("check", always_checks or values.get("strict", False) or "baseline" in values)
    values |= {name: value.absolute() for name, value in values.items() if isinstance(value, Path)}
    others = {name: value for name, value in values.items() if name not in ("action", "ignore", "opt-in")}
    root = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    return Config(_backend_settings(values), root=root, update_baseline=options.update_baseline, **others)


def _backend_settings(values: dict[str, Any]) -> Settings:
    try:
        return Settings.checked(values.get("action", "fix"), values.get("ignore", ()), values.get("opt-in", ()))
    except ValueError as error:
        raise UsageError(error) from None


def _project_settings() -> dict[str, Any]:
    """From the first pyproject.toml in the working directory or above it."""
    candidates = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    if (path := next(filter(Path.is_file, candidates), None)) is None:
        return {}
    try:
        values = {key: _value(key, value, path.parent) for key, value in _table(path).items()}
        _backend_settings(values)
    except (OSError, ValueError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from None
    return values


def _table(path: Path) -> dict[str, Any]:
    tools = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {})
    if not isinstance(tools, dict) or not isinstance(table := tools.get("fixed-inductor", {}), dict):
        raise ValueError("[tool.fixed-inductor] must be a table")
    for name in tools.keys() - {"fixed-inductor"}:
        if name.lower().replace("_", "-") == "fixed-inductor":
            raise ValueError(f"[tool.{name}] must be spelled [tool.fixed-inductor]")
    return table


def _value(key: str, value: Any, folder: Path) -> Any:
    if key not in _OPTIONS:
        raise ValueError(f"unknown key {key!r} in [tool.fixed-inductor]; the keys are {', '.join(_OPTIONS)}")
    kind = _OPTIONS[key][0]
    if kind is bool:
        is_valid, expected = isinstance(value, bool), "true or false"
    elif kind is Path:
        is_valid, expected = isinstance(value, str) and value.isprintable() and value != "", "the name of a file"
    elif kind is list:
        is_valid, expected = isinstance(value, list), "a list of rule names"
    else:
        is_valid, expected = value in kind, f"one of {', '.join(kind)}"
    if not is_valid:
        raise ValueError(f"{key} in [tool.fixed-inductor] must be {expected}, not {value!r}")
    return folder / value if kind is Path else value
