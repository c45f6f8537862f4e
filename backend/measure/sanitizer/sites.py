"""Finds the line and the module that an op runs for, from Python's stack and from autograd's."""

import array
import functools
import os
import sys
import sysconfig
from collections.abc import Callable
from types import FrameType

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fixed_inductor.measure.sanitizer.events import Line, Site

_MODULE_CALL = nn.Module._call_impl.__code__
_BACKWARD_CALL = torch.autograd.graph._engine_run_backward.__code__
_NOWHERE = Site("", "<unknown>", 0)
#: How many of autograd's latest nodes keep their forward line.
_NODES = 1 << 17


class Sites:
    """Autograd numbers its nodes in each thread, so the backward pass must run in the thread of the forward pass."""

    def __init__(self) -> None:
        #: Called with an outermost module, before the first op of each of its calls.
        self.on_call: Callable[[nn.Module], None] | None = None
        #: Whether autograd derived the latest op, which then stands on no line of its own.
        self.is_derived = False
        self._call: FrameType | None = None
        self._names = WeakIdKeyDictionary()
        self._sites: dict[tuple[object, ...], Site] = {}
        self._numbers, self._forward = array.array("q", [-1]) * _NODES, [_NOWHERE] * _NODES
        self._newest, self._latest = _newest_node(), _NOWHERE

    def here(self, op: str) -> Site:
        line, calls, self.is_derived = _read_stack()
        node = torch._C._current_autograd_node()
        forward = _NOWHERE if node is None else self._forward_of(node._sequence_nr())
        if self.is_derived and forward is not _NOWHERE:
            key = (op, *forward.line, forward.module, True)
        else:
            key = (op, *line, self._module(calls) or forward.module, node is not None)
        site = self._sites.get(key) or self._sites.setdefault(key, Site(*key))
        self._claim_nodes(site)
        if self.on_call and node is None and (call := calls[-1] if calls else None) is not self._call:
            self._call = call
            if call is not None:
                self.on_call(call.f_locals["self"])
        return site

    def _claim_nodes(self, site: Site) -> None:
        """Autograd makes an op's node just before the op. A write to a view makes more, just after it."""
        newest = _newest_node()
        for number in range(max(self._newest + 1, newest - _NODES), newest + 1):
            self._numbers[number % _NODES] = number
            self._forward[number % _NODES] = site if number == newest else self._latest
        self._newest, self._latest = newest, site

    def _forward_of(self, number: int) -> Site:
        return self._forward[number % _NODES] if self._numbers[number % _NODES] == number else _NOWHERE

    def _module(self, calls: list[FrameType]) -> str:
        if not calls:
            return ""
        module = calls[0].f_locals["self"]
        if module not in self._names:
            for root in (call.f_locals["self"] for call in reversed(calls)):
                if root not in self._names:
                    for path, child in root.named_modules():
                        self._names.setdefault(child, path or type(root).__name__)
        name: str = self._names[module]
        return name


def _read_stack() -> tuple[Line, list[FrameType], bool]:
    """The user's innermost line, the calls of modules from the inside out, and whether autograd is nearer than both."""
    frame: FrameType | None = sys._getframe(2)
    line, calls, in_backward, is_derived = None, [], False, False
    while frame is not None and not (line and in_backward):
        code = frame.f_code
        if code is _MODULE_CALL:
            calls.append(frame)
        elif code is _BACKWARD_CALL:
            in_backward, is_derived = True, line is None
        elif line is None and _is_users(code.co_filename):
            line = code.co_filename, frame.f_lineno
        frame = frame.f_back
    return line or _NOWHERE.line, calls, is_derived


@functools.cache
def _is_users(filename: str) -> bool:
    def is_in(folder: str) -> bool:
        return filename.startswith(folder + os.sep)

    is_standard = is_in(sysconfig.get_path("stdlib")) and "-packages" not in filename
    return not (is_standard or is_in(os.path.dirname(torch.__file__)) or is_in(os.path.dirname(__file__)))


def _newest_node() -> int:
    return torch._C._autograd._get_sequence_nr() - 1
