"""Runs a script or a module in this process, as `python` would."""

import argparse
import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import CodeType, ModuleType, TracebackType

from fixed_inductor.cli.errors import UsageError
from fixed_inductor.cli.gate import Command


class ScriptCommand(Command):
    """A command that watches a script run."""

    operands = "(SCRIPT | -m MODULE) [ARGS ...]"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
        parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    def run_script(self, options: argparse.Namespace) -> int:
        """Returns the exit status. An exception that ends the script is printed, and not raised.

        The script stays `__main__` and keeps its `sys.argv` and `sys.path`: its exit handlers are yet to run.
        """
        command = options.command[1:] if options.command[:1] == ["--"] else options.command
        if not command:
            raise UsageError(f"{self.name} needs a script, or -m and a module")
        target = command[0]
        if not options.is_module and not os.path.exists(target):
            raise UsageError(f"no such script: {target}")
        sys.argv = list(command)
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        try:
            exec(_load(target, main, is_module=options.is_module), vars(main))
        except SystemExit as stop:
            if stop.code is None or isinstance(stop.code, int):
                return int(stop.code or 0)
            print(stop.code, file=sys.stderr)
            return 1
        except (Exception, KeyboardInterrupt) as error:
            traceback = _from_script(error.__traceback__)
            if traceback is None and isinstance(error, ImportError | OSError):
                raise UsageError(f"cannot run {target}: {error}") from None
            sys.excepthook(type(error), error.with_traceback(traceback), traceback)
            return 130 if isinstance(error, KeyboardInterrupt) else 1
        return 0


def _load(target: str, main: ModuleType, *, is_module: bool) -> CodeType:
    """Finds the code, and sets up `main` for it. The public functions of `runpy` would take `main` away afterwards."""
    path = os.path.abspath(target)
    if is_module:
        sys.path[0] = os.getcwd()
        _, spec, code = runpy._get_module_details(target)  # type: ignore[attr-defined]
        sys.argv[0] = spec.origin
    elif pkgutil.get_importer(path) is not None:  # A folder or a zip file.
        sys.path[0] = path
        _, spec, code = runpy._get_main_module_details()  # type: ignore[attr-defined]
    else:
        sys.path[0], main.__file__ = os.path.dirname(os.path.realpath(path)), path
        if path.endswith(".pyc"):
            return SourcelessFileLoader("__main__", path).get_code("__main__")  # type: ignore[return-value]
        main.__loader__ = loader = SourceFileLoader("__main__", path)
        return loader.source_to_code(loader.get_data(path), path)
    main.__spec__, main.__file__, main.__loader__, main.__package__ = spec, spec.origin, spec.loader, spec.parent
    return code


def _from_script(traceback: TracebackType | None) -> TracebackType | None:
    ours = (__name__, "runpy", "importlib._bootstrap", "importlib._bootstrap_external")
    while traceback is not None and traceback.tb_frame.f_globals.get("__name__") in ours:
        traceback = traceback.tb_next
    return traceback
