"""Writes a program one statement at a time, and puts random surroundings between the statements.

A program is source text, so that a failure shrinks to a few lines that can be read and run.
"""

import contextlib
import copy
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from fixed_inductor.lowering.quantized_tensor import quantize

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
#: Hypothesis favours the constants of whatever modules are loaded. So far out there are none, and a seed fixes a run.
_FAR = 3**25


def saturated(x, dtype):
    """A cast that clamps. To FP8, it passes infinities and the gradient straight through."""
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    if not dtype.is_floating_point:
        return x.clamp(info.min, info.max).to(dtype)
    return torch.where(x.isfinite(), x.detach().clamp(info.min, info.max) + (x - x.detach()), x).to(dtype)


def hidden(scores, mask, number):
    """A fill as fused attention reads it: see docs/limits.md. No score is lower, and a NaN that it hides may spread."""
    return scores.masked_fill(mask, number).masked_fill(mask & ~mask.all(-1, keepdim=True), -math.inf) + 0 * scores


GLOBALS = {"torch": torch, "F": F, "copy": copy, "math": math, "quantize": quantize}
GLOBALS |= {"saturated": saturated, "hidden": hidden}

VIEWS = [
    "{x}.clone()",
    "{x}[None][0]",
    "{x}.flatten().view({x}.shape)",
    "{x}.transpose(0, -1).contiguous().transpose(0, -1)",
    "{x}.expand({x}.shape)",
    "{x}.flip(-1)",
    "{x}.to({x}.dtype)",
    "{x}.to({x}.dtype, copy=True)",
    "{x}.detach()",
]
MASKS = ["{x} * {mask}", "torch.where({mask}, {x}, 0)", "{x}.masked_fill({mask}, -math.inf)"]
WRITES = [
    "{x}[0] = 0",
    "{x}[..., -1] = 1",
    "{x}[{mask}] = -math.inf",
    "{x}.masked_fill_({mask}, 0)",
    "{x}.mul_(2)",
    "{x} += 1",
    "{x}[1:].neg_()",
    "{x}.copy_({x}.flip(0))",
    "{x}.detach().clamp_(min=0)",
]
NO_GRAD = "with torch.no_grad(): "
READERS = ["{x}", "{x}[0]", "{x} * 2", "{x}.float()", "{x}.float().sum()", "{x}.isfinite()"]
READERS += ["({x}.float().abs() < {x}.abs().amax(-1, keepdim=True)).all(-1)"]


@dataclass(frozen=True, repr=False)
class Program:
    source: str
    #: The source as it was meant, where a repair changes the meaning on purpose.
    meant: str
    inputs: tuple
    #: For each statement that was meant otherwise, the rule whose defect it is.
    owners: dict

    def mended_by(self, rules):
        """The source as it was meant, but with the defects of all other rules left in."""
        pairs = zip(self.source.split("\n"), self.meant.split("\n"), strict=True)
        return "\n".join(meant if self.owners.get(line.strip()) in rules else line for line, meant in pairs)

    def __repr__(self):
        inputs = (f"# x{i}: {x.dtype} {[*x.shape]}{' with grad' * x.requires_grad}" for i, x in enumerate(self.inputs))
        return "\n".join(["", *inputs, self.source])


def define(source):
    exec(source, scope := dict(GLOBALS))
    return scope["program"]


class Draft:
    """Values are names in the source. Each statement is run as it is written, so its dtype and shape are known."""

    def __init__(self, draw):
        self._draw = draw
        self.rows, self.columns = self.pick((4, 8), (3, 16), (6, 64))
        self.autocast = self.pick(*[None] * 6, FP16, BF16)
        self._generator = torch.Generator().manual_seed(self.pick(*range(256)))
        self._scope, self._inputs, self._lines, self._results, self._pending = dict(GLOBALS), [], [], [], []
        #: The result of an earlier defect, which the next one takes for its data.
        self.upstream = None
        #: The rule whose defect is being written.
        self.rule, self._owners = None, {}

    def pick(self, *options):
        """Shrinks to the first."""
        return options[self._draw(st.integers(_FAR, _FAR + len(options) - 1)) - _FAR]

    def __getitem__(self, name):
        return self._scope[name]

    def random(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def integers(self, low, high, *shape, dtype=torch.int64):
        return torch.randint(low, high, shape, generator=self._generator, dtype=dtype)

    def input(self, tensor):
        name = f"x{len(self._inputs)}"
        self._inputs.append(tensor)
        self._scope[name] = tensor.clone()
        return name

    def floats(self, dtype, *shape, sizes=(1, 0.1, 10, 100)):
        """An input, or the result of an earlier defect. By default it is a matrix."""
        shape = shape or (self.rows, self.columns)
        if self.upstream is not None and self[self.upstream].shape == shape:
            name, self.upstream = self.upstream, None
            return self.let(f"{name}.to({dtype})")
        values = (self.random(*shape) * self.pick(*sizes)).to(dtype)
        return self._surround(self.input(values.requires_grad_(self.pick(True, True, False))))

    def mask(self, *shape):
        return self.input(self.random(*shape) > 0.5)

    def let(self, *spellings, meant=None, is_private=False):
        """A new value, in one of its spellings and in its surroundings. A private one gets no reader or `no_grad`."""
        scope = "" if is_private else self.pick(*[""] * 24, NO_GRAD)
        return self._surround(self.plain(*spellings, meant=meant, scope=scope), is_private)

    def plain(self, *spellings, meant=None, scope=""):
        name, written = f"v{len(self._lines)}", self.pick(*spellings)
        self.do(f"{scope}{name} = {written}", f"{scope}{name} = {meant or written}")
        return name

    def do(self, statement, meant=None):
        with torch.no_grad(), torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
            exec(meant or statement, self._scope)
        self._lines.append((statement, meant or statement))
        if meant not in (None, statement):
            self._owners[statement] = self.rule

    def returns(self, *names):
        self._results += names

    def _surround(self, x, is_private=False):
        if self._pending and self.pick(False, True):
            self._write(self._pending.pop())
        if not isinstance(self[x], torch.Tensor) or self[x].dim() == 0:
            return x
        match self.pick(*[None] * 14, "view", "view", "mask", "write", "write", "later write", "reader", "store"):
            case "view":
                scope = "" if is_private else self.pick("", "", NO_GRAD)
                return self._surround(self.plain(self.pick(*VIEWS).format(x=x), scope=scope), is_private)
            case "mask" if self[x].dtype in (FP16, BF16, FP32):
                return self.plain(self.pick(*MASKS).format(x=x, mask=self.mask(*self[x].shape)))
            case "write":
                self._write(x := self.plain(f"{x}.clone()", x))
            case "later write":
                self._pending.append(x)
            case "reader" if not is_private:
                with contextlib.suppress(RuntimeError):  # FP8 has few ops.
                    self.returns(self.plain(self.pick(*READERS).format(x=x)))
            case "store" if not is_private:
                self.do(f"{self.input(torch.zeros(self[x].shape, dtype=self[x].dtype))}.copy_({x}.detach())")
        return x

    def _write(self, x):
        write = self.pick(*WRITES)
        with contextlib.suppress(RuntimeError):  # Not every dtype takes every write.
            self.do(write.format(x=x, mask="{mask}" in write and self.mask(*self[x].shape)))

    def finish(self):
        while self._pending:
            self._write(self._pending.pop())
        return Program(*map(self._source, zip(*self._lines, strict=True)), tuple(self._inputs), self._owners)

    def _source(self, lines):
        lines = [*lines, f"return {', '.join(self._results)}"]
        if self.autocast is not None:
            lines = [f"with torch.autocast('cpu', {self.autocast}):", *(f"    {line}" for line in lines)]
        return "\n    ".join([f"def program({', '.join(f'x{i}' for i in range(len(self._inputs)))}):", *lines])
