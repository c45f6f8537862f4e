"""Measures the region of each finding on the tensors that reach it, before and after its repair, against float64."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fixed_inductor.measure.deviation import chunks, deviation, worst_element
from fixed_inductor.measure.float64 import Float64Mode
from fixed_inductor.measure.results import upstream_gradient
from fixed_inductor.passes.regions import Code, Region
from fixed_inductor.passes.review import Evidence, Finding

log = logging.getLogger("fixed_inductor")


class _Errors(NamedTuple):
    """Of the worst result."""

    #: In the L2 norm, which hides a few bad elements, and many small ones.
    whole: float
    worst_element: float
    #: The share of the elements that are off by more than `_FAR_OFF` of their own size.
    far_off: float


_FAR_OFF = 0.25
#: A defect shows if a figure is above its limit, and the repair divides it by `_GAIN`. Rounding stays below these.
_LIMITS, _GAIN = _Errors(0.01, _FAR_OFF, 0.1), 4
_NONE, _NOT_FINITE = _Errors(0.0, 0.0, 0.0), _Errors(math.inf, math.inf, 1.0)


class Examiner:
    """Keeps the worst evidence for each rule and line."""

    def __init__(self) -> None:
        self._worst: dict[tuple[str, str, int], Evidence | None] = {}
        self._has_stopped = False

    def stop(self) -> None:
        self._has_stopped = True

    def __call__(self, region: Region, *inputs: Any) -> None:
        if self._has_stopped or not all(_has_data(x) for x in tree_leaves(inputs) if isinstance(x, Tensor)):
            return
        try:
            evidence = _measure(region, inputs)
        except Exception:  # Such as too little memory for float64. The finding stands, with no evidence.
            log.debug("%s:%s: %s: nothing was measured", *region.key[1:], region.key[0], exc_info=True)
            return
        self._worst[region.key] = worse(evidence, self._worst.get(region.key))

    def with_evidence(self, findings: Iterable[Finding]) -> list[Finding]:
        """Those that show come first."""
        return manifest_first(
            dataclasses.replace(x, evidence=self._worst.get((x.rule, x.filename, x.lineno))) for x in findings
        )


def manifest_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: not (finding.evidence and finding.evidence.manifest))


def _has_data(x: Tensor) -> bool:
    """Not so a meta tensor, one that a compiler traces with, or one inside `vmap`."""
    is_transformed = torch._C._functorch.is_functorch_wrapped_tensor(x) or torch._is_functional_tensor(x)
    return type(x) in (Tensor, nn.Parameter) and not x.is_meta and not is_transformed


def worse(a: Evidence | None, b: Evidence | None) -> Evidence | None:
    if a is None or b is None:
        return a or b
    deciding = [x for x in (a, b) if x.manifest] or [a, b]
    headroom = min((x.headroom for x in deciding if x.headroom is not None), default=None)
    return dataclasses.replace(max(a, b, key=lambda x: (x.manifest, x.error_before)), headroom=headroom)


def _measure(region: Region, inputs: Sequence[Any]) -> Evidence | None:
    state = _random_state(inputs)
    want = _in_float64(region.after or region.before, inputs)
    if not want or not all(map(torch.equal, state, _random_state(inputs))):
        return None  # Two runs of dropout cannot be compared.
    after = _errors(region.after, inputs, want) if region.after else None
    try:
        before = _errors(region.before, inputs, want)
    except RuntimeError as error:
        if "without overflow" not in str(error):
            raise
        before = _NOT_FINITE  # It has a constant that its dtype cannot hold.
    if region.after and math.isfinite(before.whole) and _breaks_gradient(region.before, inputs):
        before = before if _breaks_gradient(region.after, inputs) else _NOT_FINITE

    figures = zip(before, after or _NONE, _LIMITS, strict=True)
    shows = math.isinf(before.whole) or any(old > max(limit, _GAIN * new) for old, new, limit in figures)
    headroom = _headroom(region, inputs)
    if shows and headroom is not None and headroom > 1:
        headroom = None  # Something else in the region has failed first.
    if after is None and not shows and headroom is None:
        return None  # Float64 has a wrong scale or a wrap too, so it is no witness for code that has no repair.
    return Evidence(shows, before.whole, after.whole if after else None, headroom)


def _errors(code: Code, inputs: Sequence[Any], want: list[Tensor]) -> _Errors:
    with torch.no_grad():
        results = _run(code, inputs)
    worst = _NONE
    for got, exact in itertools.starmap(torch.broadcast_tensors, zip(results, want, strict=True)):
        measured = deviation(got, exact)
        far_off = sum(int(((a - b).abs() > _FAR_OFF * b.abs()).sum()) for a, b in chunks(got, exact))
        figures = measured.error, worst_element(got, exact, measured.typical), far_off / (got.numel() or 1)
        worst = _Errors(*map(max, worst, figures))
    return worst


def _breaks_gradient(code: Code, inputs: Sequence[Any]) -> bool:
    """Whether a gradient has a NaN or an infinity, as that of `p * log(p)` can while its value is sound."""
    if not torch.is_grad_enabled():
        return False
    fresh = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in inputs]
    leaves = [x for x in fresh if isinstance(x, Tensor) and x.requires_grad]
    # The user's hooks, such as those of checkpointing, must not see these tensors.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        results = [x for x in _run(code, fresh) if x.requires_grad] if leaves else []
        upstream = [*map(upstream_gradient, results)]
        gradients = torch.autograd.grad(results, leaves, upstream, allow_unused=True) if results else ()
    return any(x is not None and not x.isfinite().all() for x in gradients)


def _headroom(region: Region, inputs: Sequence[Any]) -> float | None:
    if region.endangered is None:
        return None
    factors = []
    for values, (low, high) in zip(_in_float64(region.endangered, inputs), region.bounds, strict=True):
        if not (values := values[values.isfinite()]).numel():
            continue
        if region.fails_when == "small":
            factors.append(values.abs().min().item() / low)
        else:
            ends = (high, values.max().item()), (abs(low), -values.min().item())
            factors += [limit / peak for limit, peak in ends if peak > 0]
    return min(factors, default=None)


def _in_float64(code: Code, inputs: Sequence[Any]) -> list[Tensor]:
    mode = Float64Mode()
    with torch.no_grad(), mode.active():
        results = _run(code, inputs)
    return [mode.exact(x) for x in results]


def _run(code: Code, inputs: Sequence[Any]) -> list[Tensor]:
    """On copies, since the code may write to its inputs."""
    results = code(*(x.clone() if isinstance(x, Tensor) else x for x in inputs))
    return [x for x in tree_leaves(results) if isinstance(x, Tensor)]


def _random_state(inputs: Sequence[Any]) -> list[Tensor]:
    devices = dict.fromkeys(x.device for x in inputs if isinstance(x, Tensor) and not x.is_cpu)
    return [torch.get_rng_state(), *(torch.get_device_module(device).get_rng_state(device) for device in devices)]
