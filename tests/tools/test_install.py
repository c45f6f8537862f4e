import json
import os

import pytest
import torch

from fixed_inductor import FixedInductor
from fixed_inductor.passes.adapters.isolation import compiled_apart

pytestmark = pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")

FINE_TUNE = """\
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
model = LlamaForCausalLM._from_config(
    LlamaConfig(num_hidden_layers=1, **sizes), dtype=torch.float16, attn_implementation="eager"
)
model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
settings = TrainingArguments(
    "out", torch_compile=True, gradient_checkpointing=True, max_steps=1, use_cpu=True, save_strategy="no"
)
Trainer(model, settings, train_dataset=[{"input_ids": torch.arange(8), "labels": torch.arange(8)}]).train()
assert all(p.isfinite().all() and p.any() for p in model.parameters() if p.requires_grad)
"""


def is_repaired(compiled):
    return compiled(torch.tensor([-120.0])).item() == -120


def compiled_loss(**settings):
    return torch.compile(lambda x: x.sigmoid().log(), **settings)


@pytest.fixture
def trainer(monkeypatch, tmp_path):
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", os.environ.copy())  # The trainer passes its settings on in it.


def test_it_holds_from_the_call_to_the_end_of_the_block(no_code_generation):
    outer, inner = FixedInductor(), FixedInductor("report")
    installation = outer.install()
    first = compiled_loss(backend="inductor")
    with installation as backend:
        with inner.install():
            assert not is_repaired(compiled_loss())
        assert backend is outer and is_repaired(compiled_loss()) and not is_repaired(compiled_loss(backend="eager"))
    assert is_repaired(first) and not is_repaired(compiled_loss())
    assert [[finding.fixed for finding in each.findings] for each in (outer, inner)] == [[True], [False]]


def test_the_tools_still_reach_stock_inductor(no_code_generation):
    with FixedInductor().install() as backend, compiled_apart(lambda x: x.sigmoid().log(), "inductor") as stock:
        assert not is_repaired(stock)
    assert not backend.findings


def test_the_trainer_with_peft_and_checkpointing(trainer, no_code_generation):
    side_effects = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
    with FixedInductor().install() as backend, side_effects:
        exec(FINE_TUNE, {})
    assert [(finding.rule, finding.fixed) for finding in backend.findings] == [("fp16-overflow", True)]


def test_the_command_names_the_layers_that_checkpointing_hides(trainer, run):
    pytest.importorskip("kernels")  # Its layers write to an attribute, which Dynamo refuses under a checkpoint.
    status, out, _ = run(FINE_TUNE, "--strict", "--format", "json")
    summary = json.loads(out)
    assert (status, summary["exit_status"], summary["verdict"]) == (1, 0, "incomplete")
    [gap] = (gap for gap in summary["not_analysed"] if ".layers.0 (LlamaDecoderLayer) ran eagerly" in gap["reason"])
    assert gap["caller"]["lineno"] == 13
    assert summary["module_calls"]["eager"] > summary["module_calls"]["analysed"]
