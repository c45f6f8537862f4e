"""The dispatch mode: it runs each op as the program asked, and then once more in float64."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from fixed_inductor.measure.dispatch import is_wrapper, named_arguments, view_like
from fixed_inductor.measure.sanitizer.events import Layer, Site
from fixed_inductor.measure.sanitizer.forms import Arguments, NoForm, as_list, outputs_of, run_wide
from fixed_inductor.measure.sanitizer.judge import Judge
from fixed_inductor.measure.sanitizer.ledger import Cause, Ledger
from fixed_inductor.measure.sanitizer.operators import Operator, Role, operator
from fixed_inductor.measure.sanitizer.sites import Sites
from fixed_inductor.measure.sanitizer.step import Operand, Step
from fixed_inductor.measure.sanitizer.tape import Tape
from fixed_inductor.passes.review import Gap

_SCALER_CHECK = "_amp_foreach_non_finite_check_and_unscale_"


class Sanitizer(TorchDispatchMode):
    """Unless `is_shadowing`, it only watches: the shadow starts at a NaN or infinity, and follows just that."""

    supports_higher_order_operators = True

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.is_shadowing = True
        self.sites, self.judge, self.tape = Sites(), Judge(ledger), Tape()
        self.ops = 0
        self.gaps: dict[str, Gap] = {}
        self.layers: dict[str, Layer] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            self.skipped(self.sites.here(func.name()), "the ops inside it are out of sight")
            return func(*args, **kwargs)
        if any(map(is_wrapper, types)):
            return NotImplemented
        op = operator(func)
        if op.is_composite and not op.has(Role.FOREIGN):
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if op.has(Role.IDLE):
            return self._idle(op, args, kwargs)

        site, arguments = self.sites.here(op.name), named_arguments(func, args, kwargs)
        tensors = [x for argument in arguments.values() for x in as_list(argument) if isinstance(x, Tensor)]
        if not all(map(_is_plain, tensors)):
            return self._unshadowed(site, tensors, func(*args, **kwargs))
        self.ops += 1
        shadows = [shadow for x in tensors if (shadow := self.judge.shadows.get(x))]
        is_followed = self.is_shadowing or any(x.cause and x.cause.is_pending for x in shadows)
        for x in tensors:
            self._note_parameter(x)
        operands = self._operands(op, arguments, is_followed) if is_followed or shadows else None
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if "without overflow" in str(error):
                problem = f"{op.name} is given a constant that its dtype cannot hold, and raises."
                self.judge.ledger.confirm(Cause("infinity", site, site, math.inf, problem))
            raise

        outputs = outputs_of(op, arguments, result)
        if not all(_is_plain(x) for x in outputs if isinstance(x, Tensor)):
            return self._unshadowed(site, outputs, result)
        self._record(op, args, kwargs, result, site)
        if op.name == _SCALER_CHECK:
            self._loss_scaler(arguments)
        elif is_followed or shadows or not _is_surely_finite(op, arguments, outputs):
            operands = self._operands(op, arguments, False) if operands is None else operands
            self._judge_call(op, site, arguments, operands, result, outputs, is_followed)
        return result

    def _idle(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """An op that computes nothing still has a node in autograd's graph, and a place on the tape."""
        source = args[0] if args and isinstance(args[0], Tensor) and _is_plain(args[0]) else None
        if source is None or not (source.requires_grad or self.is_shadowing):
            return op.func(*args, **kwargs)
        site, result = self.sites.here(op.name), op.func(*args, **kwargs)
        self._note_parameter(source)
        if op.func.is_view or op.stem == "_unsafe_view":
            self._record(op, args, kwargs, result, site)
        return result

    def _record(self, op: Operator, args: Any, kwargs: dict[str, Any], result: Any, site: Site) -> None:
        is_plain = all(_is_plain(x) for x in as_list(result) if isinstance(x, Tensor))
        if self.is_shadowing and is_plain and not (self.sites.is_derived or op.has(Role.FOREIGN)):
            self.tape.record(op.func, args, kwargs, result, site)

    def skipped(self, site: Site, reason: str) -> None:
        text = f"{site.op} was not shadowed, because {reason}; the shadow starts again behind it"
        self.gaps.setdefault(text, Gap("opaque op", site.filename, site.lineno, text))

    def _unshadowed(self, site: Site, tensors: list[Any], result: Any) -> Any:
        for x in tensors:
            if isinstance(x, Tensor) and not _is_plain(x):
                kind = "meta" if x.is_meta else "complex" if x.is_complex() else "not dense"
                self.skipped(site, f"its tensors are {kind}")
        return result

    def _note_parameter(self, x: Tensor) -> None:
        if x.requires_grad and (isinstance(x, nn.Parameter) or x.is_leaf) and _is_plain(x):
            self.judge.shadows.note_parameter(x)

    def _operands(self, op: Operator, arguments: Arguments, copies: bool) -> dict[int, Operand]:
        """With no `copies`, a tensor that the op overwrites is known only by whether it was finite."""
        written = {id(x) for name in op.written for x in as_list(arguments.get(name))}
        operands = {}
        for x in (x for name, argument in arguments.items() if name not in op.unread for x in as_list(argument)):
            if not isinstance(x, Tensor) or id(x) in operands:
                continue
            shadow = self.judge.shadows.get(x)
            if shadow and not shadow.describes(x):
                shadow.is_read, shadow = True, None  # Its bits are read as another dtype.
            twin = None if shadow is None or shadow.values is None else view_like(shadow.values, x)
            before = x.clone() if id(x) in written and copies else x
            if id(x) in written and not copies:
                known = shadow and shadow.deviation
                held = math.nan if known and known.has_nan else math.inf if known and known.has_infinity else 0.0
                before, twin = torch.tensor(held), None
            operands[id(x)] = Operand(x, before, shadow, twin)
        return operands

    def _judge_call(
        self,
        op: Operator,
        site: Site,
        arguments: Arguments,
        operands: dict[int, Operand],
        result: Any,
        outputs: list[Any],
        is_followed: bool,
    ) -> None:
        def read(x: Tensor, exactly: bool) -> Tensor:
            operand = operands.get(id(x)) or Operand(x, x, None, None)
            if x.is_floating_point():  # Always a copy: batch norm writes to arguments that its schema calls constant.
                return (
                    operand.twin
                    if exactly and operand.twin is not None
                    else operand.before.to(torch.float64, copy=True)
                )
            return operand.exact if exactly and takes_numbers else operand.before

        def compute(exactly: bool) -> list[Any]:
            try:
                return run_wide(op, arguments, result, lambda x, wanted: read(x, wanted and exactly))
            except NoForm as reason:
                if is_followed and (not op.has(Role.RANDOM) or op.is_attention):
                    self.skipped(site, str(reason))
                return []

        everything = list(operands.values())
        # A wrapped integer must not be used as an index, which could be out of bounds.
        takes_numbers = op.has(Role.ELEMENTWISE | Role.CASTS) or op.stem in ("cat", "stack", "sum", "clone", "where")
        is_test = op.has(Role.TESTS) or (op.has(Role.COMPARES) and any(_is_non_finite(x) for x in everything))
        is_hash = op.has(Role.READS_BITS) and all(_is_integer(x.tensor) for x in everything)
        for x in everything:
            if x.shadow and not is_test:
                x.shadow.is_read = True
        if is_test or is_hash:
            for x in outputs:
                if isinstance(x, Tensor):
                    self.judge.shadows.drop(x)
            return
        lost = [x for x in everything if not x.tensor.is_floating_point() and (x.twin is None or not takes_numbers)]
        self.judge.escape(lost if any(isinstance(x, Tensor) for x in outputs) else everything)

        is_new = not is_followed and not op.written and not any(x.shadow and x.shadow.cause for x in everything)
        exacts = compute(True) if (is_followed or is_new) and _needs_shadow(op, everything, outputs) else []
        recomputed = functools.cache(lambda: compute(False))
        written = {id(x) for name in op.written for x in as_list(arguments.get(name))}
        for index, x in enumerate(outputs):
            if not isinstance(x, Tensor) or not x.numel():
                continue
            own = _lane(arguments, operands, index) if op.has(Role.LISTS) else everything
            step = Step(
                op,
                site,
                self.sites.is_derived,
                arguments,
                own,
                x,
                _matching(exacts, index, x),
                lambda index=index, x=x: _matching(recomputed(), index, x),  # type: ignore[misc]
                id(x) in written,
                self.is_shadowing,
            )
            is_extra = index > 0 and not op.has(Role.LISTS) and not op.stem.endswith("backward")
            if is_extra and (op.has(Role.NORMALIZES) or not (x.is_floating_point() or op.has(Role.RANKS))):
                self.judge.keep(step)
                continue
            if self.is_shadowing and site.module and not site.backward and x.is_floating_point():
                self._note_layer(site.module, step)
            shadow = self.judge.judge(step)
            if self.is_shadowing and shadow.cause and shadow.cause.site is site and not step.is_derived:
                self.tape.note_failure(site.line)
            if is_extra and op.stem in ("max", "min"):
                shadow.is_read = True  # The indices count only if the program goes on to use them.

    def _note_layer(self, name: str, step: Step) -> None:
        known, measured = self.layers.get(name, Layer()), step.deviation
        headroom = torch.finfo(step.result.dtype).max / measured.peak if measured.peak else math.inf
        error = measured.error if math.isfinite(measured.error) else known.error
        self.layers[name] = Layer(error, min(known.headroom, headroom))

    def _loss_scaler(self, arguments: Arguments) -> None:
        """A scaler raises the scale until gradients overflow, and skips that step."""
        self.judge.ledger.excuse_held()
        for shadow in self.judge.shadows:
            if shadow.cause and shadow.cause.is_overflow and shadow.cause.site.backward:
                shadow.cause.is_excused = True
        for gradient in arguments["self"]:
            if checked := self.judge.shadows.get(gradient):
                self.judge.leaves(checked)
                checked.restart()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with torch.autograd.set_multithreading_enabled(False), self:
            yield


def _is_plain(x: Tensor) -> bool:
    is_dense = x.layout == torch.strided and not (x.is_nested or x.is_quantized or x._is_zerotensor() or x.is_neg())
    return is_dense and not (x.is_meta or x.is_complex())


def _is_integer(x: Tensor) -> bool:
    return not x.is_floating_point() and x.dtype != torch.bool


def _is_non_finite(x: Operand) -> bool:
    return x.shadow is not None and not x.shadow.deviation.is_finite


def _is_surely_finite(op: Operator, arguments: Arguments, outputs: list[Any]) -> bool:
    """All that watching costs: one reduction of each result that could be the first not to be finite."""
    if op.has(Role.MOVES) and all(abs(x) < 6e4 for x in arguments.values() if isinstance(x, float)):
        return True
    floats = [x for x in outputs[: 1 if op.has(Role.NORMALIZES) else None] if isinstance(x, Tensor)]
    floats = [x if x.element_size() > 1 else x.half() for x in floats if x.is_floating_point() and x.numel()]
    if len(floats) > 1 and len({x.device for x in floats}) == 1:
        floats = [torch.stack(torch._foreach_norm(floats, math.inf))]
    return all(math.isfinite(x.sum(dtype=torch.float32 if x.dtype == torch.float16 else None)) for x in floats)


def _needs_shadow(op: Operator, operands: list[Operand], outputs: list[Any]) -> bool:
    tensors = [x for x in outputs if isinstance(x, Tensor)]
    if not tensors or any(x.twin is not None for x in operands):
        return bool(tensors)
    if tensors[0].is_floating_point():
        return True
    is_narrow = tensors[0].dtype != torch.bool and tensors[0].element_size() < 8
    is_from_floats = op.has(Role.CASTS) and any(x.tensor.is_floating_point() for x in operands)
    return (
        (is_narrow and op.has(Role.WRAPS | Role.CASTS))
        or is_from_floats
        or any(x.shadow and x.shadow.cause for x in operands)
    )


def _lane(arguments: Arguments, operands: dict[int, Operand], index: int) -> list[Operand]:
    """The operands of one position of a list op."""
    chosen = (x[index % len(x)] if isinstance(x, list | tuple) and x else x for x in arguments.values())
    return [operands[id(x)] for x in chosen if id(x) in operands]


def _matching(exacts: list[Any], index: int, x: Tensor) -> Tensor | None:
    exact = exacts[index] if index < len(exacts) else None
    if not isinstance(exact, Tensor) or exact.shape != x.shape:
        return None
    return exact.double() if x.is_floating_point() else exact
