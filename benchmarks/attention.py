"""fp16 attention, as textbooks and as transformers write it, against stock Inductor on the same source."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.rows import SHIPPED
from benchmarks.runner import DEVICE, Comparison, repaired, run, stock, training

RULE = "fp16-overflow"
#: For each model with two layers: its kind in transformers, the sizes that are not the default, and its input.
MODELS = {
    "Llama": ("llama", {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}, (4, 2048)),
    "GPT-2": ("gpt2", {}, (8, 1024)),
    "BERT": ("bert", {}, (32, 512)),
    "ViT": ("vit", {}, (64, 3, 224, 224)),
}


def attend(q: Tensor, k: Tensor, v: Tensor, keep: Tensor | None) -> Tensor:
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
    return (scores if keep is None else scores + (1 - keep) * -1e9).softmax(-1) @ v


def attend_filled(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
    return (q @ k.mT / math.sqrt(q.size(-1))).masked_fill(~keep, -math.inf).softmax(-1) @ v


def _alone(work: str, program: Callable[..., Tensor], width: int, keep: Tensor | None, trains: bool) -> Comparison:
    heads = [torch.randn(4, 16, 2048, width, device=DEVICE).half().requires_grad_(trains) for _ in range(3)]
    works = [repaired(RULE, program, *heads, keep), stock(program, *heads, keep)]
    ours, peer = (training(each, heads) if trains else each for each in works)
    return Comparison(f"{work}{', forward and backward' * trains}", ours, {SHIPPED: peer}, with_memory=True)


def textbook(width: int, trains: bool = False, is_masked: bool = False) -> Comparison:
    """Stock Inductor fuses these too."""
    keep = (torch.rand(4, 1, 1, 2048, device=DEVICE) < 0.9).half() if is_masked else None
    return _alone(f"textbook attention, heads of {width}{', masked' * is_masked}", attend, width, keep, trains)


def filled(trains: bool) -> Comparison:
    """A boolean mask in a tensor, as small GPTs keep it. Stock Inductor does not fuse this."""
    keep = torch.ones(2048, 2048, dtype=torch.bool, device=DEVICE).tril()
    return _alone("attention under masked_fill, heads of 64", attend_filled, 64, keep, trains)


def model(name: str, trains: bool = False) -> Comparison:
    from transformers import AutoConfig, AutoModel  # Few jobs need it, and it is slow to import.

    kind, sizes, shape = MODELS[name]
    config = AutoConfig.for_model(kind, num_hidden_layers=2, use_cache=False, **sizes)
    with torch.device(DEVICE):
        module: nn.Module = AutoModel.from_config(config, attn_implementation="eager", dtype=torch.float16)
        x = torch.randn(shape).half() if len(shape) > 2 else torch.randint(config.vocab_size, shape)
    module.train(trains).requires_grad_(trains)

    def forward(x: Tensor) -> Tensor:
        return module(x).last_hidden_state

    works = [repaired(RULE, forward, x), stock(forward, x)]
    ours, peer = (training(work, module.parameters()) if trains else work for work in works)
    work = f"{name}, {' x '.join(map(str, shape))}, {'forward and backward' if trains else 'inference'}"
    return Comparison(work, ours, {SHIPPED: peer}, with_memory=True)


JOBS = [
    partial(model, "Llama", trains=True),
    *(partial(model, name) for name in MODELS),
    *(partial(textbook, width, trains) for width in (64, 128) for trains in (False, True)),
    partial(textbook, 64, is_masked=True),
    *(partial(filled, trains) for trains in (False, True)),
]

if __name__ == "__main__":
    run(JOBS)
