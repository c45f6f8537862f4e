"""Where no rule fires, Inductor generates the code that it would have generated anyway."""

import re

import pytest
import torch
import transformers
from torch._inductor.utils import get_code

from fixed_inductor import FixedInductor

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 64, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "use_cache": False}
IMAGE = {**SIZES, "image_size": 16, "patch_size": 8}
AUDIO = {**SIZES, "num_mel_bins": 16, "max_length": 16}
WAVE = {**SIZES, "conv_dim": (16,), "conv_kernel": (4,), "conv_stride": (2,), "num_conv_pos_embeddings": 4}
INPUTS = {
    "text": lambda: torch.randint(1, 64, (2, 8)),
    "image": lambda: torch.randn(2, 3, 16, 16, dtype=torch.bfloat16),
    "spectrogram": lambda: torch.randn(2, 16, 16, dtype=torch.bfloat16),
    "wave": lambda: torch.randn(2, 32, dtype=torch.bfloat16),
}
ARCHITECTURES = [
    ("llama", TEXT, "text"),
    ("gemma2", TEXT, "text"),
    ("qwen3", TEXT, "text"),
    ("gpt2", TEXT, "text"),
    ("bert", TEXT, "text"),
    ("opt", {**TEXT, "ffn_dim": 32, "word_embed_proj_dim": 32}, "text"),
    ("mixtral", {**TEXT, "num_local_experts": 2}, "text"),
    ("qwen3_moe", {**TEXT, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, "text"),
    ("vit", IMAGE, "image"),
    ("convnext", {"num_stages": 1, "hidden_sizes": [16], "depths": [1]}, "image"),
    ("audio-spectrogram-transformer", AUDIO, "spectrogram"),
    ("wav2vec2", WAVE, "wave"),
]


def generated_code(model, x, backend):
    torch.compiler.reset()
    with torch.no_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
        modules = get_code(torch.compile(lambda x: model(x)[0], backend=backend, fullgraph=True), x)
    return [re.sub(r"# AOT ID: .*", "", module) for module in modules]


@pytest.mark.parametrize(("name", "sizes", "modality"), ARCHITECTURES, ids=[name for name, _, _ in ARCHITECTURES])
@torch._inductor.config.patch(fx_graph_cache=False)
def test_the_generated_code_is_stock_inductors(name, sizes, modality):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes), dtype=torch.bfloat16)
    x, backend = INPUTS[modality](), FixedInductor()
    stock = generated_code(model.eval(), x, "inductor")
    assert stock and generated_code(model, x, backend) == stock
    assert not backend.findings
