"""Also covers `quant-state-copy` on bitsandbytes' own modules, which take one path or the other by their width."""

import copy

import bitsandbytes as bnb
import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch._inductor.utils import run_and_get_code

from fixed_inductor.patterns import RowLookup
from fixed_inductor.testing import assert_left_alone, snapshot
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy

RULE = "whole-table-dequant"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
IDS = torch.tensor([[0, 39, 7], [7, 20, 1]])
H, BF, F32 = torch.float16, torch.bfloat16, torch.float32


def embedding(kind, width, dtype, device, blocksize=64, nested=False):
    module = getattr(bnb.nn, f"Embedding{kind.upper()}")(40, width, dtype=dtype)
    options = {"blocksize": blocksize, "compress_statistics": nested, "quant_type": kind}
    module.weight = bnb.nn.Params4bit(torch.randn(40, width).to(dtype), module=module, **options)
    return module.to(device)


def bits(x):
    return x.contiguous().view(torch.uint8)


MODULES = [
    ("nf4", 128, H, 64, False, "quant-state-copy"),
    ("fp4", 256, BF, 128, False, "quant-state-copy"),
    ("nf4", 128, F32, 64, True, "quant-state-copy"),
    ("nf4", 100, BF, 64, False, RULE),
    ("fp4", 33, F32, 64, True, RULE),
    ("nf4", 1000, F32, 64, True, RULE),
    ("fp4", 96, H, 4096, False, RULE),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "width", "dtype", "blocksize", "nested", "rule"), MODULES)
def test_the_shipped_modules_compile_whole_and_keep_their_bits(kind, width, dtype, blocksize, nested, rule, device):
    module, ids, spy = embedding(kind, width, dtype, device, blocksize, nested), IDS.to(device), Spy()
    want, state = module(ids), copy.deepcopy(module.weight.quant_state)
    (got,) = evaluate(module, [ids], spy)
    assert torch.equal(bits(got), bits(want))
    assert [(finding.rule, finding.fixed) for finding in spy.findings] == [(rule, True)]
    assert f"[40, {width}]" not in spy.after[0]
    assert rule != RULE or "bitsandbytes::" not in spy.after[0]
    assert module.weight.quant_state == state


@pytest.mark.parametrize("device", DEVICES)
def test_gathered_bytes_and_scales_are_fused_with_no_finding(device, monkeypatch):
    monkeypatch.setattr(RowLookup, "has_kernels", True)
    weight, spy = embedding("nf4", 128, H, device).weight, Spy(codegen=device == "cuda")

    def mended(ids, packed, absmax):
        rows = packed.view(40, 64)[ids].view(-1, 1), absmax.view(40, 2)[ids].flatten()
        return torch.ops.bitsandbytes.dequantize_4bit.default(*rows, 64, "nf4", (*ids.shape, 128), H)

    inputs = (IDS - 5).to(device), weight.data, weight.quant_state.absmax
    assert torch.equal(bits(evaluate(mended, inputs, spy, dynamic=True)[0]), bits(mended(*inputs)))
    assert "fixed_inductor::embedding_4bit" in spy.after[0] and not spy.findings


@pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")
@pytest.mark.parametrize(("width", "nested"), [(128, False), (100, True)])
def test_the_shipped_module_is_fused_with_dynamic_shapes(width, nested, monkeypatch):
    monkeypatch.setattr(RowLookup, "has_kernels", True)
    module, spy = embedding("nf4", width, F32, "cpu", nested=nested), Spy(codegen=False)
    compiled = torch.compile(module, backend=spy, fullgraph=True, dynamic=True)
    assert all(torch.equal(compiled(ids), module(ids)) for ids in (IDS, torch.randint(40, (5, 9))))
    assert not spy.not_analysed and not any("bitsandbytes::" in graph for graph in spy.after)
    with pytest.raises(IndexError):
        compiled(IDS + 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "nested"), [(128, False), (100, False), (100, True)])
@pytest.mark.parametrize("settings", [{}, {"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_the_shipped_module_runs_as_one_kernel(width, nested, settings):
    module, ids = embedding("nf4", width, H, "cuda", nested=nested), IDS.cuda()
    compiled = torch.compile(module, backend=Spy(), fullgraph=True, **settings)
    with pytest.warns(UserWarning, match="Repaired"):
        _, (code,) = run_and_get_code(compiled, ids)
    assert code.count(".run(") == 1 and "embedding_4bit_kernel" in code
    assert all(torch.equal(compiled(ids), module(ids)) for _ in range(3))


def quantized():
    packed, state = bnb.functional.quantize_4bit(torch.randn(40, 10), quant_type="nf4")
    return (lambda packed: bnb.functional.dequantize_4bit(packed, state)), packed


LOOKUPS = {
    "negative indices": lambda table, ids: table[ids - 20],
    "index_select": lambda table, ids: table.index_select(0, ids[0]),
    "cast first": lambda table, ids: F.embedding(ids, table.half()),
    "reshaped": lambda table, ids: F.embedding(ids, table.view(80, 5)),
    "twice": lambda table, ids: table[ids] + table[ids // 2],
}


@pytest.mark.parametrize("look_up", LOOKUPS.values(), ids=LOOKUPS)
def test_spellings(look_up):
    dequantize, packed = quantized()
    spy = Spy(codegen=False)
    (got,) = evaluate(lambda packed, ids: look_up(dequantize(packed), ids), [packed, IDS], spy)
    assert torch.equal(got, look_up(dequantize(packed), IDS))
    assert [(finding.rule, finding.fixed) for finding in spy.findings] == [(RULE, True)] and not spy.second_pass


NEEDS_THE_TABLE = {
    "tied output layer": lambda table, ids: table[ids] @ table.T,
    "returned": lambda table, ids: (table[ids], table),
    "columns": lambda table, ids: table[:, ids % 10],
    "max_norm": lambda table, ids: F.embedding(ids, table, max_norm=1.0),
}


@pytest.mark.parametrize("use", NEEDS_THE_TABLE.values(), ids=NEEDS_THE_TABLE)
def test_a_table_with_other_uses_is_left_alone(use):
    dequantize, packed = quantized()
    assert_left_alone(lambda packed, ids: use(dequantize(packed), ids), packed, IDS)


def test_snapshot():
    dequantize, packed = quantized()
    assert_expected_inline(
        snapshot(lambda packed, ids: F.embedding(ids, dequantize(packed)), packed, IDS),
        """\
# before
%0: f32[40, 10] = bitsandbytes::dequantize_4bit(packed, dequantize.__closure__[0].cell_contents.absmax, blocksize=64, quant_type='nf4')
%1: f32[2, 3, 10] = gather(%0, ids)
return %1
# after
%0: u8[200, 1] = bitcast(packed)
%1: u8[200] = view(%0)
%2: f32[7] = detach(dequantize.__closure__[0].cell_contents.absmax)
%3: f32[7] = view(%2)
%4: f32[2, 3, 10] = fixed_inductor::embedding_4bit_unfused(ids, %1, %3, rows=40, width=10, blocksize=64, quant_type='nf4')
return %4""",
    )
