"""Scans tiny random transformers models in bf16 and fp16. docs/survey.md has the results.

python -m benchmarks.survey [--eager] [--diagnose] [NAME ...]
"""

import argparse
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_leaves

from fixed_inductor import DefectWarning, Finding, Gap, diagnose, scan
from fixed_inductor.measure.sanitizer.events import Diagnosis, Event

Inputs = dict[str, Any]
TOKENS = 320  # More than the 256 positions that bf16 holds exactly.
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# Each configuration takes those of the names that it has.
SIZES = {
    0: "pad_token_id first_k_dense_replace",
    1: "num_hidden_layers encoder_layers decoder_layers num_decoder_layers num_layers n_group topk_group",
    2: "num_attention_heads num_key_value_heads encoder_attention_heads decoder_attention_heads num_experts_per_tok",
    4: "num_experts num_local_experts n_routed_experts",
    16: "head_dim d_kv",
    32: "hidden_size intermediate_size moe_intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff",
    64: "vocab_size",
}
COMMON = {name: size for size, names in SIZES.items() for name in names.split()}
COMMON |= {"max_position_embeddings": 1024, "image_size": 32, "use_cache": False}


def text(length: int = TOKENS) -> Inputs:
    """The second row is padded on the left, so that a causal model has fully masked rows."""
    mask = torch.arange(length) >= torch.tensor([[0], [3]])
    return {"input_ids": torch.randint(4, 60, (2, length)) * mask, "attention_mask": mask.long()}


def short_text() -> Inputs:
    """For recurrences, whose loop over the tokens is unrolled."""
    return text(4)


def unmasked_text() -> Inputs:
    return {"input_ids": short_text()["input_ids"]}


def translation() -> Inputs:
    return text() | {f"decoder_{name}": value for name, value in text().items()}


def image() -> Inputs:
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def captioned_image() -> Inputs:
    return text() | image() | {"return_loss": True}


def wave() -> Inputs:
    return {"input_values": torch.randn(2, TOKENS), "attention_mask": text()["attention_mask"].flip(1)}


def channels() -> Inputs:
    return {"input_values": torch.randn(2, 1, 64), "padding_mask": text(64)["attention_mask"].flip(1)[:, None]}


def transcription() -> Inputs:
    return {"input_features": torch.randn(2, 8, 64)} | {f"decoder_{name}": value for name, value in text().items()}


def series() -> Inputs:
    return {"past_values": torch.randn(2, 32, 1), "past_observed_mask": text(32)["attention_mask"][..., None].float()}


def mixer_series() -> Inputs:
    return {name.replace("past_observed", "observed"): value for name, value in series().items()}


def dated_series() -> Inputs:
    past = {name: value[..., 0] for name, value in series().items()} | {"past_time_features": torch.rand(2, 32, 1)}
    return past | {"future_values": torch.randn(2, 8), "future_time_features": torch.rand(2, 8, 1)}


SWIN = {"embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 3, "hidden_size": 16}
WAVE = {"conv_dim": [16], "conv_kernel": [4], "conv_stride": [2], "num_conv_pos_embeddings": 4}
CODEC = {"num_filters": 4, "upsampling_ratios": [2], "codebook_size": 16, "codebook_dim": 32}
FORECAST = {"context_length": 31, "prediction_length": 8, "lags_sequence": [1], "num_time_features": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "head_dim": 64}
STAGE = {"num_encoder_blocks": 1, "depths": [1], "hidden_sizes": [16]}

#: The model types that take each kind of input.
FAMILIES = {
    text: """
        apertus bitnet bloom codegen cohere ctrl diffllama doge falcon gemma2 gemma3_text glm4 gpt2 gpt_bigcode gpt_neo
        gpt_neox gptj granite lfm2 llama mistral mpt nemotron olmo olmo2 openai-gpt opt persimmon phi phi3 qwen2 qwen3
        stablelm starcoder2 xglm
        deepseek_v2 deepseek_v3 ernie4_5_moe glm4_moe gpt_oss granitemoe hunyuan_v1_moe jetmoe llama4_text minimax_m2
        mixtral olmoe phimoe qwen2_moe qwen3_moe
        albert bert convbert deberta deberta-v2 distilbert esm ibert longformer mobilebert modernbert mpnet
        nystromformer roberta roformer xlm
    """,
    short_text: "falcon_mamba mamba mamba2 recurrent_gemma",
    unmasked_text: "rwkv",
    translation: "bart fsmt longt5 m2m_100 marian pegasus_x switch_transformers t5 umt5",
    image: "beit convnextv2 dinov2 dinov3_vit focalnet poolformer segformer swin swinv2 vit vitdet",
    channels: "encodec",
    wave: "hubert sew-d wav2vec2 wav2vec2-conformer wavlm",
    transcription: "whisper",
    series: "patchtst",
    mixer_series: "patchtsmixer",
    dated_series: "informer time_series_transformer",
    captioned_image: "aimv2 blip clip siglip",
}
ARCHITECTURES = {name: make_inputs for make_inputs, names in FAMILIES.items() for name in names.split()}

#: What a model needs beyond the common sizes, to be valid or to reach code of its own.
SETTINGS: dict[str, dict[str, Any]] = {
    "beit": {"use_relative_position_bias": True},
    "codegen": {"n_head": 4, "rotary_dim": 4},
    "cohere": {"use_qk_norm": True},
    "convnextv2": {"num_stages": 1, "hidden_sizes": [16], "depths": [1]},
    "deberta": {"pooler_hidden_size": 32, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    "deberta-v2": {"relative_attention": True, "position_buckets": 32, "pos_att_type": ["c2p", "p2c"]},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "encodec": CODEC | {"normalize": True, "target_bandwidths": [96.0], "num_lstm_layers": 1},
    "ernie4_5_moe": {"moe_layer_start_index": 0},
    "esm": {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": 3},
    "falcon": {"alibi": True},
    "focalnet": {"embed_dim": 16, "depths": [1], "hidden_sizes": [16]},
    "fsmt": {"src_vocab_size": 64, "tgt_vocab_size": 64},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "gptj": {"rotary_dim": 8},
    "hubert": WAVE,
    "informer": FORECAST,
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "longformer": {"attention_window": 64},
    "longt5": {"encoder_attention_type": "transient-global"},
    "mamba2": {"num_heads": 4, "n_groups": 1, "chunk_size": 2},
    "modernbert": {"num_hidden_layers": 2},
    "opt": {"word_embed_proj_dim": 32},
    "patchtsmixer": {"context_length": 32},
    "pegasus_x": {"block_size": 64, "num_global_tokens": 4},
    "poolformer": STAGE,
    "recurrent_gemma": {"lru_width": 32, "num_hidden_layers": 2, "block_types": ["recurrent", "attention"]},
    "rwkv": {"num_hidden_layers": 2, "attention_hidden_size": 32},
    "segformer": STAGE | {"num_attention_heads": [2], "sr_ratios": [2]},
    "sew-d": WAVE,
    "swin": SWIN,
    "swinv2": SWIN,
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "time_series_transformer": FORECAST,
    "wav2vec2": WAVE,
    "wav2vec2-conformer": WAVE | {"position_embeddings_type": "rotary"},
    "wavlm": WAVE,
    "whisper": {"num_mel_bins": 8, "max_source_positions": 32},
}


def tiny(kind: type[transformers.PreTrainedConfig], settings: dict[str, Any]) -> dict[str, Any]:
    if kind.sub_configs.keys() >= {"text_config", "vision_config"}:
        return {name: tiny(part, settings) for name, part in kind.sub_configs.items()}
    sizes = {kind.attribute_map.get(name, name): size for name, size in COMMON.items()}
    return {name: size for name, size in sizes.items() if name in kind.__dataclass_fields__} | settings


def build(name: str, dtype: torch.dtype, eager: bool = False) -> tuple[torch.nn.Module, Inputs]:
    """The model is saved and loaded, because only `from_pretrained` keeps the right parameters in fp32."""
    torch.manual_seed(0)
    make_inputs, settings = ARCHITECTURES[name], SETTINGS.get(name, {})
    kind = transformers.CONFIG_MAPPING[name]
    attention = {"attn_implementation": "eager"} if eager else {}
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModel.from_config(kind(**tiny(kind, settings)), dtype=dtype).save_pretrained(folder)
        model = transformers.AutoModel.from_pretrained(folder, dtype=dtype, **attention)
    inputs = {k: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for k, x in make_inputs().items()}
    return model, inputs


def diagnosis(name: str, dtype: torch.dtype, eager: bool = False) -> Diagnosis:
    """A forward pass, and a backward pass from random gradients."""
    model, inputs = build(name, dtype, eager)
    with diagnose() as report:
        outputs = [x for x in tree_leaves(model(**inputs)) if torch.is_tensor(x) and x.requires_grad]
        torch.autograd.backward(outputs, [torch.randn_like(x) for x in outputs])
    return report


def place(item: Finding | Event | Gap) -> str:
    path, package = Path(item.filename), Path(transformers.__file__).parent
    return f"{path.relative_to(package) if path.is_relative_to(package) else path}:{item.lineno}"


def survey(name: str, dtype: torch.dtype, eager: bool, diagnoses: bool = False) -> list[tuple[str, str]]:
    """Findings or events, gaps or an error, each with its kind."""
    try:
        if diagnoses:
            result = diagnosis(name, dtype, eager)
            findings = [("finding", f"{place(event)} [{event.kind}] {event.problem}") for event in result.events]
        else:
            model, inputs = build(name, dtype, eager)
            result = scan(model, **inputs)
            findings = [("finding", f"{place(finding)} [{finding.rule}] {finding.message}") for finding in result]
    except Exception as error:
        return [("error", f"{type(error).__name__}: {error}")]
    return findings + [("gap", f"{place(gap)} ({gap.kind}) {gap.reason}") for gap in result.not_analysed]


def main() -> None:
    parser = argparse.ArgumentParser(description="Scans tiny random transformers models in bf16 and fp16.")
    parser.add_argument("names", nargs="*", metavar="NAME", help="model types; all by default")
    parser.add_argument("--eager", action="store_true", help="use the models' own attention code, not SDPA")
    parser.add_argument("--diagnose", action="store_true", help="run diagnose, forward and backward, in place of scan")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in ARCHITECTURES]:
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(ARCHITECTURES)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", DefectWarning)
    names, counts = options.names or list(ARCHITECTURES), Counter[str]()
    for name in names:
        for label, dtype in DTYPES.items():
            for kind, detail in survey(name, dtype, options.eager, options.diagnose) or [("clean", "")]:
                counts[kind] += 1
                print(name, label, kind, *detail.splitlines()[:1], flush=True)
    totals = ", ".join(f"{kind}: {counts[kind]}" for kind in ("clean", "finding", "gap", "error"))
    print(f"{len(names)} architectures, {len(names) * len(DTYPES)} scans. {totals}")
    raise SystemExit(1 if counts["error"] else 0)


if __name__ == "__main__":
    main()
