import pytest
import torch
from torch import Tensor

from fixed_inductor.lowering import layouts
from fixed_inductor.lowering.layouts import declare_layouts, declared_layouts


@torch.library.custom_op("test_layouts::both", mutates_args=())
def both(x: Tensor, size: int, rows: bool, *, columns: bool) -> tuple[Tensor, Tensor, Tensor]:
    return x.clone(), x.amax(1), x.T.clone()


@torch.library.custom_op("test_layouts::in_place", mutates_args=("x",))
def in_place(x: Tensor, rows: bool) -> Tensor:
    return x.neg_().clone()


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(layouts, "_DECLARED", {})


@pytest.mark.parametrize("op", [both, torch.ops.test_layouts.both, torch.ops.test_layouts.both.default])
def test_every_spelling_declares_the_overload(op):
    declare_layouts(op, rows=(0, 1), columns=2)
    assert declared_layouts() == {torch.ops.test_layouts.both.default: {"rows": (0, 1), "columns": (2,)}}


def test_a_second_declaration_replaces_the_first():
    declare_layouts(both, rows=(0, 1))
    declare_layouts(both, columns=2)
    assert list(declared_layouts().values()) == [{"columns": (2,)}]


@pytest.mark.parametrize(
    ("op", "outputs", "message"),
    [
        (both, {}, "at least one bool argument"),
        (both, {"rowwise": 0}, r"no bool argument 'rowwise'; it has \['rows', 'columns'\]"),
        (both, {"size": 0}, "no bool argument 'size'"),
        (both, {"rows": ()}, "governs no output"),
        (both, {"rows": 3}, "has 3 outputs"),
        (both, {"rows": -1}, "has 3 outputs"),
        (both, {"rows": (0, 1), "columns": (1, 2)}, "output 1 .* named twice"),
        (in_place, {"rows": 0}, "mutates its arguments"),
        (torch.ops.aten.max, {"keepdim": 0}, "several overloads"),
    ],
)
def test_a_wrong_declaration_is_refused(op, outputs, message):
    with pytest.raises(ValueError, match=message):
        declare_layouts(op, **outputs)
    assert not declared_layouts()


def test_a_plain_function_is_refused():
    with pytest.raises(TypeError, match="got function"):
        declare_layouts(lambda x, rows: x, rows=0)
