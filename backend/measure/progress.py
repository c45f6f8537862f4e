"""Says what a run is doing, once it has turned out to be a long one."""

import sys
import threading
import time

_PATIENCE_SECONDS = 5.0


class Progress:
    """A context manager. A run that ends within a few seconds prints nothing."""

    def __init__(self, title: str) -> None:
        self._title, self._phase, self._is_long = title, "", False
        self._start = time.monotonic()
        self._timer = threading.Timer(_PATIENCE_SECONDS, self._lose_patience)
        self._lock = threading.Lock()

    def __enter__(self) -> "Progress":
        self._timer.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._timer.cancel()
        self._timer.join()

    def begin(self, phase: str) -> None:
        with self._lock:
            self._phase = phase
            self._say()

    def _lose_patience(self) -> None:
        with self._lock:
            self._is_long = True
            self._say()

    def _say(self) -> None:
        if self._is_long and self._phase:
            print(f"{self._title}: {self._phase} ({time.monotonic() - self._start:.0f} s)", file=sys.stderr, flush=True)
