import pytest
import torch
from expecttest import assert_expected_inline
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fixed_inductor.lowering import blockwise
from fixed_inductor.lowering.block_formats import Layout
from fixed_inductor.lowering.layouts import declare_layouts
from fixed_inductor.lowering.quantized_tensor import QuantizedTensor, quantize
from fixed_inductor.testing import assert_left_alone, snapshot
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy

RULE = "unused-fp8-layout"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROWS, COLUMNS, BOTH = (True, False), (False, True), (True, True)
CALLS = []


@torch.library.custom_op("unused_layout_test::cast", mutates_args=())
def cast(x: Tensor, plain: bool = True, *, transposed: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """Someone else's quantizer. No flag governs its last output."""
    CALLS.append((plain, transposed))
    return _cast(x, plain, transposed=transposed)


@cast.register_fake
def _cast(x, plain=True, *, transposed=True):
    layouts = [x if plain else x[:0], x.T if transposed else x[:0]]
    return *(layout.contiguous().to(torch.float8_e5m2) for layout in layouts), x.abs().max()


declare_layouts(cast, plain=0, transposed=1)


@pytest.fixture(autouse=True)
def record_calls(monkeypatch):
    write = blockwise._write

    def recorded(x, block, rowwise, columnwise):
        CALLS.append((rowwise is not None, columnwise is not None))
        write(x, block, rowwise, columnwise)

    monkeypatch.setattr(blockwise, "_write", recorded)


def assert_makes(layouts, fn, *inputs, codegen=True, **settings):
    """The compiled program makes just these layouts, in any order, and has the bits that it has without the rule."""
    want = evaluate(fn, inputs, Spy(codegen, ignore=[RULE]), **settings)
    CALLS.clear()
    spy = Spy(codegen)
    got = evaluate(fn, inputs, spy, **settings)
    assert sorted(CALLS) == sorted(layouts)
    assert {(finding.rule, finding.fixed) for finding in spy.findings} == {(RULE, True)}
    assert not spy.second_pass
    for a, b in zip(got, want, strict=True):
        assert a.dtype == b.dtype and torch.equal(a.double(), b.double())


def both(x, format="1x128"):
    return quantize(x, format, rowwise=True, columnwise=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("format", "dynamic"), [("1x128", False), ("128x128", True), ("mxfp8", False)])
def test_inference(format, dynamic, device):
    def fn(x):
        return both(x, format).rowwise, both(-x, format).columnwise

    x = torch.randn(2, 70, 200, dtype=torch.bfloat16, device=device)
    assert_makes([ROWS, COLUMNS], fn, x, dynamic=dynamic, codegen=device == "cuda" or format == "1x128")


@pytest.mark.parametrize(
    ("fn", "layouts"),
    [
        (lambda x: cast(x)[0], [ROWS]),
        (lambda x: cast(x, True, transposed=True)[1:], [COLUMNS]),
        (lambda x: cast(x=x, plain=True)[-2], [COLUMNS]),
        (lambda x: torch.ops.unused_layout_test.cast(x)[1].T.float() + 1, [COLUMNS]),
        (lambda x: torch.ops.unused_layout_test.cast.default(x)[2], [COLUMNS]),
    ],
    ids=["defaults", "given", "keywords", "packet", "one layout stays"],
)
def test_an_op_that_someone_else_declared(fn, layouts):
    assert_makes(layouts, fn, torch.randn(4, 8), codegen=False)


def test_uses_that_read_no_data():
    def fn(x):
        plain, transposed, _ = checkpoint(cast, x, use_reentrant=False)
        _unused = transposed.float() @ x
        return plain.float().view(transposed.shape) + torch.ones_like(transposed, dtype=x.dtype)

    assert_makes([ROWS], fn, torch.randn(4, 8), dynamic=True)


@torch.library.custom_op("unused_layout_test::square", mutates_args=())
def square(x: Tensor, plain: bool, transposed: bool, spare: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Its registered backward reads the second output."""
    CALLS.append((plain, transposed, spare))
    return _square(x, plain, transposed, spare)


@square.register_fake
def _square(x, *flags):
    return tuple((y if flag else y[:0]).clone() for y, flag in zip((x * x, 2 * x.T, x), flags, strict=True))


square.register_autograd(
    lambda ctx, grad, *_: (grad * ctx.saved_tensors[0].T, None, None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)
declare_layouts(square, plain=0, transposed=1, spare=2)


def test_a_layout_that_the_ops_own_backward_reads():
    x = torch.randn(4, 8, requires_grad=True)
    assert_makes([(True, True, False)], lambda x: square(x, True, True, True)[0], x)


def product(a, b):
    return QuantizedTensor("1x128", a, None).dequantize() @ QuantizedTensor("1x128", b, None).dequantize().T


class SavesItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        weight = both(weight)
        ctx.save_for_backward(x, *weight.columnwise)
        return product(both(x).rowwise, weight.rowwise)

    @staticmethod
    def backward(ctx, grad):
        x, *weight = ctx.saved_tensors
        grad = both(grad)
        return product(grad.rowwise, Layout(*weight)), product(grad.columnwise, both(x).columnwise)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("trains_x", "trains_weight", "layouts"),
    [  # Of the weight, the input, the gradient, and the input again.
        (True, True, [BOTH, ROWS, BOTH, COLUMNS]),
        (True, False, [BOTH, ROWS, ROWS]),
        (False, True, [ROWS, ROWS, COLUMNS, COLUMNS]),
        (False, False, [ROWS, ROWS]),
    ],
    ids=["training", "frozen weight", "first layer", "inference"],
)
def test_a_linear_layer(trains_x, trains_weight, layouts, device):
    x = torch.randn(128, 128, device=device, requires_grad=trains_x)
    weight = torch.randn(128, 128, device=device, requires_grad=trains_weight)
    assert_makes(layouts, lambda x, weight: SavesItsInput.apply(x, weight), x, weight)


class SavesBothLayouts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(*cast(x)[:2])
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        _, transposed = ctx.saved_tensors
        return grad * transposed.T.float()


@pytest.mark.parametrize("device", DEVICES)
def test_a_layout_that_is_saved_and_never_read(device):
    assert_makes([COLUMNS], lambda x: SavesBothLayouts.apply(x), torch.randn(4, 8, device=device, requires_grad=True))


def stores(x, buffer):
    plain, transposed, _ = cast(x)
    buffer.copy_(transposed)
    return plain


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, _: cast(x),
        lambda x, _: cast(x, transposed=False)[0],
        lambda x, _: (q := both(x)).dequantize() - q.dequantize(columnwise=True),
        lambda x, _: ((q := both(x)).rowwise, q.columnwise.scales),
        stores,
    ],
    ids=["returned", "not asked for", "read", "scales alone", "stored"],
)
def test_layouts_that_are_used(fn):
    assert_left_alone(fn, torch.randn(4, 8), torch.zeros(8, 4))


def test_snapshot():
    assert_expected_inline(
        snapshot(lambda x: cast(x)[1], torch.randn(4, 8)),
        """\
# before
%0: f8_e5m2[4, 8] = unused_layout_test::cast(x)
%1: f8_e5m2[8, 4] = getitem(%0, index=1)
return %1
# after
%0: f8_e5m2[0, 8] = unused_layout_test::cast(x, plain=False)
%1: f8_e5m2[8, 4] = getitem(%0, index=1)
return %1""",
    )
