"""Lets Dynamo trace launches of Triton kernels with no GPU, and skips those that no GPU could run.

Stock Dynamo knows a kernel only if it has found a card, and never one that `TRITON_INTERPRET` has made. Autograd asks
the card's driver which arguments a kernel writes.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import TritonKernelVariable
from torch._higher_order_ops import triton_kernel_wrap
from torch._subclasses.fake_tensor import is_fake
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface

from fixed_inductor.passes.adapters import kernel_launch
from fixed_inductor.passes.adapters.kernel_copy import rewrap
from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.accesses import pointed_into
from fixed_inductor.patterns.kernels.source import UnreadableKernel

#: What becomes of a launch on CPU or meta tensors. It is given the kernel, and then the arguments of its `run`.
Launcher = Callable[..., object]


@contextlib.contextmanager
def launches_without_a_gpu(launch: Launcher) -> Iterator[None]:
    """Acts in this thread alone. Two threads must not be in it at once."""
    thread = threading.current_thread()

    def patch(owner: Any, name: str, replacement: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
        stock = getattr(owner, name)

        @torch.compiler.disable(recursive=False)
        def either(*args: Any, **kwargs: Any) -> Any:
            is_ours = threading.current_thread() is thread
            return replacement(stock, *args, **kwargs) if is_ours else stock(*args, **kwargs)

        return mock.patch.object(owner, name, either)

    @torch.compiler.disable
    def run(stock: Callable[..., Any], kernel: KernelInterface, *args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        if any(map(is_fake, tensors)):  # `wrap_triton` has let an interpreted kernel through.
            grid, _ = kwargs.pop("grid"), kwargs.pop("warmup")
            return triton_kernel_wrap.TraceableTritonKernelWrapper(_compilable(kernel), None, grid)(*args, **kwargs)
        return stock(kernel, *args, **kwargs) if _are_on_a_card(tensors) else launch(kernel, *args, **kwargs)

    interpreter = sys.modules.get("triton.runtime.interpreter")
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch(VariableBuilder, "_wrap", _wrap))
        stack.enter_context(patch(triton_kernel_wrap, "get_mutated_tensors", _written))
        for kind in (JITFunction, Autotuner, *([interpreter.InterpretedFunction] if interpreter else [])):
            stack.enter_context(patch(kind, "run", run))
        yield


def _are_on_a_card(arguments: Any) -> bool:
    return any(isinstance(x, torch.Tensor) and not (x.is_cpu or x.is_meta) for x in arguments)


def _wrap(stock: Callable[..., Any], builder: VariableBuilder, value: Any) -> Any:
    if not issubclass(type(value), KernelInterface) or isinstance(value, Heuristics):
        return stock(builder, value)
    builder.install_guards(GuardBuilder.ID_MATCH)
    return TritonKernelVariable(_compilable(value), None, None, source=builder.source)


class _StandIn(JITFunction):
    """It is never compiled. Triton's own key would refuse its helpers, which are interpreted too."""

    @property
    def cache_key(self) -> str:
        return self.src


def _compilable(launcher: KernelInterface) -> KernelInterface:
    """A kernel of the type that it would have with the interpreter off."""
    kernel = launcher
    while isinstance(kernel, Autotuner | Heuristics):
        kernel = kernel.fn
    return launcher if isinstance(kernel, JITFunction) else rewrap(launcher, _StandIn(kernel.fn))


def _written(
    stock: Callable[..., list[str]], index: int, constants: int, given: dict[str, Any], *rest: Any
) -> list[str]:
    """The tensors that a launch may write to."""
    if _are_on_a_card(given.values()):
        return stock(index, constants, given, *rest)
    table = triton_kernel_wrap.kernel_side_table
    tensors = [name for name, value in given.items() if isinstance(value, torch.Tensor)]
    try:
        kernel = kernel_launch.of_arguments(table.get_kernel(index), {**table.get_constant_args(constants), **given})
        values = [value for variant in kernel.variants for value in variant]
    except UnreadableKernel:
        return tensors
    addresses = [value.operand for value in values if value.op in (ops.STORE, ops.ATOMIC)]
    addresses += [x for value in values if value.op.is_opaque for x in value.operands if x.is_pointer]
    targets = [None if target is None else target.input for target in map(pointed_into, addresses)]
    return [name for name in tensors if any(target is None or target.name == name for target in targets)]
