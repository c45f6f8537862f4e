"""Sound programs: `diagnose` has no event for them, and changes nothing that they do."""

import gc
import math
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from fixed_inductor import diagnose

HALF, BF16 = torch.float16, torch.bfloat16
PROGRAMS = []


def healthy(program):
    PROGRAMS.append(program)
    return program


def train(model, optimizer, x, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).float().sub(torch.randn(())).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()


@healthy
def causal_mask():
    scores = torch.randn(2, 8, 8).half().requires_grad_()
    weights = (scores + torch.full((8, 8), -math.inf, dtype=HALF).triu(1)).softmax(-1)
    return weights, torch.autograd.grad(weights, scores, torch.randn_like(weights))


@healthy
def finite_mask_that_overflows():
    mask = torch.full((8, 8), torch.finfo(HALF).min, dtype=HALF).triu(1)
    return (torch.randn(8, 8).half() + mask + mask).softmax(-1)


@healthy
def log_of_a_boolean_mask():
    return (torch.randn(8, 8) + torch.ones(8, 8).tril().log()).softmax(-1)


@healthy
def nan_that_the_program_replaces():
    x = torch.tensor([0.0, 2.0])
    return torch.where(x > 0, x / x, 0), (x / x).nan_to_num(), (1 / x).clamp(max=10)


@healthy
def cube_that_overflows_into_tanh():
    x = torch.cat([3 * torch.randn(255), torch.tensor([50.0])]).half().requires_grad_()
    y = x * (1 + torch.tanh(0.8 * (x + 0.045 * x.pow(3))))
    return y, torch.autograd.grad(y, x, torch.randn_like(y))


@healthy
def sampling():
    logits = torch.randn(4, 100).to(BF16)
    logits = logits.masked_fill(logits < logits.topk(10).values[:, -1:], -math.inf)
    return torch.multinomial(logits.softmax(-1).float(), 1), logits.topk(5, sorted=False), logits.sort()


@healthy
def quantizer():
    x = torch.randn(8, 64).to(BF16)
    scale = x.abs().amax(-1, keepdim=True) / 127
    codes = (x / scale).round().clamp(-127, 127).to(torch.int8)
    return codes * scale, (x / scale).to(torch.float8_e4m3fn).float() * scale


@healthy
def hashing_and_packing():
    ids = torch.arange(100, dtype=torch.int32)
    nibbles = torch.randint(16, (2, 32), dtype=torch.uint8)
    return (ids * 1_000_000_007) & 0xFFFF, nibbles[0] * 16 + nibbles[1], torch.randn(4).view(torch.int32) >> 23


@healthy
def transformer_under_autocast():
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model.forward = torch.autocast("cpu", BF16)(model.forward)
    return train(model, torch.optim.AdamW(model.parameters()), torch.randn(2, 16, 32))


@healthy
def convolutions_with_fused_adam():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout())
    return train(model, torch.optim.Adam(model.parameters(), fused=True), torch.randn(4, 3, 8, 8))


@healthy
def loss_scaler_that_skips_steps():
    model, scaler = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), torch.amp.GradScaler("cpu", 2.0**19)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(8):
        optimizer.zero_grad()
        with torch.autocast("cpu", HALF):
            loss = F.mse_loss(model(torch.randn(4, 8)), torch.ones(4, 1))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert 2**12 <= scaler.get_scale() < 2**19
    return model.state_dict()


@healthy
def residual_stream():
    x, weight = torch.randn(4, 16).to(BF16), (0.1 * torch.randn(16, 16)).to(BF16)
    for _ in range(24):
        x = x + F.rms_norm(x, (16,)) @ weight
    return x


@healthy
def checkpointed_attention():
    q = torch.randn(2, 2, 16, 8).to(BF16).requires_grad_()
    y = checkpoint(lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), q, use_reentrant=False)
    return y, torch.autograd.grad(y, q, torch.randn_like(y))


@healthy
def views_writes_and_resizes():
    cache, out = torch.empty(4, 8, dtype=BF16), torch.empty(0, dtype=BF16)
    for row in cache:
        row.copy_(torch.randn(8)).mul_(3)
    cache.t()[::2] += 1
    return cache, torch.add(cache, 1, out=out), out.resize_(2).exp_(), torch.empty(0).sum(), torch.tensor(2.0).sort()


@healthy
def writes_through_numpy():
    x = torch.randn(8).exp()
    x.numpy()[:] = 5
    return x * 2


@healthy
def transforms():
    x = torch.randn(3, 4)
    with torch.inference_mode():
        y = F.layer_norm(F.linear(x, x), (3,))
    return y, torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x), torch.func.jvp(torch.exp, (x,), (x,))


@healthy
def other_kinds_of_tensor():
    x = torch.randn(4, 4)
    jagged = torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)
    assert (x.to("meta") * 2).is_meta
    return torch.fft.rfft(x).abs(), (x.to_sparse() @ x), (jagged * 2).values()


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_healthy_program_has_no_event_and_runs_as_it_would_have(program):
    want = tree_leaves((program(), torch.get_rng_state()))
    torch.manual_seed(0)
    with diagnose() as report:
        got = program()
    assert report.ops and not report.events
    torch.testing.assert_close(tree_leaves((got, torch.get_rng_state())), want, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gpt2", "deberta", "informer"])
def test_a_healthy_architecture_has_no_event(name, monkeypatch, request):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(request.config.rootpath)
    from benchmarks.survey import diagnosis

    report = diagnosis(name, BF16)
    assert report.ops > 50 and not report.events


def test_a_custom_op_runs_once_and_is_listed_and_the_shadow_starts_again():
    calls = []

    @torch.library.custom_op("test_healthy::shift", mutates_args=())
    def shift(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.dtype)
        return x + 300

    with diagnose() as report:
        shift(torch.zeros(4, dtype=HALF)).square()
    assert calls == [HALF] and [x.op for x in report.events] == ["pow"]
    assert [(gap.kind, gap.reason.split()[0]) for gap in report.not_analysed] == [("opaque op", "test_healthy::shift")]


def test_a_block_with_no_op_does_not_read_as_clean():
    with diagnose() as report:
        thread = threading.Thread(target=lambda: torch.zeros(2).log())
        thread.start()
        thread.join()
    assert str(report) == "No op was seen, so nothing was checked."


def test_no_tensor_is_kept_alive_and_shadows_do_not_pile_up():
    def float64_elements():
        return sum(x.numel() for x in gc.get_objects() if type(x) is torch.Tensor and x.dtype == torch.float64)

    model = nn.Linear(8, 8)
    optimizer, x, before = torch.optim.Adam(model.parameters()), torch.randn(4, 8), float64_elements()
    with diagnose():
        storage = weakref.ref(x.exp().untyped_storage())
        assert storage() is None
        train(model, optimizer, x, steps=2)
        early = float64_elements()
        train(model, optimizer, x, steps=10)
        assert before < float64_elements() <= early
    assert float64_elements() == before
