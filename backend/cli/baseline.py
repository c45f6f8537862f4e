"""The file of known findings. An entry names a line by its text and its file's portable name, never by its number."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fixed_inductor.cli import files
from fixed_inductor.cli.errors import UsageError
from fixed_inductor.passes.review import Finding
from fixed_inductor.patterns.location import Location, installed_name

VERSION = 1


class _Entry(NamedTuple):
    file: str
    rule: str
    source: str

    @classmethod
    def of(cls, file: str, rule: str, source: str) -> "_Entry":
        return cls(file, rule, " ".join(source.split()))


class Baseline:
    """It is read at once, so that a bad file does not cost a whole run."""

    def __init__(self, path: Path, *, is_updated: bool) -> None:
        self.path = path.resolve()
        self._folders = Path.cwd(), self.path.parent
        if is_updated and not os.access(self.path.parent, os.W_OK):
            raise UsageError(f"cannot write the baseline {path}: its folder is missing or read-only")
        if not is_updated and not self.path.exists():
            raise UsageError(f"there is no baseline {path}; --update-baseline writes it")
        #: How many lines of the file have that text and a known finding of that rule.
        self._known = self._read()

    def split(self, findings: Sequence[Finding]) -> tuple[list[Finding], list[Finding]]:
        """The new findings, and the known ones. Of equal lines, the first in the file count as the known ones."""
        known = {(entry, at) for entry, lines in self._lines(findings).items() for at in lines[: self._known[entry]]}
        new = [x for x in findings if (self._entry(x), (x.filename, x.lineno)) not in known]
        return new, [finding for finding in findings if finding not in new]

    def unseen(self, findings: Sequence[Finding]) -> int:
        """How many known findings are not among these."""
        return (self._known - self._counts(findings)).total()

    def update(self, findings: Sequence[Finding], *, only_adds: bool) -> None:
        """With `only_adds`, several processes can each write their part."""
        try:
            with files.locked(self.path.parent):
                self._known = self._counts(findings) | (self._read() if only_adds else Counter())
                entries = [entry._asdict() | {"count": count} for entry, count in sorted(self._known.items())]
                text = json.dumps({"findings": entries, "version": VERSION}, indent=2, sort_keys=True)
                files.replace(self.path, text + "\n")
        except OSError as error:
            raise UsageError(f"cannot write the baseline {self.path}: {error.strerror}") from None

    def _read(self) -> Counter[_Entry]:
        try:
            return _entries(json.loads(self.path.read_bytes())) if self.path.exists() else Counter()
        except json.JSONDecodeError as error:
            raise UsageError(f"the baseline {self.path} is not JSON: {error}") from None
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read the baseline {self.path}: {error}") from None

    def _counts(self, findings: Sequence[Finding]) -> Counter[_Entry]:
        return Counter({entry: len(lines) for entry, lines in self._lines(findings).items()})

    def _lines(self, findings: Sequence[Finding]) -> dict[_Entry, list[tuple[str, int]]]:
        lines = defaultdict(set)
        for finding in findings:
            lines[self._entry(finding)].add((finding.filename, finding.lineno))
        return {entry: sorted(places) for entry, places in lines.items()}

    def _entry(self, finding: Finding) -> _Entry:
        code = Location(finding.filename, finding.lineno).text.partition(" #")[0]
        return _Entry.of(self._portable_name(finding.filename), finding.rule, code)

    def _portable_name(self, filename: str) -> str:
        """A module's path from its top package, wherever that is installed, or a loose file's path in its project."""
        if name := installed_name(filename):
            return name
        path = (self._folders[0] / filename).resolve()
        root = next((folder for folder in path.parents if not (folder / "__init__.py").exists()), path.parent)
        if root == path.parent:
            projects = [x for x in path.parents if (x / "pyproject.toml").exists() or (x / ".git").exists()]
            root = next(iter(projects or [x for x in path.parents if x in self._folders]), root)
        return path.relative_to(root).as_posix()


def _entries(document: Any) -> Counter[_Entry]:
    if not isinstance(document, dict) or "version" not in document:
        raise ValueError("it has no version, so it is not a baseline")
    if document["version"] != VERSION:
        raise ValueError(f"it has version {document['version']!r}, and this release reads version {VERSION}")
    if not isinstance(document.get("findings"), list):
        raise ValueError("it has no list of findings")
    known: Counter[_Entry] = Counter()
    for number, item in enumerate(document["findings"], 1):
        for key, kind in {**dict.fromkeys(_Entry._fields, str), "count": int}.items():
            if not isinstance(item, dict) or type(item.get(key)) is not kind:
                raise ValueError(f"finding {number} needs {key!r}, {'a string' if kind is str else 'an integer'}")
        if item["count"] < 1:
            raise ValueError(f"finding {number} has the count {item['count']}, which must be at least 1")
        known[_Entry.of(*(item[key] for key in _Entry._fields))] += item["count"]
    return known
