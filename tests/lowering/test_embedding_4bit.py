import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

from fixed_inductor.lowering.embedding_4bit import NestedStatistics, embedding_4bit
from fixed_inductor.lowering.kernels import embedding_4bit as kernels

pytest.importorskip("bitsandbytes")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BFLOAT16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)  # Triton's interpreter has no bfloat16
ROWS = 37
# (width, blocksize): every block size; rows that are whole blocks, straddle them, or begin in the middle of a byte.
LAYOUTS = [(64, 32), (192, 64), (72, 128), (12, 256), (10, 512), (33, 64), (1, 32), (1024, 1024), (96, 2048), (7, 4096)]

launch = torch.ops.fixed_inductor.embedding_4bit if DEVICE == "cuda" else kernels.embedding_4bit_triton


class Table:
    """Random codes and scales, so that every code is met."""

    def __init__(self, width=128, blocksize=64, quant_type="nf4", dtype=torch.float16, rows=ROWS, device=DEVICE):
        self.packed = torch.randint(256, ((rows * width + 1) // 2, 1), dtype=torch.uint8, device=device)
        self.absmax = torch.rand(-(-rows * width // blocksize), device=device)
        self.format = {"rows": rows, "width": width, "blocksize": blocksize, "quant_type": quant_type, "dtype": dtype}

    def lookup(self, ids):
        return embedding_4bit(ids, self.packed, self.absmax, **self.format)

    def kernel(self, ids):
        return launch(ids, self.packed.flatten(), self.absmax, **self.format)

    def bitsandbytes(self, ids):
        rows, width, blocksize, quant_type, dtype = self.format.values()
        dequantize = torch.ops.bitsandbytes.dequantize_4bit
        with torch.compiler.set_stance("force_eager"):  # its fallback would compile itself for each shape
            return F.embedding(ids, dequantize(self.packed, self.absmax, blocksize, quant_type, (rows, width), dtype))


class NestedTable(Table):
    def __init__(self, *args, magnitude=1.0, **kwargs):
        super().__init__(*args, **kwargs)
        device, blocks = self.absmax.device, len(self.absmax)
        self.bytes = torch.randint(256, (blocks,), dtype=torch.uint8, device=device)
        absmax, code = torch.rand(-(-blocks // 256), device=device), torch.rand(256, device=device) * 2 - 1
        self.nested = NestedStatistics(absmax * magnitude, code, torch.rand((), device=device) * magnitude, 256)
        self.absmax = torch.ops.bitsandbytes.dequantize_blockwise(self.bytes, *self.nested[:2], 256, torch.float32)
        self.absmax += self.nested.offset

    def lookup(self, ids):
        return embedding_4bit(ids, self.packed, self.bytes, nested=self.nested, **self.format)

    def kernel(self, ids):
        return launch(ids, self.packed.flatten(), self.bytes, *self.format.values(), *self.nested)


@pytest.fixture(autouse=True)
def interpret_without_a_gpu(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(kernels, "wrap_triton", lambda kernel: kernel)


def make_ids(*shape, device=DEVICE):
    return torch.randint(ROWS, shape, device=device)


def assert_same_bits(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert torch.equal(got.flatten().view(torch.uint8), want.flatten().view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize(("width", "blocksize"), LAYOUTS)
def test_cpu_equals_bitsandbytes(width, blocksize, quant_type, dtype):
    table, ids = Table(width, blocksize, quant_type, dtype, device="cpu"), torch.randperm(ROWS)
    assert_same_bits(table.lookup(ids), table.bitsandbytes(ids))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BFLOAT16])
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize(("width", "blocksize"), LAYOUTS)
def test_kernel_equals_bitsandbytes(width, blocksize, quant_type, dtype):
    table, ids = Table(width, blocksize, quant_type, dtype), torch.tensor([ROWS - 1, 0, 5, 5, 18, 1], device=DEVICE)
    got, want = table.kernel(ids), table.bitsandbytes(ids)
    if DEVICE == "cpu":  # where the sign of bitsandbytes' zeros depends on the path that it takes
        got, want = got + 0.0, want + 0.0
    assert_same_bits(got, want)


@pytest.mark.parametrize("path", [NestedTable.lookup, NestedTable.kernel])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BFLOAT16])
@pytest.mark.parametrize(("width", "blocksize"), [(1000, 64), (333, 32), (512, 64)])
def test_nested_statistics(width, blocksize, dtype, path):
    table, ids = NestedTable(width, blocksize, dtype=dtype), torch.arange(ROWS, device=DEVICE)[::4]
    assert_same_bits(path(table, ids), table.bitsandbytes(ids))


@pytest.mark.gpu
@pytest.mark.parametrize("magnitude", [1.0, 2.0**-123])
def test_compiled_nested_statistics_round_twice(magnitude):
    table, ids = NestedTable(4000, dtype=torch.float32, magnitude=magnitude), torch.arange(ROWS, device="cuda")
    out, (code,) = run_and_get_code(torch.compile(table.lookup, fullgraph=True), ids)
    assert_same_bits(out, table.bitsandbytes(ids))
    assert code.count(".run(") == 1


@pytest.mark.parametrize("field", ["absmax", "code", "offset"])
def test_nested_statistics_of_the_wrong_size(field):
    table = NestedTable()
    table.nested = table.nested._replace(**{field: torch.ones(5, device=DEVICE)})
    with pytest.raises(ValueError, match=f"nested.{field} must be"):
        table.lookup(make_ids(3))


def test_kernel_keeps_the_negative_zero_of_fp4():
    table = Table(quant_type="fp4")
    table.packed.fill_(0x80)
    assert table.kernel(make_ids())[:2].signbit().tolist() == [True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
def test_scales_of_every_magnitude(quant_type, dtype):
    table, ids = Table(4096, 32, quant_type, dtype), torch.arange(ROWS, device=DEVICE)
    lowest = -140 if DEVICE == "cuda" else -100  # on a CPU, bitsandbytes' subnormals depend on the instruction set
    table.absmax = torch.randn_like(table.absmax) * 2.0 ** torch.randint_like(table.absmax, lowest, 20)
    assert_same_bits(table.lookup(ids), table.bitsandbytes(ids))


@pytest.mark.parametrize("path", [Table.lookup, Table.kernel])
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
def test_ids_of_any_layout(path, view):
    table, ids = Table(), view(make_ids(4, 5))
    assert_same_bits(path(table, ids), table.bitsandbytes(ids))


@pytest.mark.parametrize("width", [128, 33])
def test_traces_with_symbolic_sizes(width):
    table, ids = Table(width), make_ids(5, 7)
    lookup = partial(embedding_4bit, **table.format | {"rows": None})
    trace = make_fx(lambda *args: lookup(*args), tracing_mode="symbolic", pre_dispatch=True)
    graph = trace(make_ids(2, 3), table.packed, table.absmax)
    assert_same_bits(graph(ids, table.packed, table.absmax), table.bitsandbytes(ids))


def test_inductor_keeps_the_rounding():
    table, ids = Table(quant_type="fp4", dtype=torch.bfloat16), make_ids(9)
    widened = torch.compile(lambda ids: table.lookup(ids).float(), fullgraph=True)
    assert_same_bits(widened(ids), table.bitsandbytes(ids).float())


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("ids", torch.Tensor.float, TypeError, "ids must be int32 or int64"),
        ("packed", torch.Tensor.char, TypeError, "packed must be uint8"),
        ("packed", lambda x: x[1:], ValueError, "take 2368 bytes and 74 scales, got 2367 and 74"),
        ("absmax", lambda x: x[1:], ValueError, "got 2368 and 73"),
        ("absmax", lambda x: x.to("meta"), ValueError, "absmax is on meta"),
        ("absmax", torch.Tensor.byte, TypeError, "nested statistics need"),
        ("quant_type", lambda _: "int4", ValueError, "must be 'nf4' or 'fp4'"),
        ("dtype", lambda _: torch.float64, TypeError, "dtype must be"),
        ("blocksize", lambda _: 0, ValueError, "must be positive"),
    ],
)
def test_bad_arguments(name, spoil, error, message):
    table = Table()
    arguments = {"ids": make_ids(3), "packed": table.packed, "absmax": table.absmax, **table.format}
    with pytest.raises(error, match=message):
        embedding_4bit(**arguments | {name: spoil(arguments[name])})


@pytest.mark.parametrize("width", [1, 128])
@pytest.mark.parametrize("bad", [-1, ROWS, 2**62])
def test_id_out_of_range_raises_on_cpu(width, bad):
    with pytest.raises(IndexError):
        Table(width, device="cpu").lookup(torch.tensor([0, bad]))


@pytest.mark.skipif(DEVICE == "cuda", reason="only the interpreter runs on past a device-side assertion")
def test_kernel_reads_nothing_outside_the_table():
    table = Table()
    table.absmax = F.pad(table.absmax, (2, 2), value=torch.nan)[2:-2]
    assert not table.kernel(torch.tensor([-1, ROWS, 2**40])).isnan().any()


@pytest.mark.gpu
@pytest.mark.parametrize(("wrap", "bad"), [("", 4), ("torch.compile", -1)])
def test_id_out_of_range_asserts_on_the_device(wrap, bad):
    program = f"""
import torch
from fixed_inductor.lowering.embedding_4bit import embedding_4bit
torch.set_default_device("cuda")
ids, packed, absmax = torch.tensor([0, {bad}]), torch.ones(128, dtype=torch.uint8), torch.ones(4)
{wrap}(embedding_4bit)(ids, packed, absmax, width=64, blocksize=64, quant_type="nf4", dtype=torch.half).cpu()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "device-side assert" in result.stderr
    assert "embedding id out of range" in result.stdout + result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "quant_type"), [(4096, "nf4"), (33, "fp4")])
def test_inductor_launches_one_kernel_directly(width, quant_type):
    table, ids = Table(width, quant_type=quant_type), make_ids(3, 23)
    out, (code,) = run_and_get_code(torch.compile(table.lookup, fullgraph=True), ids)
    assert_same_bits(out, table.bitsandbytes(ids))
    assert code.count(".run(") == code.count("embedding_4bit_kernel_0.run(") == 1
    assert "= torch.ops.fixed_inductor" not in code


@pytest.mark.gpu
def test_dynamic_shapes_compile_once():
    table = Table()
    compiled = torch.compile(table.lookup, fullgraph=True, dynamic=True)
    compiled(make_ids(2, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        out = compiled(ids := make_ids(7, 300))
    assert_same_bits(out, table.bitsandbytes(ids))
    for ids in make_ids(0, 3), make_ids(4, 5).T, make_ids(4, 5)[:, 1]:
        assert_same_bits(compiled(ids), table.bitsandbytes(ids))


@pytest.mark.gpu
@torch._inductor.config.patch({"triton.cudagraph_or_error": True})
def test_cuda_graphs():
    table = Table()
    compiled = torch.compile(table.lookup, fullgraph=True, mode="reduce-overhead")
    for ids in make_ids(4, 9):
        assert_same_bits(compiled(ids.clone()), table.bitsandbytes(ids))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_table_and_output_past_int32(compiled):
    rows = 2**20 + ROWS
    table, tail = Table(4096, rows=rows), Table(4096)
    table.packed[-len(tail.packed) :], table.absmax[-len(tail.absmax) :] = tail.packed, tail.absmax
    ids = torch.arange(rows // 2 - ROWS, rows, dtype=torch.int32, device="cuda")
    out = (torch.compile(table.lookup, fullgraph=True) if compiled else table.lookup)(ids)
    assert_same_bits(out[-ROWS:], tail.bitsandbytes(torch.arange(ROWS, device="cuda")))
