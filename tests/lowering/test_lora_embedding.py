import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

from fixed_inductor.lowering import lora_embedding as module
from fixed_inductor.lowering.kernels import lora_embedding as kernels
from fixed_inductor.lowering.lora_blocks import CHOICES, Blocks, blocks_for
from fixed_inductor.lowering.lora_embedding import lora_embedding

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BFLOAT16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)  # Triton's interpreter has no bfloat16


@pytest.fixture
def kernel(monkeypatch):
    """`lora_embedding` by way of its Triton kernel, which runs under the interpreter where there is no GPU."""
    if DEVICE == "cpu":
        monkeypatch.setattr(kernels, "wrap_triton", lambda kernel: kernel)
        monkeypatch.setattr(module, "runs_triton", lambda device: True)
    monkeypatch.setattr(module, "blocks_for", lambda *arguments: Blocks(32, 128, 8))
    return lora_embedding


def formula(ids, weight, lora_a, lora_b, scale=1.0, *, padding_idx=None, lora_padding_idx=None):
    return F.embedding(ids, weight, padding_idx) + (F.embedding(ids, lora_a, lora_padding_idx) @ lora_b) * scale


def make_tables(rows=11, width=40, rank=4, dtype=torch.float32):
    """Adapters are transposed views, as they are in a model."""
    make = partial(torch.randn, dtype=dtype, device=DEVICE)
    return make(rows, width), make(rank, rows).T, make(width, rank).T


def make_ids(*shape, rows=11, dtype=torch.int64):
    return torch.randint(rows, shape, dtype=dtype, device=DEVICE)


def assert_rounded_once(got, ids, tables, scale=1.0):
    """Within half a unit in the last place of the exact value, plus the error of a float32 sum."""
    exact = formula(ids, *(table.double() for table in tables), scale)
    magnitude = formula(ids, *(table.double().abs() for table in tables), abs(scale))
    assert got.shape == exact.shape
    assert ((got - exact).abs() <= exact.abs() * torch.finfo(got.dtype).eps / 2 + magnitude * 1e-6).all()


def assert_exact_gradients(fn, dtype, needed=(True, True, True), **padding):
    """Small whole numbers keep every sum exact in any order and any dtype."""
    whole = partial(torch.randint, -1, 2, dtype=dtype, device=DEVICE)
    ids = (torch.arange(34, device=DEVICE) % 11).view(2, 17)
    tables, grad = (whole((11, 24)), whole((5, 11)).T, whole((24, 5)).T), whole((2, 17, 24))

    def gradients(fn, dtype):
        leaves = [table.detach().to(dtype).requires_grad_(flag) for table, flag in zip(tables, needed, strict=True)]
        fn(ids, *leaves, 0.5, **padding).backward(grad.to(dtype))
        return [leaf.grad for leaf in leaves]

    torch.testing.assert_close(
        gradients(fn, dtype), gradients(formula, torch.float64), rtol=0, atol=0, check_dtype=False
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BFLOAT16])
@pytest.mark.parametrize(("width", "rank"), [(1, 1), (40, 0), (64, 16), (300, 20), (4200, 30), (2200, 8)])
def test_values(kernel, dtype, width, rank):
    ids, tables = make_ids(3, 23), make_tables(width=width, rank=rank, dtype=dtype)
    out = kernel(ids, *tables, 0.3)
    assert out.dtype == dtype
    assert_rounded_once(out, ids, tables, 0.3)


TUNED = sorted(
    {
        (sizes, choices.rank, blocks)
        for sizes, ranks in CHOICES.items()
        for choices in ranks
        for blocks in filter(None, [*choices.by_count.values(), choices.any_count])
    }
)


@pytest.mark.parametrize(("sizes", "rank", "blocks"), TUNED, ids=str)
def test_each_tuned_choice(kernel, sizes, rank, blocks, monkeypatch):
    monkeypatch.setattr(module, "blocks_for", lambda *arguments: blocks)
    result, product = ({2: torch.float16, 4: torch.float32}[size] for size in sizes)
    ids, (weight, *adapter) = make_ids(70), make_tables(width=1100, rank=rank - 1, dtype=product)
    tables = weight.to(result), *adapter
    assert_rounded_once(kernel(ids, *tables, 0.3), ids, tables, 0.3)


@pytest.mark.parametrize(
    ("count", "rank", "dtype", "pays"),
    [
        (1, 16, torch.bfloat16, True),
        (8192, 16, torch.float32, True),
        (8192, 128, torch.bfloat16, True),
        (256, 128, torch.bfloat16, False),
        (8192, 512, torch.bfloat16, False),
        (8192, 64, torch.float32, False),
        (8192, 16, torch.float64, False),
    ],
)
def test_the_shape_chooses_between_kernel_and_formula(count, rank, dtype, pays):
    weight, lora_a, _ = (table.cpu() for table in make_tables(rank=rank, dtype=dtype))
    assert (blocks_for(make_ids(count).cpu(), weight, lora_a, dtype) is not None) == pays


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_choice_is_traced_with_no_guard_on_the_count(dynamic):
    def steps(ids, weight, lora_a):
        return ids * blocks_for(ids, weight, lora_a, torch.float16).steps

    tables = make_tables(rank=16, dtype=torch.float16)[:2]
    compiled, ids = torch.compile(steps, backend="eager", fullgraph=True, dynamic=dynamic), make_ids(5000)
    assert torch.equal(compiled(ids, *tables), ids * (4 if dynamic else 16))
    with torch.compiler.set_stance("fail_on_recompile" if dynamic else "default"):
        assert torch.equal(compiled(ids := make_ids(3), *tables), ids * (4 if dynamic else 1))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, 0],
        lambda x: x[:0],
        lambda x: x[:, 2],
        lambda x: x.T,
        lambda x: x[:1, :1].expand(3, 2),
        torch.Tensor.int,
    ],
    ids=["scalar", "empty", "strided", "transposed", "expanded", "int32"],
)
def test_ids_of_any_layout(kernel, view):
    ids, tables = view(make_ids(4, 5)), make_tables()
    assert_rounded_once(kernel(ids, *tables), ids, tables)


@pytest.mark.parametrize(
    "view", [torch.Tensor.contiguous, lambda x: x.T.contiguous().T, lambda x: x.repeat_interleave(2, 1)[:, 1::2]]
)
def test_tables_of_any_layout(kernel, view):
    ids, tables = make_ids(9), [view(table) for table in make_tables()]
    assert_rounded_once(kernel(ids, *tables), ids, tables)


def test_float32_adapters_promote_a_half_table(kernel):
    ids, (weight, lora_a, lora_b) = make_ids(9), make_tables()
    tables = weight.half().requires_grad_(), lora_a, lora_b
    out = kernel(ids, *tables)
    assert out.dtype == torch.float32
    assert_rounded_once(out, ids, tables)
    assert torch.autograd.grad(out.sum(), tables[0])[0].dtype == torch.float16


def test_autocast_takes_the_product_in_its_dtype(kernel):
    ids, (weight, lora_a, lora_b) = make_ids(9), make_tables()
    with torch.autocast(DEVICE, torch.float16):
        out = kernel(ids, weight.half(), lora_a.requires_grad_(), lora_b.requires_grad_())
        want = formula(ids, weight.half(), lora_a, lora_b)
    assert out.dtype == want.dtype
    assert_rounded_once(out, ids, (weight.half(), lora_a.half(), lora_b.half()))
    got, want = (torch.autograd.grad(y.sum(), (lora_a, lora_b)) for y in (out, want))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BFLOAT16])
@pytest.mark.parametrize("padding", [{}, {"padding_idx": 0}, {"padding_idx": -1, "lora_padding_idx": 3}])
def test_gradients(kernel, dtype, padding):
    assert_exact_gradients(kernel, dtype, **padding)


@pytest.mark.parametrize("needed", [(True, False, False), (False, True, False), (False, False, True)])
def test_only_needed_gradients(kernel, needed):
    assert_exact_gradients(kernel, torch.float32, needed)


def test_no_ids_give_zero_gradients(kernel):
    tables = [table.requires_grad_() for table in make_tables()]
    assert not any(grad.any() for grad in torch.autograd.grad(kernel(make_ids(0, 3), *tables).sum(), tables))


def test_float64_follows_the_formula():
    ids, tables = make_ids(9), make_tables(dtype=torch.float64)
    assert torch.equal(lora_embedding(ids, *tables, 0.3), formula(ids, *tables, 0.3))


@pytest.mark.parametrize("shape", [(), (3, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_operator_of_an_exported_program_runs_without_a_card(dtype, shape):
    ids, tables = make_ids(*shape).cpu(), [table.cpu() for table in make_tables(dtype=dtype)]
    out = torch.ops.fixed_inductor.lora_embedding(ids, *tables, 0.3, -1, -1)
    assert out.dtype == dtype
    assert_rounded_once(out, ids, tables, 0.3)


def test_traces_with_symbolic_sizes():
    tables = make_tables()
    trace = make_fx(lambda *args: lora_embedding(*args, 2.0, padding_idx=1), tracing_mode="symbolic", pre_dispatch=True)
    graph, ids = trace(make_ids(2, 3), *tables), make_ids(5, 7)
    assert_rounded_once(graph(ids, *tables), ids, tables, 2.0)


def test_compiled_gradients():
    compiled = torch.compile(lora_embedding, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    assert_exact_gradients(compiled, torch.bfloat16, padding_idx=2, lora_padding_idx=-1)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("ids", torch.Tensor.float, TypeError, "ids must be int32 or int64"),
        ("weight", torch.Tensor.long, TypeError, "weight must be floating point"),
        ("weight", torch.Tensor.flatten, ValueError, "weight must have two dimensions"),
        ("lora_a", torch.Tensor.t, ValueError, r"got \[11, 40\], \[4, 11\] and \[4, 40\]"),
        ("lora_b", torch.Tensor.t, ValueError, "as `.T`"),
        ("lora_b", torch.Tensor.half, TypeError, "must have one dtype"),
        ("lora_b", lambda x: x.to("meta"), ValueError, "lora_b is on meta"),
        ("scale", lambda _: torch.ones(()), TypeError, "scale must be a Python number"),
        ("padding_idx", lambda _: 11, ValueError, "padding_idx is 11, but the table has 11 rows"),
        ("lora_padding_idx", lambda _: -12, ValueError, "lora_padding_idx is -12"),
    ],
)
def test_bad_arguments(name, spoil, error, message):
    arguments = dict(zip(("ids", "weight", "lora_a", "lora_b"), (make_ids(3), *make_tables()), strict=True))
    with pytest.raises(error, match=message):
        lora_embedding(**arguments | {name: spoil(arguments.get(name))})


@pytest.mark.parametrize("bad", [-1, 11])
def test_id_out_of_range_raises_on_cpu(bad):
    with pytest.raises(IndexError):
        lora_embedding(torch.tensor([0, bad]), *(table.cpu() for table in make_tables()))


@pytest.mark.skipif(DEVICE == "cuda", reason="only the interpreter runs on past a device-side assertion")
def test_kernel_reads_nothing_outside_the_tables(kernel):
    tables = [F.pad(table, (0, 0, 1, 1), value=torch.nan)[1:-1] for table in make_tables()]
    assert not kernel(torch.tensor([-1, 11, 2**40]), *tables).isnan().any()


@pytest.mark.gpu
@pytest.mark.parametrize(("wrap", "bad"), [("", -1), ("torch.compile", 11)])
def test_id_out_of_range_asserts_on_the_device(wrap, bad):
    program = f"""
import torch
from fixed_inductor.lowering.lora_embedding import lora_embedding
tables = [torch.ones(shape, device="cuda") for shape in ((11, 40), (11, 4), (4, 40))]
{wrap}(lora_embedding)(torch.tensor([0, {bad}], device="cuda"), *tables).cpu()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "device-side assert" in result.stderr
    assert "embedding id out of range" in result.stdout + result.stderr


@pytest.mark.gpu
def test_inductor_launches_one_kernel_directly():
    ids, tables = make_ids(3, 23), make_tables(width=1024, rank=16, dtype=torch.bfloat16)
    out, (code,) = run_and_get_code(torch.compile(lora_embedding, fullgraph=True), ids, *tables, 0.3)
    assert_rounded_once(out, ids, tables, 0.3)
    assert code.count(".run(") == code.count("lora_embedding_kernel_0.run(") == 1
    assert "= torch.ops.fixed_inductor" not in code


@pytest.mark.gpu
def test_dynamic_shapes_compile_once():
    compiled, tables = torch.compile(lora_embedding, fullgraph=True, dynamic=True), make_tables()
    compiled(make_ids(2, 3), *tables, 0.3)
    with torch.compiler.set_stance("fail_on_recompile"):
        ids = make_ids(7, 300)
        assert_rounded_once(compiled(ids, *tables, 0.3), ids, tables, 0.3)
    for ids in make_ids(0, 3), make_ids(4, 5).T, make_ids(4, 5)[:, 1]:
        assert_rounded_once(compiled(ids, *tables, 0.3), ids, tables, 0.3)


@pytest.mark.gpu
@torch._inductor.config.patch({"triton.cudagraph_or_error": True})
def test_cuda_graphs():
    compiled, tables = torch.compile(lora_embedding, fullgraph=True, mode="reduce-overhead"), make_tables()
    for ids in make_ids(4, 9):
        assert_rounded_once(compiled(ids.clone(), *tables), ids, tables)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_table_and_output_past_int32(compiled):
    rows = 2**19 + 8
    tables = make_tables(rows, 4096, 16, torch.float16)
    ids = torch.arange(rows, dtype=torch.int32, device="cuda")
    out = (torch.compile(lora_embedding, fullgraph=True) if compiled else lora_embedding)(ids, *tables)
    weight, lora_a, lora_b = tables
    assert_rounded_once(out[-16:], ids[:16], (weight[-16:], lora_a[-16:], lora_b))
