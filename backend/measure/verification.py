"""`verify`: eager mode, stock Inductor and this backend, measured against the repaired program in float64."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from fixed_inductor.base import DEFAULTS, Settings
from fixed_inductor.measure.comparison import Measurement, Verification
from fixed_inductor.measure.float64 import Float64Mode
from fixed_inductor.measure.metrics import count_non_finite, median_seconds, peak_bytes, relative_error
from fixed_inductor.measure.trial import Trial
from fixed_inductor.passes.adapters.isolation import Model, compiled_apart, eager_randomness, one_at_a_time
from fixed_inductor.recorder import Recorder


def verify(model: Model, /, *args: Any, **kwargs: Any) -> Verification:
    """Runs `model(*args, **kwargs)`, forward and backward, in eager mode, stock Inductor and this backend.

    Each is compared with the repaired program in float64. All start from the same state, random state included, and
    the model and its inputs are left as they were. A variant that raises is a row of the result, unless all do.
    """
    return verify_with(DEFAULTS, model, args, kwargs)


@one_at_a_time()
def verify_with(settings: Settings, model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verification:
    settings = dataclasses.replace(settings, action="fix")
    trial, backend, float64 = Trial(model, args, kwargs), Recorder(settings), Float64Mode()
    variants: dict[str, Any] = {"eager": None, "stock Inductor": "inductor", "fixed-inductor": backend}
    rows, errors = [], []
    with eager_randomness():
        try:
            want, reference_raised = _reference(model, trial, float64, settings), None
        except Exception as error:
            want, reference_raised = None, _describe(error)
        for name, variant in variants.items():
            try:
                with compiled_apart(model, variant) as run:
                    rows.append(_measure(name, _Pass(run, trial), want))
            except Exception as error:
                rows.append(Measurement(name, raised=_describe(error)))
                errors.append(error)
    if len(errors) == len(rows):
        raise errors[0]
    return Verification(rows, backend.findings, backend.not_analysed, sorted(float64.unpromoted), reference_raised)


@dataclass(frozen=True)
class _Results:
    outputs: list[Tensor]
    #: One for each tensor of the trial that requires a gradient, and None if it got none.
    gradients: list[Tensor | None]

    def in_float64(self, read: Callable[[Tensor], Tensor] = torch.clone) -> "_Results":
        def widen(x: Tensor) -> Tensor:
            x = read(x).detach().to_dense().cpu()
            return torch.view_as_real(x.resolve_conj()).double() if x.is_complex() else x.double()

        return _Results([*map(widen, self.outputs)], [None if x is None else widen(x) for x in self.gradients])


class _Pass:
    """A forward and backward pass of `run`."""

    def __init__(self, run: Model, trial: Trial) -> None:
        self._run, self._trial = run, trial
        self._leaves = [x for x in trial.tensors if x.is_leaf and x.requires_grad]
        self._upstream: list[Tensor] = []

    @contextlib.contextmanager
    def prepared(self) -> Iterator[Callable[[], _Results]]:
        """Yields the pass, whose results are valid until the trial's state is restored on exit."""
        with self._trial.inputs() as (args, kwargs), contextlib.ExitStack() as hooks:
            reached: list[Tensor] = []
            for leaf in self._leaves:
                leaf.grad = None
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(reached.append))

            def run() -> _Results:
                outputs = list(_tensors(self._run(*args, **kwargs)))
                if not reached:  # A training step has made its own backward pass.
                    self._backward(outputs)
                return _Results(outputs, [leaf.grad for leaf in self._leaves])

            yield run

    def _backward(self, outputs: list[Tensor]) -> None:
        if (tracked := [x for x in outputs if x.requires_grad]) and self._leaves:
            self._upstream = self._upstream or [*map(_upstream, tracked)]  # Made once, and so not measured.
            torch.autograd.backward(tracked, self._upstream, inputs=self._leaves)


class _ReferenceBackend(Recorder):
    def _compile(self, gm: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        return self._pipeline.interpret(gm, example_inputs)


def _reference(model: Model, trial: Trial, float64: Float64Mode, settings: Settings) -> _Results:
    with compiled_apart(model, _ReferenceBackend(settings)) as run, _Pass(run, trial).prepared() as step:
        with float64.active():
            results = step()
        return results.in_float64(float64.exact)


def _measure(name: str, each: _Pass, want: _Results | None) -> Measurement:
    def timed() -> float:
        with each.prepared() as step:
            start = _now()
            step()
            return _now() - start

    with each.prepared() as step:
        got = step().in_float64()
    seconds = median_seconds(timed)
    with each.prepared() as step:
        row = Measurement(name, seconds=seconds, peak_bytes=peak_bytes(step))

    if want is None or len(want.outputs) != len(got.outputs):
        values = (x for x in (*got.outputs, *got.gradients) if x is not None)
        return dataclasses.replace(row, non_finite=sum(count_non_finite(x, None) for x in values))
    outputs = list(zip(got.outputs, want.outputs, strict=True))
    gradients = list(itertools.chain.from_iterable(map(_gradient_pair, got.gradients, want.gradients)))
    return dataclasses.replace(
        row,
        output_error=max((relative_error([pair]) for pair in outputs), default=None),
        # Together, because a gradient that is zero but for rounding has no relative error of its own.
        gradient_error=relative_error(gradients) if gradients else None,
        non_finite=sum(count_non_finite(*pair) for pair in outputs + gradients),
    )


def _gradient_pair(got: Tensor | None, want: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
    """A missing gradient counts as zero."""
    if got is not None:
        yield got, torch.zeros_like(got) if want is None else want
    elif want is not None:
        yield torch.zeros_like(want), want


def _tensors(result: object) -> Iterator[Tensor]:
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, int | float):
            yield torch.tensor(leaf, dtype=torch.float64)
        elif dataclasses.is_dataclass(leaf):
            yield from _tensors([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])


def _upstream(output: Tensor) -> Tensor:
    """1 for a loss. Otherwise uneven, so that a wrong gradient cannot cancel, and exact in bf16 and fp16."""
    if output.numel() == 1:
        return torch.ones_like(output)
    generator = torch.Generator(output.device).manual_seed(0)
    steps = torch.empty(output.shape, dtype=torch.uint8, device=output.device).random_(generator=generator)
    return (steps / 256).to(output.dtype)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
