"""Runs a program forward and backward, on inputs of its own."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fixed_inductor.backend import DefectWarning

Program = Callable[..., Any]


def compiled(program: Program, backend: Any, **settings: Any) -> Program:
    """In a compiler that has forgotten all else. `settings` go to `torch.compile`."""
    torch.compiler.reset()
    return torch.compile(program, backend=backend, **{"fullgraph": True, **settings})


def copied(inputs: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), inputs)


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def forward_and_backward(
    program: Program, inputs: Sequence[Any], loss_scale: float = 1.0
) -> tuple[list[Tensor], list[Tensor]]:
    """The results, and the gradients of the inputs that require one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DefectWarning)
        results = tensors(program(*inputs))
    leaves, tracked = ([x for x in each if x.requires_grad] for each in (tensors(inputs), results))
    if not leaves or not tracked:
        return results, [torch.zeros_like(x) for x in leaves]
    upstream = [_upstream(result, loss_scale) for result in tracked]
    return results, [*torch.autograd.grad(tracked, leaves, upstream, materialize_grads=True)]


def evaluate(program: Program, inputs: Sequence[Any], backend: Any = None, **settings: Any) -> list[Tensor]:
    """The results on a copy of `inputs`, then the gradients. With no backend, in eager mode."""
    run = program if backend is None else compiled(program, backend, **settings)
    results, gradients = forward_and_backward(run, copied(inputs))
    assert_no_rule_failed(backend)
    return [x.detach() for x in (*results, *gradients)]


def assert_no_rule_failed(backend: Any) -> None:
    if failures := [gap for gap in getattr(backend, "not_analysed", ()) if gap.kind == "rule failure"]:
        raise AssertionError(f"{failures[0].filename}:{failures[0].lineno}: {failures[0].reason}")


def in_float64(inputs: Any) -> Any:
    def widen(x: Tensor) -> Tensor:
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    return tree_map_only(Tensor, widen, inputs)


def is_close(got: Sequence[Tensor], want: Sequence[Tensor], rtol: float, atol: float) -> bool:
    pairs = zip(got, want, strict=True)
    return all(a.shape == b.shape and torch.allclose(a.double(), b.double(), rtol, atol) for a, b in pairs)


def _upstream(result: Tensor, scale: float) -> Tensor:
    """Uneven, so that a wrong gradient cannot cancel, and exact in every floating-point dtype."""
    steps = torch.arange(result.numel(), device=result.device) % 3 + 1
    return (steps * (scale / 4)).view(result.shape).to(result.dtype)
