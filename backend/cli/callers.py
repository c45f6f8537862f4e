"""For a line in a library, finds the user's own line that led there."""

import inspect
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

from fixed_inductor.patterns.location import Location, installed_name


class Callers(dict[Location, Location]):
    """The user's own files are those under `root` that are neither installed nor part of Python or of this package."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self._root = root
        self._is_own_file: dict[str, bool] = {}

    def note(self, stacks: Iterable[list[Location]]) -> None:
        """Each stack has its innermost line first, and goes on in the stack that is running now."""
        running = next(filter(self._is_own, _script_stack()), None)
        for stack in stacks:
            caller = next(filter(self._is_own, stack), running)
            if caller is not None and caller != stack[0] and stack[0].lineno:
                self.setdefault(stack[0], caller)

    def _is_own(self, at: Location) -> bool:
        if at.filename not in self._is_own_file:
            path = Path(at.filename).resolve()
            is_library = installed_name(str(path)) or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
            self._is_own_file[at.filename] = not is_library and path.is_relative_to(self._root) and path.is_file()
        return self._is_own_file[at.filename]


def _script_stack() -> Iterator[Location]:
    """Innermost first, without this package's frames and whatever started the command."""
    for frame, lineno in traceback.walk_stack(inspect.currentframe()):
        module = str(frame.f_globals.get("__name__"))
        if module == "fixed_inductor.cli.script":
            return
        if not module.startswith("fixed_inductor."):
            yield Location(frame.f_code.co_filename, lineno)
