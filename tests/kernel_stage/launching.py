"""Runs a program that launches kernels through Dynamo and the stages: on a GPU with Inductor, and else interpreted."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
from triton.runtime.interpreter import InterpretedFunction

from fixed_inductor import FixedInductor, scan
from fixed_inductor.passes.adapters.dry_launches import launches_without_a_gpu
from fixed_inductor.patterns.location import Location
from kernel_stage.support import DEVICE

_interpret = InterpretedFunction.run


class Case(NamedTuple):
    """`launch(kernel, *inputs)` should give `exact(*inputs)`, to within `tolerance` of its largest element."""

    launch: Callable
    kernel: object
    inputs: Callable
    exact: Callable = None
    tolerance: float = 2**-20

    def program(self):
        launch, kernel = self.launch, self.kernel
        return lambda *inputs: launch(kernel, *inputs)

    def scan(self):
        return scan(self.program(), *self.inputs("meta"))


class Interpreting(FixedInductor):
    def _compile(self, gm, example_inputs, **settings):
        return self._pipeline.analyse(gm, example_inputs)


def interpret(kernel, *args, **kwargs):
    if isinstance(kernel, triton.runtime.Autotuner):
        return interpret(kernel.fn, *args, **kwargs, **kernel.configs[-1].kwargs)
    return _interpret(InterpretedFunction(kernel.fn), *args, **kwargs)


def compiled(program, device=DEVICE, **settings):
    """The backend, and the program as it compiles it."""
    backend = (FixedInductor if device == "cuda" else Interpreting)()
    optimized = torch.compile(program, backend=backend, fullgraph=True, **settings)

    def call(*inputs):
        with launches_without_a_gpu(interpret):
            return optimized(*inputs)

    return backend, call


def is_close(got, exact, tolerance):
    return bool((got.double() - exact).abs().max() <= tolerance * exact.abs().max())


def assert_marked(findings, rule):
    assert findings and {finding.rule for finding in findings} == {rule}, findings
    assert all(Location(finding.filename, finding.lineno).text.endswith("# here") for finding in findings), findings


def assert_repaired(rule, case):
    inputs = case.inputs(DEVICE)
    exact = case.exact(*(x.double() if x.is_floating_point() else x for x in inputs))
    backend, program = compiled(case.program())
    assert is_close(program(*inputs), exact, case.tolerance), (backend.findings, backend.not_analysed)
    assert_marked(backend.findings, rule)
    assert all(finding.fixed for finding in backend.findings) and not backend.not_analysed
    assert not is_close(case.program()(*inputs), exact, case.tolerance)


def assert_reported(rule, case):
    backend, program = compiled(case.program(), "meta")
    program(*case.inputs("meta"))
    assert_marked(backend.findings, rule)
    assert not any(finding.fixed for finding in backend.findings) and not backend.not_analysed


def assert_unchanged(case):
    """A finding is allowed, and a repair is not."""
    backend, program = compiled(case.program())
    program(*case.inputs("meta"))
    assert not any(finding.fixed for finding in backend.findings), backend.findings
    assert not backend.not_analysed, backend.not_analysed


def assert_left_alone(case):
    findings = case.scan()
    assert not findings and not findings.not_analysed, findings


# Launchers and inputs that many kernels share.


def reduce_rows(kernel, x):
    out = x.new_empty(len(x), dtype=torch.float32)
    kernel[(len(x),)](x, out, x.stride(0), x.shape[1], BLOCK=triton.next_power_of_2(int(x.shape[1])))
    return out


def map_rows(kernel, x):
    out = x.new_empty(x.shape)
    kernel[(len(x),)](x, out, x.stride(0), x.shape[1], BLOCK=triton.next_power_of_2(int(x.shape[1])))
    return out


def noise(*shape, dtype=torch.float32, scale=1.0, shift=0.0, then=lambda x: x):
    """Makes one input. `then` may write to it or take a view."""
    return lambda device: (then((torch.randn(shape) * scale + shift).to(device, dtype)),)


def filled(index, number):
    def fill(x):
        x[index] = number
        return x

    return fill
