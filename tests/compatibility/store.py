"""Writes what users store, with the installed release: `python tests/compatibility/store.py FOLDER`.

format_1/ was written by commit d67fce8 under torch 2.11, the oldest torch that must open it.
"""

import pickle
import sys
import warnings
from pathlib import Path

import torch

from fixed_inductor import FixedInductor, fixed_inductor, repair_exported, scan, verify

E4M3 = torch.float8_e4m3fn


class Stacked(torch.nn.Module):
    def forward(self, a, a_scale, b, b_scale):
        return torch.cat([a, b]), torch.maximum(a_scale, b_scale)


class Operators(torch.nn.Module):
    """Calls the operators that only a GPU's repairs insert."""

    def forward(self, ids, table, packed, absmax):
        from fixed_inductor.lowering.blockwise import quantize_blockwise
        from fixed_inductor.lowering.embedding_4bit import embedding_4bit
        from fixed_inductor.lowering.lora_embedding import lora_embedding
        from fixed_inductor.lowering.scaled_mm import scaled_mm_columns

        one, codes = torch.ones(()), table[:16].to(E4M3)
        return (
            lora_embedding(ids, table, table[:, :2], table[:2], 0.5),
            embedding_4bit(ids, packed, absmax, width=64, blocksize=64, quant_type="nf4", dtype=torch.float32),
            quantize_blockwise(table, "1x128", E4M3, True, False)[0].float(),
            scaled_mm_columns(codes, [codes.T, codes.T], one, [one, 2 * one], None, torch.float32, False),
        )


def stacked_inputs():
    codes = torch.tensor([[448.0, 224.0]]).to(E4M3)
    return codes, torch.tensor(0.5), codes.clone(), torch.tensor(1.0)


def operator_inputs():
    table = (torch.arange(16 * 128.0).view(16, 128) % 7 - 3) / 4
    return torch.tensor([3, 0]), table, torch.arange(128).byte(), torch.tensor([1.0, 2.0, 3.0, 4.0])


def log_sigmoid(x):
    return x.sigmoid().log()


def main(folder):
    warnings.simplefilter("ignore")
    stored = {
        "default backend": fixed_inductor,
        "backend": FixedInductor("report", ignore=["mask-overflow"], opt_in=["narrow-positions"]),
        "scan": scan(log_sigmoid, torch.ones(2)),
        "verification": verify(log_sigmoid, torch.ones(2)),
    }
    (folder / "objects.pickle").write_bytes(pickle.dumps(stored))
    Operators()(*operator_inputs())
    programs = {
        "stacked": repair_exported(torch.export.export(Stacked(), stacked_inputs())),
        "operators": torch.export.export(Operators(), operator_inputs()),
    }
    for name, program in programs.items():
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds the paths of this machine.
        torch.export.save(program, folder / f"{name}.pt2")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
