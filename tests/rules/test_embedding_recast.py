import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from fixed_inductor.patterns import RowLookup
from fixed_inductor.testing import assert_left_alone, assert_repaired, snapshot
from fixed_inductor.testing.running import evaluate, in_float64
from fixed_inductor.testing.spy import Spy

RULE = "embedding-recast"
IDS = torch.tensor([[1, 4, 4], [0, 2, 5]])


def tables(device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = ((6, 8), (6, 2), (2, 8))
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def lora(ids, w, a, b):
    out = F.embedding(ids, w)
    out += (F.embedding(ids, a) @ b) * 2.0
    return out


def lora_recast(ids, w, a, b):
    previous_dtype = ids.dtype
    return lora(ids, w, a, b).to(previous_dtype)


def test_values_and_gradients():
    assert_repaired(RULE, lora_recast, IDS, *tables(), exact=lora, mended=lora, rtol=1e-5, atol=1e-6)


CASTS = {
    "keyword": lambda y, ids: y.to(dtype=ids.dtype),
    "device and dtype": lambda y, ids: y.to(ids.device, ids.dtype),
    "like a tensor": lambda y, ids: y.to(ids),
    "type_as": lambda y, ids: y.type_as(ids),
    "type": lambda y, ids: y.type(ids.dtype),
    "type name": lambda y, ids: y.type(ids.type()),
    "unbound": lambda y, ids: torch.Tensor.to(y, ids.dtype),
    "as_tensor": lambda y, ids: torch.as_tensor(y, dtype=ids.dtype),
    "by two wrappers": lambda y, ids: y.to(ids.dtype).to(ids.dtype),
    "dtype of a view": lambda y, ids: y.to(ids[0].dtype),
    "dtype in a dict": lambda y, ids: y.to(**dict.fromkeys(["dtype"], ids.dtype)),
}


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_spellings_of_the_cast(cast, dtype):
    def defective(ids, *weights):
        return cast(lora(ids, *weights), ids)

    assert_repaired(RULE, defective, IDS.to(dtype), *tables(), exact=lora, rtol=1e-5, atol=1e-6, codegen=False)


def in_a_buffer(ids, w, a, b):
    out = torch.zeros(*ids.shape, 16, dtype=w.dtype)
    out[..., :8] = w[ids]
    return out


def in_place_statement(ids, w, a, b):
    out = F.embedding(ids, w)
    out.add_(F.linear(a[ids], b.T), alpha=0.5)
    return out


LOOKUPS = {
    "plain": lambda ids, w, a, b: F.embedding(ids, w),
    "indexing": lambda ids, w, a, b: w[ids] + a[ids] @ b,
    "index_select": lambda ids, w, a, b: w.index_select(0, ids.flatten()).view(*ids.shape, -1),
    "merged": lambda ids, w, a, b: F.embedding(ids, w + a @ b),
    "scaled": lambda ids, w, a, b: torch.embedding(w, ids.long()) * 8**0.5,
    "sharded": lambda ids, w, a, b: F.embedding((ids - 1).clamp(min=0), w).masked_fill((ids < 1)[..., None], 0),
    "one-hot": lambda ids, w, a, b: F.one_hot(ids, 6).to(w.dtype) @ w,
    "quantized": lambda ids, w, a, b: (w.detach().tanh() * 8).round().to(torch.int8)[ids] * a[ids, :1],
    "normalised": lambda ids, w, a, b: F.layer_norm(F.dropout(w[ids], 0.1, False), (8,)),
    "checkpointed": lambda ids, w, a, b: checkpoint(lora, ids, w, a, b, use_reentrant=False),
    "bags": lambda ids, w, a, b: F.embedding_bag(ids, w),
    "pooled": lambda ids, w, a, b: w[ids].mean(1),
    "int8 codes": lambda ids, w, a, b: (w.detach().tanh() * 8).round().to(torch.int8)[ids] * b[0],
    "in a buffer": in_a_buffer,
    "in place": in_place_statement,
    "sinusoidal": lambda ids, w, a, b: torch.cat([(ids[..., None] * b[0]).sin(), (ids[..., None] * b[0]).cos()], -1),
}


@pytest.mark.parametrize("embed", LOOKUPS.values(), ids=LOOKUPS)
def test_spellings_of_the_lookup(embed):
    def defective(ids, *weights):
        return embed(ids, *weights).to(ids.dtype)

    assert_repaired(RULE, defective, IDS, *tables(), exact=embed, rtol=1e-4, atol=1e-5, codegen=False)


def test_a_fractional_adapter_on_a_table_of_zeros():
    weights = torch.zeros(6, 3), torch.ones(6, 1), torch.tensor([[0.125, 0.25, 0.375]])
    assert_repaired(RULE, lora_recast, IDS, *weights, exact=lora, rtol=0, codegen=False)


def test_the_cast_inside_a_checkpoint():
    def defective(*args):
        return checkpoint(lora_recast, *args, use_reentrant=False)

    assert_repaired(RULE, defective, IDS, *tables(), exact=lora, rtol=1e-5, atol=1e-6, codegen=False)


def test_a_dtype_that_is_saved_before_a_graph_break():
    def program(ids, w, a, b, literal):
        dtype = ids.dtype
        torch._dynamo.graph_break()
        return lora(ids, w, a, b).to(dtype), w[ids].to(literal)

    repaired, intended, *_ = evaluate(program, [IDS, *tables(), torch.int64], Spy(codegen=False), fullgraph=False)
    assert torch.equal(repaired, lora(IDS, *tables())) and intended.dtype == torch.int64


def test_inside_an_autograd_function():
    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(ctx, ids, w):
            ctx.save_for_backward(ids)
            return w[ids].to(ids.dtype)

        @staticmethod
        def backward(ctx, grad):
            return None, grad.new_zeros(6, 8).index_add(0, ctx.saved_tensors[0].flatten(), grad.flatten(0, 1))

    assert_repaired(RULE, lambda ids, w: Lookup.apply(ids, w), IDS, tables()[0], exact=lambda ids, w: w[ids], rtol=1e-6)


def fractional_part(ids, w):
    rows = w[ids]
    return rows - rows.to(ids.dtype)


def truncated(ids, w):
    return (w.sigmoid() * 5)[ids].to(ids.dtype)


def written_at(ids, w):
    out = torch.zeros(8, 8)
    out[torch.arange(8), truncated(ids, w)[0, 0]] = 1
    return out


def counted(ids, w):
    total = torch.zeros(2, 3, 8, dtype=torch.int64)
    total += truncated(ids, w)
    return total


INTENDED = {
    "long": lambda ids, w: w[ids].long(),
    "literal dtype": lambda ids, w: w[ids].to(torch.int64),
    "rounded": lambda ids, w: (w[ids] * 4).round().to(ids.dtype),
    "rounded by a half": lambda ids, w: (w[ids] * 4 + 0.5).to(ids.dtype),
    "clamped": lambda ids, w: w[ids].clamp(0, 3).to(ids.dtype),
    "clamped in place": lambda ids, w: w[ids].clamp_(0, 3).to(ids.dtype),
    "compared": lambda ids, w: (w[ids] > 0).float().to(ids.dtype),
    "table of whole numbers": lambda ids, w: w.round()[ids].to(ids.dtype),
    "not a lookup": lambda ids, w: (ids * 0.5).to(ids.dtype),
    "other ids": lambda ids, w: w[torch.arange(3)].to(ids.dtype),
    "used as an index": lambda ids, w: w[(w.sigmoid()[ids] * 5).to(ids.dtype)[..., 0]],
    "used as bits": lambda ids, w: (w[ids] * 100).to(ids.dtype) & 15,
    "used as classes": lambda ids, w: F.one_hot(w.abs()[ids].to(ids.dtype) + 1, 9),
    "fractional part": fractional_part,
    "fractional part, recomputed": lambda ids, w: w[ids] - w[ids].to(ids.dtype).float(),
    "rounded away from zero": lambda ids, w: (w[ids] + 0.5 * w[ids].sign()).to(ids.dtype),
    "rounded, then viewed": lambda ids, w: (w[ids] + 0.5).view(-1, 8).to(ids.dtype),
    "table of counts": lambda ids, w: torch.arange(48.0).view(6, 8).tril().cumsum(0)[ids].to(ids.dtype),
    "a scaled wave": lambda ids, w: (100 * torch.sin(ids * 0.1)).to(ids.dtype),
    "sorted, then an index": lambda ids, w: w[truncated(ids, w).sort().values.cpu()],
    "an index by keyword": lambda ids, w: w.scatter(src=w, dim=0, index=truncated(ids, w)[0]),
    "an index of a write": written_at,
    "bags of ids": lambda ids, w: F.embedding_bag(truncated(ids, w)[0], w),
    "added to integers": counted,
    "joined with ids": lambda ids, w: torch.cat([truncated(ids, w).flatten(1), ids], 1),
    "cast to integers again": lambda ids, w: (truncated(ids, w) * 2).int(),
    "compared later": lambda ids, w: truncated(ids, w) > 2,
}


@pytest.mark.parametrize("fn", INTENDED.values(), ids=INTENDED)
def test_intent_is_left_alone(fn):
    assert_left_alone(fn, IDS, tables()[0].detach())


def test_a_palette_is_left_alone():
    def colour(pixels, palette):
        return (palette.sigmoid() * 255)[pixels.long()].to(pixels.dtype)

    assert_left_alone(colour, IDS.byte(), tables()[0].detach())


def test_the_cast_is_kept_and_reported_if_later_code_fails_without_it():
    def program(ids, w):
        return checkpoint(lambda rows: w[rows], truncated(ids, w), use_reentrant=False)

    assert_left_alone(program, IDS, tables()[0].detach(), reported=RULE)


def test_a_trainable_table_of_zeros_is_no_table_of_whole_numbers():
    table = nn.Embedding.from_pretrained(torch.zeros(6, 8), freeze=False)
    (got,) = evaluate(lambda ids: table(ids).to(ids.dtype), [IDS], Spy(codegen=False))
    assert got.dtype == torch.float32


def test_a_stored_table_of_whole_numbers_is_left_alone():
    assert_left_alone(lambda ids, w: F.embedding(ids, w).to(ids.dtype), IDS, torch.arange(48.0).view(6, 8))


def test_a_table_of_single_numbers_is_only_reported():
    assert_left_alone(lambda ids, seconds: (seconds[ids] * 50).to(ids.dtype), IDS, torch.rand(6), reported=RULE)


class LoraEmbedding(nn.Module):
    def __init__(self, base, is_mended):
        super().__init__()
        self.base, self.is_mended = base, is_mended
        self.a = nn.Parameter(torch.randn(4, base.num_embeddings) / 10)
        self.b = nn.Parameter(torch.randn(base.embedding_dim, 4) / 10)

    def forward(self, ids):
        out = self.base(ids)
        out += F.embedding(ids, self.a.T) @ self.b.T
        return out if self.is_mended else out.to(ids.dtype)


@pytest.mark.slow
def test_later_code_sees_the_float_dtype_in_a_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
    model.set_input_embeddings(adapter := LoraEmbedding(model.get_input_embeddings(), is_mended=True))

    def logits_and_gradients(run):
        logits = run(IDS, use_cache=False).logits
        return logits, *torch.autograd.grad(logits.square().sum(), (adapter.a, adapter.b))

    want = logits_and_gradients(model)
    adapter.is_mended, spy = False, Spy()
    with pytest.warns(UserWarning, match=RULE):
        got = logits_and_gradients(torch.compile(model, backend=spy, fullgraph=True))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


FUSED = {
    "in place": (lora, True),
    "padding": (lambda ids, w, a, b: F.linear(F.embedding(ids, a, 2), b.T) / 4 + F.embedding(ids, w, -2), True),
    "negative ids": (lambda ids, w, a, b: w[(ids := ids - 3)] + 0.5 * (a[ids] @ b), True),
    "scaled first": (lambda ids, w, a, b: w[ids] + (a[ids] * 3) @ b, True),
    "alpha": (lambda ids, w, a, b: torch.add(w[ids], a[ids] @ b, alpha=0.5), True),
    "trained scale": (lambda ids, w, a, b: w[ids] + (a[ids] @ b) * w[0, 0], True),
    "flattened twice": (lambda ids, w, a, b: w[ids.flatten()] + a[ids.flatten()] @ b, True),
    "plus positions": (lambda ids, w, a, b: lora(ids, w, a, b) * 2 + w[:3], True),
    "other ids": (lambda ids, w, a, b: w[ids[0]] + a[ids[1]] @ b, False),
    "a scale for each column": (lambda ids, w, a, b: w[ids] + (a[ids] @ b) * w[0], False),
    "scaled gradient": (lambda ids, w, a, b: F.embedding(ids, w, scale_grad_by_freq=True) + a[ids] @ b, False),
    "max_norm": (lambda ids, w, a, b: F.embedding(ids, w.detach().clone(), max_norm=1.0) + a[ids] @ b, False),
    "delta read twice": (lambda ids, w, a, b: w[ids] + (delta := a[ids] @ b) + delta.sum(), False),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("embed", "is_fused"), FUSED.values(), ids=FUSED)
def test_fusion_with_the_delta(embed, is_fused, device, monkeypatch):
    monkeypatch.setattr(RowLookup, "has_kernels", True)
    inputs, spy = (IDS.to(device), *tables(device)), Spy(codegen=device == "cuda")
    got = evaluate(lambda ids, *weights: embed(ids, *weights).to(ids.dtype), inputs, spy)
    torch.testing.assert_close(got, evaluate(embed, in_float64(inputs)), rtol=1e-5, atol=1e-5, check_dtype=False)
    assert ("lora_embedding" in spy.after[0]) == (spy.before != spy.after) == is_fused


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fusion_with_a_symbolic_scale_and_a_narrower_base(device, monkeypatch):
    def embed(ids, w, a, b, scale):
        return (F.embedding(ids, w) + (F.embedding(ids, a) @ b) * scale).to(w.dtype)

    monkeypatch.setattr(RowLookup, "has_kernels", True)
    ids, (w, a, b), spy = IDS.to(device), tables(device), Spy(codegen=device == "cuda")
    compiled = torch.compile(lambda ids, *rest: embed(ids, *rest).to(ids.dtype), backend=spy, dynamic=True)
    with pytest.warns(UserWarning, match=RULE):
        for scale in 0.5, 3.0:
            torch.testing.assert_close(compiled(ids, w.half(), a, b, scale), embed(ids, w.half(), a, b, scale))
    assert spy.before[0] != spy.after[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fusion_under_autocast(device, monkeypatch):
    def embed(ids, *weights):
        with torch.autocast(device, torch.bfloat16):
            return lora(ids, *weights)

    monkeypatch.setattr(RowLookup, "has_kernels", True)
    weights = [(x.detach() * 2).round().clamp(-3, 3).div(4).requires_grad_() for x in tables(device)]  # Sums are exact.
    inputs, spy = (IDS.to(device), *weights), Spy(codegen=device == "cuda")
    got = evaluate(lambda ids, *weights: embed(ids, *weights).to(ids.dtype), inputs, spy)
    torch.testing.assert_close(got, evaluate(embed, inputs), rtol=0, atol=0)
    assert "lora_embedding" in spy.after[0]


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_a_module_runs_as_one_kernel(settings):
    module = LoraEmbedding(nn.Embedding(50, 96, padding_idx=0), is_mended=True).cuda()
    ids = torch.randint(0, 50, (4, 7), device="cuda")
    want, module.is_mended = module(ids), False
    compiled = torch.compile(module, backend=Spy(), fullgraph=True, **settings)
    with torch.no_grad(), pytest.warns(UserWarning, match=RULE):
        _, (code,) = run_and_get_code(compiled, ids)
        got = [compiled(ids).clone() for _ in range(3)]
    assert code.count(".run(") == 1 and "lora_embedding_kernel" in code
    torch.testing.assert_close(got, [want] * 3, rtol=1e-5, atol=1e-5)


def test_snapshot():
    assert_expected_inline(
        snapshot(lora_recast, IDS, *tables()),
        """\
# before
%0: f32[2, 3, 8] = gather(w, ids)
%1: f32[2, 3, 2] = gather(a, ids)
%2: f32[2, 3, 8] = matmul(%1, b)
%3: f32[2, 3, 8] = mul(%2, 2.0)
%4: f32[2, 3, 8] = iadd(%0, %3)
%5: i64[2, 3, 8] = cast(%4)
return %5
# after
%0: f32[2, 3, 8] = gather(w, ids)
%1: f32[2, 3, 2] = gather(a, ids)
%2: f32[2, 3, 8] = matmul(%1, b)
%3: f32[2, 3, 8] = mul(%2, 2.0)
%4: f32[2, 3, 8] = iadd(%0, %3)
return %4""",
    )
