"""The contract: where stock Inductor is finite and close to float64, so is the repaired program, in every call."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from fixed_inductor.patterns import Rule
from fixed_inductor.testing.calls import Call, other_sizes, other_values
from fixed_inductor.testing.outcome import GradientThroughNan, Outcome, RandomRounding, run, run_in_float64
from fixed_inductor.testing.running import Program, assert_no_rule_failed, compiled, copied, tensors
from fixed_inductor.testing.spy import Spy

#: Stock is close to float64 within this share of a value. It is four units in the last place of bf16.
_CLOSE = 2**-5
#: Our error may be this many times stock's, and this many times what rounding does to the program as it is written.
_MARGIN = 4
_ROUNDING_TRIALS = 16
#: Where `GradScaler` starts.
_LARGEST_LOSS_SCALE = 2.0**16
#: What torch raises for inputs that a program does not take.
_REFUSALS = (RuntimeError, IndexError, ValueError)


class InputsRefused(ValueError):
    """The program raises for inputs that were given, with this backend and without it."""


def assert_keeps_contract(
    program: Program,
    *inputs: Any,
    later: Iterable[Sequence[Any]] = (),
    meant: Program | None = None,
    decode: Callable[..., Any] | None = None,
    extra_rules: Iterable[Rule] = (),
    codegen: bool = True,
    **settings: Any,
) -> Spy:
    """Compiles `program` once, and checks in a sequence of calls that no repair has made it worse than stock Inductor.

    Args:
        later: The inputs of calls that follow the first. The checker makes more from the last.
        meant: The program as it was meant, if a repair changes its meaning on purpose. It takes the same inputs.
        decode: Maps the results and gradients to what is compared, such as FP8 codes and a scale to their product.
        codegen: If false, the graph runs eagerly with and without its repairs, which takes a tenth of the time.
        settings: For `torch.compile`. With `dynamic=True`, calls with other sizes are made too.
    """
    spy = Spy(codegen, extra_rules=extra_rules)
    ours = compiled(program, spy, **settings)
    Contract(program, ours, baselines(program, codegen, **settings), meant, meant, decode).check(
        [inputs, *later], settings.get("dynamic")
    )
    assert_no_rule_failed(spy)
    return spy


def baselines(program: Program, codegen: bool, **settings: Any) -> list[Program]:
    """Stock Inductor, which may break the graph where this backend does not. With no `codegen`, the graph as it is."""
    stock = torch.compile(program, backend="inductor" if codegen else "eager", **{**settings, "fullgraph": False})
    return [stock] if codegen else [program, stock]


@dataclass
class Contract:
    """One compiled program, and what it is held to."""

    program: Program
    ours: Program
    #: A call is fine if it is fine by any of these. The cheaper ones come first.
    baselines: Sequence[Program]
    #: Where a repair changes the meaning: what gives the form of the results, and what gives their values.
    meant: Program | None = None
    exact: Program | None = None
    decode: Callable[..., Any] | None = None
    _arguments: Sequence[Any] = field(default=(), init=False)

    def check(self, given: Sequence[Sequence[Any]], dynamic: bool | None) -> None:
        for index, inputs in enumerate(given):
            if (outcome := self._check(Call(f"the inputs of call {index}", inputs))) is None:
                raise InputsRefused(f"the program does not take the inputs of call {index}")
        for index, call in enumerate(other_values(inputs)):
            self._check(call, in_place=index % 3 == 0)
        if outcome is not None and outcome.gradients:
            self._check(Call("a loss scale", inputs, _largest_safe_scale(outcome)))
            self._check(Call("a loss scale that has overflowed", inputs, math.inf))
        for call in other_sizes(inputs) if dynamic else ():
            self._check(call)

    def _check(self, call: Call, in_place: bool = False) -> Outcome | None:
        """Returns our outcome, or None if the call is none that the program takes."""
        arguments = copied(call.inputs)
        if in_place:  # As a checkpoint is loaded.
            for old, new in zip(tensors(self._arguments), tensors(arguments), strict=True):
                old.detach().copy_(new.detach())
            torch.clear_autocast_cache()  # Once a graph has raised under autocast, torch no longer does.
        else:
            self._arguments = arguments
        ours, problem = _attempt(self.ours, call, self._arguments), None
        # Where a defect changes the data, stock may be right by chance in a call that the mended source fails too.
        # Where the defect was left, no rounding brings us near that source, so its trials come last.
        order = [(self.meant, 0), *((each, _ROUNDING_TRIALS) for each in (*self.baselines, self.meant))]
        for baseline, trials in order:
            if baseline is None:
                continue
            stock = _attempt(baseline, call)
            if isinstance(stock, Outcome) and isinstance(ours, Outcome):
                problem = self._breach(call, ours, stock, trials)
            elif isinstance(stock, Outcome):
                problem = f"it raises {ours!r}"
            elif baseline is self.meant or isinstance(ours, Outcome):
                continue
            else:
                problem = None
            if problem is None:
                break
        if problem is not None:
            raise AssertionError(f"the contract is broken with {call.description}: {problem}")
        return ours if isinstance(ours, Outcome) else None

    def _breach(self, call: Call, ours: Outcome, stock: Outcome, trials: int) -> str | None:
        for aspect, got in ours.form().items():
            want = stock.form()[aspect]
            meant = want if got == want or self.meant is None else run(self.meant, call).form()[aspect]
            if len(got) != len(want) or any(x not in either for x, *either in zip(got, want, meant, strict=True)):
                return f"the {aspect} of the results are {got}, and stock's are {want}"
        if math.isinf(call.loss_scale):
            exact = (self._exact(Call("", call.inputs, scale)) for scale in (1.0, math.inf))
            is_hidden = _is_finite(ours) and not _is_finite(stock) and [*map(_is_finite, exact)] == [True, False]
            return "the gradients are finite, so a loss scaler would take the step" if is_hidden else None
        return self._loss_of_accuracy(call, ours, stock, trials)

    def _exact(self, call: Call) -> Outcome:
        with GradientThroughNan():
            return run_in_float64(self.exact or self.program, call)

    def _loss_of_accuracy(self, call: Call, ours: Outcome, stock: Outcome, trials: int) -> str | None:
        """Each step is dearer than the one before, and is taken only for the values that are still in doubt."""
        theirs = stock.values(self.decode)
        coarse = [x for x in ours.inputs if x.itemsize > 1] + (ours.results if self.decode else [])
        doubts = {
            name: _Doubt(x, theirs[name], coarse, bool(self.decode)) for name, x in ours.values(self.decode).items()
        }
        if not (doubts := {name: doubt for name, doubt in doubts.items() if doubt.differs()}):
            return None
        exact = self._exact(call).values(None if self.exact is not self.meant else self.decode)
        exact = dict(zip(theirs, exact.values(), strict=True))
        spreads = islice(self._spreads(call), trials)
        spread: dict[str, Tensor] | None = {}
        while spread is not None:
            found = {name: doubt.harm(exact[name], spread.get(name)) for name, doubt in doubts.items()}
            if not (doubts := {name: doubts[name] for name, harm in found.items() if harm}):
                return None
            spread = next(spreads, None)
        return next(f"{name}{harm}" for name, harm in found.items() if harm)

    def _spreads(self, call: Call) -> Iterator[dict[str, Tensor]]:
        """How far rounding moves each value of the program as it is written, in one trial after another."""
        try:
            centre = run_in_float64(self.program, call).values(self.decode)
        except _REFUSALS:
            return  # Some defects raise in eager mode, and are silent only when compiled.
        for seed in count():
            moved = run_in_float64(self.program, call, RandomRounding(seed)).values(self.decode)
            yield {name: (x.double() - centre[name].double()).abs().nan_to_num(0, 0) for name, x in moved.items()}


class _Doubt:
    """One tensor, as we and as stock compute it. `coarse` are tensors whose precision limits its own."""

    def __init__(self, ours: Tensor, stock: Tensor, coarse: Sequence[Tensor], has_one_scale: bool) -> None:
        self._neighbours = () if has_one_scale else (-1,)
        self._ours, self._stock = torch.atleast_1d(ours.double(), stock.double())
        self._spread = torch.zeros_like(self._ours)
        self._eps = self._tiny = 0.0
        if ours.is_floating_point():
            self._eps = max(torch.finfo(x.dtype).eps for x in (ours, *coarse) if x.is_floating_point())
            self._tiny = torch.finfo(ours.dtype).tiny

    def differs(self) -> bool:
        error = (self._ours - self._stock).abs()
        return bool((self._stock.isfinite() & ~(error <= self._eps * self._stock.abs())).any())

    def harm(self, exact: Tensor, spread: Tensor | None) -> str | None:
        """Describes an element that stock has right and we have wrong, if there is one."""
        exact = torch.atleast_1d(exact.double())
        size = exact.abs().nan_to_num(0, 0) + self._tiny
        if spread is not None:
            self._spread = self._spread.maximum(spread)
        error, stock_error = (self._ours - exact).abs(), (self._stock - exact).abs()
        # Another formula may lose a third of the digits, or the last digit of the largest in its row or a typical one.
        largest = size.amax(self._neighbours, keepdim=True)
        tolerance = self._eps ** (2 / 3) * size + self._eps * largest.maximum(_MARGIN * largest.median())
        tolerance += (exact == 0) * torch.finfo(torch.float64).eps  # As in `log(1 + tiny)`, where float64 is wrong.
        is_harmed = (stock_error <= _CLOSE * size) & ~(error <= tolerance + _MARGIN * (stock_error + self._spread))
        if not is_harmed.any():
            return None
        at = tuple(is_harmed.nonzero()[0].tolist())
        return f"{[*at]} is {self._ours[at]:.6g}, where stock gives {self._stock[at]:.6g} and float64 {exact[at]:.6g}"


def _attempt(program: Program, call: Call, arguments: Sequence[Any] | None = None) -> Outcome | Exception:
    try:
        return run(program, call, arguments)
    except _REFUSALS as error:
        return error


def _is_finite(outcome: Outcome) -> bool:
    return all(x.double().isfinite().all() for x in outcome.gradients)


def _largest_safe_scale(outcome: Outcome) -> float:
    """A loss scaler settles on the largest power of two under which nothing overflows."""
    limits = [torch.finfo(x.dtype).max for x in outcome.results if x.requires_grad]
    for x in (x for x in outcome.gradients if x.numel()):
        limits.append(torch.finfo(x.dtype).max / 2 / (x.double().abs().nan_to_num(0, 0).max().item() or 1))
    return 2.0 ** math.floor(math.log2(min([_LARGEST_LOSS_SCALE, *limits])))
