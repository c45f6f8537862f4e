import re
import runpy
from pathlib import Path

import pytest
import torch

from fixed_inductor import DefectWarning
from fixed_inductor.patterns import builtin_rules

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")


@pytest.fixture
def output_of(capsys):
    def run(name):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def cells(output, name):
    return re.split(r"\s{2,}", next(line for line in map(str.strip, output.splitlines()) if line.startswith(name)))


def test_lora_embedding(output_of):
    assert output_of("lora_embedding").splitlines() == [
        "eager: [[0, 0, 0]], and the adapter gets no gradient",
        "fixed-inductor: [[0.25, 0.5, 0.75]], and the adapter learns",
    ]


def test_premature_downcast(output_of):
    output = output_of("premature_downcast")
    assert float(cells(output, "eager")[2]) > 0.1 > 0.01 > float(cells(output, "fixed-inductor")[2])
    assert "[premature-downcast]" in output


def test_quant_state_copy(output_of):
    pytest.importorskip("bitsandbytes")
    output = output_of("quant_state_copy")
    eager, fixed = cells(output, "eager"), cells(output, "fixed-inductor")
    assert eager[1] == fixed[1]
    assert float(eager[-1].removesuffix(" KiB")) > 256 > 16 > float(fixed[-1].removesuffix(" KiB"))


def test_stacked_fp8_scale(output_of):
    eager, fixed = map(float, re.findall(r"([\d.]+)%", output_of("stacked_fp8_scale")))
    assert eager > 50 > 4 > fixed


def test_fp8_linear(output_of):
    with pytest.warns(DefectWarning, match=r"(?s)\[unused-fp8-layout\].*fp8_linear\.py.*Repaired"):
        losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output_of("fp8_linear"))]
    assert losses[-1] < losses[0]


def test_custom_backend(output_of):
    assert re.fullmatch(r"loss: inf\nline \d+: log-of-exp, fixed=False\n", output_of("custom_backend"))


def test_custom_rule(output_of):
    assert output_of("custom_rule") == "eager: 0\nfixed-inductor: 1e-10\n"


def test_the_demo_has_every_rule_that_reads_graphs():
    demo = runpy.run_path(str(EXAMPLES / "demo.py"))
    assert sorted(demo["CASES"]) == [rule.name for rule in builtin_rules() if rule.anchors or rule.subscribes]
    with pytest.raises(SystemExit, match="unknown rule 'nope'"):
        demo["main"](["nope"])


def test_the_demo_shows_values_and_costs(capsys):
    runpy.run_path(str(EXAMPLES / "demo.py"))["main"](["zero-point-wrap", "unused-fp8-layout"])
    values, costs = capsys.readouterr().out.strip().split("\n\n")
    assert cells(values, "stock Inductor")[1:] == ["[125.5, 0, 2]", "wrong"]
    assert cells(values, "fixed-inductor")[1:] == cells(values, "right")[1:] == ["[-2.5, 0, 2]"]
    _, stock, fixed, needed = (int(size.replace(",", "")) for size in re.findall(r"([\d,]+) bytes", costs))
    assert needed <= fixed < stock


def test_finetune(monkeypatch, tmp_path, no_code_generation):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(EXAMPLES)
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, ids, plot = transformers.GPT2LMHeadModel(config), torch.randint(32, (1, 9)), tmp_path / "loss.png"
    stock, repaired, mended = runpy.run_path(str(EXAMPLES / "finetune.py"))["compare"](model, ids, 4, "", plot).values()
    assert repaired == pytest.approx(mended, rel=1e-5)
    assert stock != pytest.approx(mended, rel=1e-3)
    assert plot.read_bytes().startswith(b"\x89PNG")
