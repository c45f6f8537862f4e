"""Fine-tune a pretrained model through the defective LoRA embedding, and plot the loss of three runs.

Stock Inductor trains on embeddings that were truncated to integers. This backend, on the same source, should follow
the mended source step for step.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
from lora_embedding import LoraEmbedding
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

from fixed_inductor import fixed_inductor

TEXT = (
    "The lighthouse keeper kept two ledgers. In the first she wrote the weather, the tides and the ships that passed. "
    "In the second she wrote what the first had rounded away: the half inch of rain, the minute by which the ferry "
    "was late, the gull that was not quite white. When the inspector came he read only the first, and found the "
    "island a place where nothing ever happened."
)


class MendedLoraEmbedding(LoraEmbedding):
    def forward(self, ids: Tensor) -> Tensor:
        return self.adapted(ids)


RUNS: dict[str, tuple[type[LoraEmbedding], Any, dict[str, Any]]] = {
    "defective source, stock Inductor": (LoraEmbedding, "inductor", {"color": "tab:red"}),
    "defective source, fixed-inductor": (LoraEmbedding, fixed_inductor, {"color": "tab:blue", "lw": 4, "alpha": 0.5}),
    "mended source, stock Inductor": (MendedLoraEmbedding, "inductor", {"color": "black", "ls": "--"}),
}


def train(pretrained: Any, ids: Tensor, run: str, steps: int) -> list[float]:
    """Trains the adapter and the layer norms, and returns the loss of each step."""
    embedding, backend, _ = RUNS[run]
    torch.manual_seed(0)
    model = copy.deepcopy(pretrained).eval()  # No dropout, so that the runs can be compared step by step.
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("ln_" in name or "norm" in name)
    model.set_input_embeddings(embedding(model.get_input_embeddings(), rank=8).to(ids.device))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    compiled = torch.compile(model, backend=backend)

    losses = []
    for _ in (progress := trange(steps, desc=run)):
        logits = compiled(ids[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}")
    return losses


def compare(pretrained: Any, ids: Tensor, steps: int, title: str, output: Path) -> dict[str, list[float]]:
    """Makes the three runs, and writes their plot."""
    curves = {run: train(pretrained, ids, run, steps) for run in RUNS}
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for run, losses in curves.items():
        axes.plot(range(1, steps + 1), losses, label=run, **RUNS[run][2])
    axes.set(title=title, xlabel="step", ylabel="training loss (nats per token)", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(output, dpi=130)
    return curves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent.parent / "docs" / "finetune.png")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if not options.output.parent.is_dir():
        parser.error(f"no such directory: {options.output.parent}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    pretrained: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    ids = torch.tensor([AutoTokenizer.from_pretrained(options.model).encode(TEXT)], device=device)
    title = f"{options.model} with a LoRA embedding"
    curves = compare(pretrained.to(device), ids, options.steps, title, options.output)

    for run, losses in curves.items():
        print(f"{run}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    _, repaired, mended = map(torch.tensor, curves.values())
    print(f"The last two differ by at most {(repaired - mended).abs().max():.1e}. The plot is in {options.output}.")


if __name__ == "__main__":
    main()
