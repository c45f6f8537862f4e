"""`verify`: eager mode, stock Inductor and this backend, measured against the repaired program in float64."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from fixed_inductor.base import DEFAULTS, Settings
from fixed_inductor.measure.comparison import Measurement, Verification
from fixed_inductor.measure.float64 import Float64Mode
from fixed_inductor.measure.metrics import median_seconds, peak_bytes
from fixed_inductor.measure.progress import Progress
from fixed_inductor.measure.results import Results, named_tensors, to_differentiate, upstream_gradient
from fixed_inductor.measure.scanning import Scanner
from fixed_inductor.measure.trial import Trial
from fixed_inductor.passes.adapters.isolation import Model, compiled_apart, eager_randomness, one_at_a_time
from fixed_inductor.recorder import Recorder
from fixed_inductor.report import describe_error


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
    leaves = _named_leaves(model, args, kwargs, trial)
    with eager_randomness(), Progress("verify") as progress:
        progress.begin("computing the reference in float64")
        try:
            with compiled_apart(model, _ReferenceBackend(settings)) as run:
                want, reference_raised = _reference(_Pass(run, trial, leaves), float64), None
        except Exception as error:
            want, reference_raised = None, describe_error(error)
        for name, variant in variants.items():
            progress.begin(f"compiling with {name}" if variant else "running in eager mode")
            try:
                with compiled_apart(model, variant) as run:
                    rows.append(_measure(name, _Pass(run, trial, leaves), want, progress))
            except Exception as error:
                rows.append(Measurement(name, raised=describe_error(error)))
                errors.append(error)
        if len(errors) == len(rows):
            raise errors[0]
        scanner = Scanner(settings)
        if backend.findings:
            progress.begin("measuring each finding")
            # The rows have told of any error. What ran before it has its evidence.
            with (
                contextlib.suppress(Exception),
                compiled_apart(model, scanner) as run,
                _Pass(run, trial, leaves).prepared() as step,
            ):
                step()
    return Verification(
        rows,
        scanner.examiner.with_evidence(backend.findings),
        backend.not_analysed,
        sorted(float64.unpromoted),
        reference_raised,
    )


class _Pass:
    """A forward and backward pass of `run`."""

    def __init__(self, run: Model, trial: Trial, leaves: dict[str, Tensor]) -> None:
        self._run, self._trial, self._leaves = run, trial, leaves
        self._upstream: list[Tensor] = []

    @contextlib.contextmanager
    def prepared(self) -> Iterator[Callable[[], Results]]:
        """Yields the pass, whose results are valid until the trial's state is restored on exit."""
        with self._trial.inputs() as (args, kwargs), contextlib.ExitStack() as hooks:
            reached: list[Tensor] = []
            for leaf in self._leaves.values():
                leaf.grad = None
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(reached.append))

            def run() -> Results:
                outputs = dict(named_tensors(self._run(*args, **kwargs), "result"))
                if not reached:  # A training step has made its own backward pass.
                    self._backward(to_differentiate(outputs))
                gradients = {name: leaf.grad for name, leaf in self._leaves.items() if leaf.grad is not None}
                for leaf in self._leaves.values():
                    leaf.grad = None
                return Results(outputs, gradients)

            yield run

    def _backward(self, outputs: list[Tensor]) -> None:
        if outputs and self._leaves:
            self._upstream = self._upstream or [*map(upstream_gradient, outputs)]  # Made once, and so not measured.
            torch.autograd.backward(outputs, self._upstream, inputs=list(self._leaves.values()))


def _named_leaves(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], trial: Trial) -> dict[str, Tensor]:
    """The tensors that get gradients, as the user knows them."""
    owner = getattr(model, "__self__", model)
    parameters = owner.named_parameters() if isinstance(owner, nn.Module) else ()
    arguments = (named for name, x in kwargs.items() for named in named_tensors(x, name))
    names = {id(x): name for name, x in (*named_tensors(args, "args"), *arguments, *parameters)}
    leaves = (x for x in trial.tensors if x.is_leaf and x.requires_grad)
    return {names.get(id(x), f"tensor {index}, of shape {list(x.shape)}"): x for index, x in enumerate(leaves)}


class _ReferenceBackend(Recorder):
    def _compile(self, gm: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        return self._pipeline.interpret(gm, example_inputs)


def _reference(each: _Pass, float64: Float64Mode) -> Results:
    with each.prepared() as step:
        with float64.active():
            results = step()
        return results.as_reference(float64.exact)


def _measure(name: str, each: _Pass, want: Results | None, progress: Progress) -> Measurement:
    def timed() -> float:
        with each.prepared() as step:
            start = _now()
            step()
            return _now() - start

    with each.prepared() as step:
        row = step().measured(name, want)
    progress.begin(f"timing {name}")
    seconds = median_seconds(timed)
    with each.prepared() as step:
        return dataclasses.replace(row, seconds=seconds, peak_bytes=peak_bytes(step))


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
