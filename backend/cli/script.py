"""Runs a script or a module in this process, as `python` would."""

import os
import runpy
import sys
from collections.abc import Sequence
from types import TracebackType


class MissingScript(Exception):
    """There is no such script or module."""


def run_as_main(target: str, arguments: Sequence[str], *, is_module: bool) -> int:
    """Returns the exit status. An exception that ends the script is printed, and not raised."""
    if not is_module and not os.path.exists(target):
        raise MissingScript(f"no such script: {target}")
    argv, path = sys.argv, sys.path[:]
    sys.argv = [target, *arguments]
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return int(stop.code or 0)
        print(stop.code, file=sys.stderr)
        return 1
    except (Exception, KeyboardInterrupt) as error:
        traceback = _from_script(error.__traceback__)
        if traceback is None and isinstance(error, ImportError | OSError):
            raise MissingScript(f"cannot run {target}: {error}") from None
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    finally:
        sys.argv, sys.path[:] = argv, path
    return 0


def _from_script(traceback: TracebackType | None) -> TracebackType | None:
    while traceback is not None and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        traceback = traceback.tb_next
    return traceback
