import pytest
import torch
from programs import CENTRED, LOG_SIGMOID, MARGINS, ROW, log_sigmoid, rules_fixed

from fixed_inductor import FixedInductor
from fixed_inductor.exporting import repair_exported

pytestmark = pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, input, rows):
        self.calls.add_(1)
        centred = rows.clone()
        centred -= rows.float().mean(-1, keepdim=True).to(rows.dtype)
        return {"logs": log_sigmoid(input * self.gain), "centred": centred}


def export(**options):
    sizes = ({0: torch.export.Dim.DYNAMIC}, None)
    return torch.export.export(Model(), (MARGINS, ROW), dynamic_shapes=sizes, **options)


def assert_right(module):
    got = module(MARGINS.repeat(2), ROW)
    assert torch.equal(got["logs"], LOG_SIGMOID.repeat(2)) and torch.equal(got["centred"], CENTRED)


@pytest.mark.parametrize("strict", [False, True])
def test_the_copy_is_repaired_and_the_original_is_not(strict, tmp_path):
    program, backend = export(strict=strict), FixedInductor()
    repaired = repair_exported(program, backend)
    assert sorted(rules_fixed(backend)) == ["log-of-exp", "premature-downcast"]
    assert [gap.kind for gap in backend.not_analysed] == ["out of reach"] * 2
    assert program.module()(MARGINS, ROW)["logs"][0] == -torch.inf
    torch.export.save(repaired, tmp_path / "model.pt2")
    for each in (repaired, repaired.run_decompositions(), torch.export.load(tmp_path / "model.pt2")):
        assert_right(each.module())


@pytest.mark.slow
def test_aot_inductor(tmp_path):
    repaired = repair_exported(export(), FixedInductor())
    path = torch._inductor.aoti_compile_and_package(repaired, package_path=str(tmp_path / "model.pt2"))
    assert_right(torch._inductor.aoti_load_package(path))


def test_a_module_is_refused():
    with pytest.raises(TypeError, match=r"expected the result of torch\.export\.export, got Model"):
        repair_exported(Model())
