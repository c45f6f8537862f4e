"""Uses the package as an install of torch for the CPU does. It takes the folder of an exported program and its call."""

import sys
from pathlib import Path

sys.modules["triton"] = None

import torch
from compatibility import store

from fixed_inductor import FixedInductor
from fixed_inductor.lowering import embedding_4bit, lora_embedding, requantize  # noqa: F401


@torch.library.custom_op("tests::same", mutates_args=())
def same(x: torch.Tensor) -> torch.Tensor:
    """The forward stage cannot see into it, so the joint stage runs too."""
    return x.clone()


same.register_fake(torch.empty_like)


def check_repairs():
    def defective(x, *stacked):
        return store.log_sigmoid(same(x)), *store.Stacked()(*stacked)

    backend = FixedInductor()
    compiled = torch.compile(defective, backend=backend, fullgraph=True)
    logarithm, codes, scale = compiled(torch.tensor([-200.0]), *store.stacked_inputs())
    assert logarithm.tolist() == [-200] and (codes.float() * scale).tolist() == [[224, 112], [448, 224]]
    assert [finding.fixed for finding in backend.findings] == [True, True]


def check_exported_programs(folder):
    inputs, want = torch.load(folder / "call.pt")
    torch.testing.assert_close(torch.export.load(folder / "program.pt2").module()(*inputs), want)

    want = store.Operators()(*store.operator_inputs())
    released = torch.export.load(Path(store.__file__).parent / "format_1" / "operators.pt2")
    torch.testing.assert_close(released.module()(*store.operator_inputs()), want, rtol=0, atol=0)


if __name__ == "__main__":
    check_repairs()
    check_exported_programs(Path(sys.argv[1]))
