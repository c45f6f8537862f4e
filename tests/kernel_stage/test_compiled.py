"""Users' kernels through torch.compile, which launches them only on a GPU."""

import pytest
import torch
import triton
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from fixed_inductor import FixedInductor
from kernel_stage.defective import in_helpers, looped, widened_again
from kernel_stage.support import COLUMNS, ROWS, centred, close_rows

pytestmark = pytest.mark.gpu


def liger_sparsemax(dim=-1):
    from liger_kernel.ops.sparsemax import LigerSparsemaxFunction

    return lambda x: LigerSparsemaxFunction.apply(x, dim)


def gradient(fn, x, upstream):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(fn(x), x, upstream)[0]


def two_close_entries(dtype):
    """Inputs, upstream gradient and exact gradient of rows with two entries in the support and one outside it."""
    eps = torch.finfo(dtype).eps
    rows = ([0, 0, -9], [1, 1 + eps, 5], [-eps / 2, eps / 2, 0])
    return [torch.tensor([row] * 4, dtype=dtype, device="cuda") for row in rows]


@pytest.mark.parametrize("dim", [-1, 0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_liger_sparsemax_is_exact(dtype, dim):
    x, upstream, exact = (tensor.movedim(-1, dim).contiguous() for tensor in two_close_entries(dtype))
    backend = FixedInductor()
    result = gradient(torch.compile(liger_sparsemax(dim), backend=backend, fullgraph=True), x, upstream)

    assert torch.equal(result, exact)
    assert not result.double().sum(dim).any()
    (finding,) = backend.findings
    assert (finding.rule, finding.fixed, finding.lineno) == ("premature-downcast", True, 102)
    assert finding.filename.endswith("liger_kernel/ops/sparsemax.py")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_liger_sparsemax_rounds_once(dtype):
    x = (0.1 * torch.randn(64, 1000)).to("cuda", dtype)
    upstream = (torch.randn(64, 1000) + 4).to("cuda", dtype)
    support = liger_sparsemax()(x) > 0
    mean = (upstream.double() * support).sum(-1, keepdim=True) / support.sum(-1, keepdim=True)
    exact = (upstream.double() - mean) * support

    def within_one_rounding(fn):
        return torch.allclose(gradient(fn, x, upstream).double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=2e-6)

    assert within_one_rounding(torch.compile(liger_sparsemax(), backend=FixedInductor(), fullgraph=True))
    assert not within_one_rounding(liger_sparsemax())


@pytest.mark.parametrize("dynamic", [False, None, True])
def test_loop_bounds_follow_the_shape(dynamic):
    def centre(x):
        out = torch.empty_like(x)
        looped[(ROWS,)](x, out, x.size(1), 0)
        return out

    compiled = torch.compile(centre, backend=FixedInductor(), fullgraph=True, dynamic=dynamic)
    for columns in (32, 8, 16, 1):
        x = close_rows(torch.bfloat16)[:, :columns].contiguous()
        assert torch.equal(compiled(x).double(), centred(x))


def test_liger_softmax():
    from liger_kernel.ops.softmax import LigerSoftmaxFunction

    x, upstream, exact = (tensor[:, :2].contiguous() for tensor in two_close_entries(torch.bfloat16))
    compiled = torch.compile(lambda x: LigerSoftmaxFunction.apply(x), backend=FixedInductor(), fullgraph=True)
    assert torch.equal(gradient(compiled, x, upstream), exact / 2)
    assert not torch.equal(gradient(LigerSoftmaxFunction.apply, x, upstream), exact / 2)


def test_eager_and_stock_inductor_are_unchanged_with_a_warm_cache():
    x, upstream, exact = two_close_entries(torch.bfloat16)
    shipped = gradient(liger_sparsemax(), x, upstream)
    assert not torch.equal(shipped, exact)

    with fresh_cache():
        for is_warm in (False, True):
            for backend, expected in (("inductor", shipped), (FixedInductor(), exact)):
                torch.compiler.reset()
                counters.clear()
                assert torch.equal(gradient(torch.compile(liger_sparsemax(), backend=backend), x, upstream), expected)
                assert not is_warm or counters["inductor"]["fxgraph_cache_hit"]
                assert backend == "inductor" or backend.findings
    assert torch.equal(gradient(liger_sparsemax(), x, upstream), shipped)


@pytest.mark.parametrize(("settings", "count"), [({"action": "report"}, 1), ({"ignore": ["premature-downcast"]}, 0)])
def test_settings_that_change_nothing(settings, count):
    x, upstream, _ = two_close_entries(torch.bfloat16)
    backend = FixedInductor(**settings)
    result = gradient(torch.compile(liger_sparsemax(), backend=backend), x, upstream)

    assert torch.equal(result, gradient(liger_sparsemax(), x, upstream))
    assert [finding.fixed for finding in backend.findings] == [False] * count


def test_cuda_graphs():
    x, upstream, exact = two_close_entries(torch.bfloat16)
    counters.clear()
    compiled = torch.compile(liger_sparsemax(), backend=FixedInductor(), mode="reduce-overhead", fullgraph=True)
    for scale in (1, 2, 4, 8):
        assert torch.equal(gradient(compiled, x, upstream * scale), exact * scale)
    assert not counters["inductor"]["cudagraph_skips"]


def test_autotuned_kernel_with_heuristics_and_helpers():
    configs = [triton.Config({}, num_warps=warps) for warps in (1, 4)]
    kernel = triton.autotune(configs, key=[])(triton.heuristics({"N": lambda arguments: COLUMNS})(in_helpers))

    def centre(x):
        out = torch.empty_like(x)
        kernel[(ROWS,)](x, out, x.new_empty(ROWS))
        return out

    x = close_rows(torch.bfloat16)
    assert torch.equal(torch.compile(centre, backend=FixedInductor(), fullgraph=True)(x).double(), centred(x))
    assert not torch.equal(centre(x).double(), centred(x))


def test_kernel_inside_a_triton_op():
    @torch.library.triton_op("fixed_inductor_tests::centre", mutates_args=())
    def centre(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(widened_again)[(ROWS,)](x, out, COLUMNS, COLUMNS)
        return out

    x, backend = close_rows(torch.bfloat16), FixedInductor()
    assert torch.equal(torch.compile(lambda x: centre(x), backend=backend, fullgraph=True)(x).double(), centred(x))
    assert [finding.fixed for finding in backend.findings] == [True]
    assert not torch.equal(torch.compile(lambda x: centre(x), fullgraph=True)(x).double(), centred(x))
