"""What cards other than the one in hand get, and what works with no Triton."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fp8_support import E4M3, E5M2, assert_same_bits, every_code

from fixed_inductor.lowering import cards, embedding_4bit, lora_embedding, requantize

TESTS = Path(__file__).parents[1]
#: What one program may take, in KiB.
SHARED_MEMORY = {"sm75": 64, "sm80": 163, "sm89": 99, "sm90": 227, "sm100": 227, "gfx942": 64}
CONVERT_FP8 = ("sm90", "sm100")
MAKE_NO_KERNEL = {"aten::new_empty", "aten::alias", "aten::detach", "aten::view"}


def run(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, *arguments], cwd=TESTS, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_each_card_gets_kernels_that_compile_and_fit():
    survey = json.loads(run("-m", "lowering.compile_for_cards").stdout)
    assert survey.keys() == SHARED_MEMORY.keys()
    for card, operators in survey.items():
        for name, given in operators.items():
            falls_back = "quantize" in name and card not in CONVERT_FP8
            assert bool(given["launches"]) != falls_back, (card, name)
            assert max(given["launches"], default=0) <= SHARED_MEMORY[card] * 1024, (card, name)
            # Inductor would make Triton of any arithmetic that it was shown, with the casts that the card lacks.
            opaque = {"fixed_inductor::cat_requantize_unfused"} if falls_back and "requantize" in name else set()
            assert set(given["calls"]) - MAKE_NO_KERNEL == opaque, (card, name)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.float8_e4m3fnuz], ids=str)
def test_the_opaque_fallback_gives_the_same_bits_under_inductor(dtype, device):
    codes = every_code(dtype)
    parts, scales = [codes[~codes.float().isnan()][None]] * 3, list(torch.rand(3).split(1))
    want = requantize.cat_requantize(parts, scales, 0)
    fallback = torch.compile(lambda *lists: requantize._unfused(*lists, 0), fullgraph=True)
    got = fallback([part.to(device) for part in parts], [scale.to(device) for scale in scales])
    assert_same_bits(got[0], want[0])
    assert got[1].item() == want[1].item()


@pytest.mark.parametrize(
    ("capability", "cuda", "results"),
    [
        ((8, 9), "13.0", []),
        ((9, 0), "12.8", [torch.bfloat16]),
        ((9, 0), "12.9", [torch.bfloat16, torch.float16, torch.float32]),
        ((9, 0), "13.0", [torch.bfloat16, torch.float16, torch.float32]),
        ((10, 0), "13.0", [torch.bfloat16]),
        ((12, 0), "13.0", [torch.bfloat16]),
        ((9, 4), None, [torch.bfloat16]),
    ],
    ids=str,
)
def test_which_products_take_a_scale_for_each_row(monkeypatch, capability, cuda, results):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", None if cuda else "7.0")
    device, second = torch.device("cuda"), E4M3 if cuda else torch.float8_e4m3fnuz
    offered = (torch.bfloat16, torch.float16, torch.float32, E4M3)
    assert [out for out in offered if cards.scales_rows(device, second, out)] == results
    assert not cards.scales_rows(device, E5M2, torch.bfloat16)


class AsOnACard(torch.nn.Module):
    """Holds the operators that a program exported on a card does."""

    def forward(self, ids, table, packed, absmax, codes):
        return (
            lora_embedding.fused(ids, table, table[:, :2], table[:2], 0.5, -1, -1),
            embedding_4bit._fused(ids, packed, absmax, 4, 64, 64, "nf4", torch.float32),
            requantize.cat_requantize([codes, codes], [absmax[0], absmax[1]], 0)[0].float(),
        )


def test_without_triton(tmp_path):
    inputs = torch.tensor([3, 0]), torch.randn(4, 8), torch.arange(128).byte(), torch.rand(4), torch.randn(8).to(E4M3)
    torch.export.save(torch.export.export(AsOnACard(), inputs), tmp_path / "program.pt2")
    torch.save((inputs, AsOnACard()(*inputs)), tmp_path / "call.pt")
    assert "Triton" not in run("-m", "lowering.without_triton", tmp_path).stderr
