"""Defects in the installed transformers: wrong in eager mode, and right under the backend."""

import copy

import pytest
import torch

from fixed_inductor.testing.running import evaluate, in_float64, is_close
from fixed_inductor.testing.spy import Spy

transformers = pytest.importorskip("transformers")


def assert_wrong_until_compiled(rule, module, call, *inputs, atol):
    reference = copy.deepcopy(module).double()
    want = evaluate(lambda *xs: call(reference, *xs), in_float64(inputs))
    assert not is_close(evaluate(lambda *xs: call(module, *xs), inputs), want, rtol=0, atol=atol)

    spy = Spy()
    got = evaluate(lambda *xs: call(module, *xs), inputs, spy)
    assert is_close(got, want, rtol=0, atol=atol)
    assert rule in {finding.rule for finding in spy.findings if finding.fixed and "transformers" in finding.filename}


def test_patchtst_scaler():
    from transformers.models.patchtst.modeling_patchtst import PatchTSTStdScaler

    scaler = PatchTSTStdScaler(transformers.PatchTSTConfig())
    series, observed = (20 * torch.randn(2, 512, 3)).half(), (torch.rand(2, 512, 3) > 0.1).half()
    assert_wrong_until_compiled("fp16-overflow", scaler, lambda m, *xs: m(*xs)[0], series, observed, atol=5e-3)


def test_pegasus_x_positions():
    from transformers.models.pegasus_x.modeling_pegasus_x import PegasusXSinusoidalPositionalEmbedding

    positions, tokens = PegasusXSinusoidalPositionalEmbedding(32), torch.zeros(1, 1024, 32, dtype=torch.bfloat16)
    assert_wrong_until_compiled("narrow-positions", positions, lambda m, x: m(x), tokens, atol=5e-3)


@pytest.mark.slow
def test_swinv2_attention_on_a_padded_image():
    from transformers.models.swinv2.modeling_swinv2 import Swinv2Layer

    config = transformers.Swinv2Config(window_size=4)
    layer = Swinv2Layer(config, dim=16, input_resolution=(6, 6), num_heads=2).half().eval().requires_grad_(False)
    image = torch.randn(1, 6 * 6, 16).half()  # Padded with zeros to 8 by 8, which is whole windows.
    assert_wrong_until_compiled("vanishing-epsilon", layer, lambda m, x: m(x, (6, 6))[0], image, atol=2e-2)


@pytest.mark.parametrize("dtype, expected", [(torch.bfloat16, [("narrow-positions", False)]), (torch.float32, [])])
def test_a_rotary_buffer_is_reported_once_the_model_is_cast(dtype, expected):
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).to(dtype).eval()
    spy = Spy(codegen=False)
    evaluate(lambda ids: model(ids, use_cache=False).last_hidden_state, [torch.randint(32, (1, 16))], spy)
    assert [(finding.rule, finding.fixed) for finding in spy.findings] == expected
    assert spy.before == spy.after
