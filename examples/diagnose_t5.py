"""Find where a pretrained T5 parts from float64 in fp16, and plot its error and headroom layer by layer.

`half()` also narrows the projections that `from_pretrained(dtype=torch.float16)` would have kept in fp32. The loss
stays finite, because the model clamps its infinities, and is wrong.
"""

import argparse
import re
from pathlib import Path

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from fixed_inductor import diagnose

SOURCE = "translate English to German: The lighthouse keeper wrote down the weather, the tides and the ships."
TARGET = "Die Leuchtturmwärterin notierte das Wetter, die Gezeiten und die Schiffe."


def plot(layers: dict[str, tuple[float, float]], path: Path) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    errors, headrooms = figure.subplots(2, sharex=True)
    errors.semilogy(list(layers), [error for error, _ in layers.values()], "o-", color="tab:red")
    errors.set_ylabel("relative error")
    headrooms.semilogy(list(layers), [headroom for _, headroom in layers.values()], "o-")
    headrooms.axhline(1, color="black", linestyle="--", label="overflow")
    headrooms.set_ylabel("headroom")
    headrooms.tick_params("x", labelrotation=90)
    headrooms.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-base", help="a name on the hub, or a folder")
    parser.add_argument("--plot", type=Path, default=Path("diagnose.png"))
    options = parser.parse_args()

    batch = AutoTokenizer.from_pretrained(options.model)(SOURCE, text_target=TARGET, return_tensors="pt")
    model = AutoModelForSeq2SeqLM.from_pretrained(options.model)
    with torch.no_grad():
        print(f"loss in fp32: {model(**batch).loss:.3f}")
        model.half()
        with diagnose() as report:
            loss = model(**batch).loss
    print(f"loss in fp16: {loss:.3f}\n\n{report}")

    blocks: dict[str, tuple[float, float]] = {}
    for name, layer in report.layers.items():
        if found := re.match(r"(\w+)\.block\.(\d+)\.", name):
            error, headroom = blocks.get(block := " ".join(found.groups()), (0.0, layer.headroom))
            blocks[block] = max(error, layer.error), min(headroom, layer.headroom)
    plot(blocks, options.plot)


if __name__ == "__main__":
    main()
