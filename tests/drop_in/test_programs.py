import pytest
import torch
import torch.nn.functional as F
from programs import CENTRED, LOG_SIGMOID, MARGINS, ROW, log_sigmoid, rules_fixed
from torch._dynamo.utils import counters
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from fixed_inductor import FixedInductor
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy

pytestmark = pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")


def centre(x):
    return x - x.mean(-1, keepdim=True)


def assert_same(defective, mended, *inputs, codegen=True, **settings):
    spy = Spy(codegen)
    torch.testing.assert_close(evaluate(defective, inputs, spy, **settings), evaluate(mended, inputs))
    assert rules_fixed(spy)


def tracked(x):
    return x.clone().requires_grad_()


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_grad_modes(grad_mode):
    with grad_mode():
        assert torch.equal(torch.compile(log_sigmoid, backend=FixedInductor())(tracked(MARGINS)), LOG_SIGMOID)


@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "around"])
def test_autocast(is_inside):
    def program(x, w):
        with torch.autocast("cpu", enabled=is_inside or torch.is_autocast_enabled("cpu")):
            return centre(x @ w)

    with torch.autocast("cpu", enabled=not is_inside):
        got = torch.compile(program, backend=FixedInductor())(ROW.float(), torch.eye(64))
    assert got.dtype == torch.bfloat16 and torch.equal(got, CENTRED)


def test_dynamic_shapes_recompile_no_more_than_stock():
    def program(x, eps):
        return log_sigmoid(centre(x).float()) / (x.half().square().sum(-1, keepdim=True) + eps).sqrt()

    def graphs(backend):
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(program, backend=backend)
        for rows, columns in ((2, 8), (3, 8), (5, 8), (7, 8)):
            compiled(torch.randn(rows, columns, dtype=torch.bfloat16), 1e-8)
        return counters["stats"]["unique_graphs"]

    backend = FixedInductor()
    assert graphs(backend) == graphs("inductor") == 2
    assert {"log-of-exp", "premature-downcast", "fp16-overflow"} <= set(rules_fixed(backend))


def test_activation_checkpointing():
    def block(x):
        return checkpoint(lambda y: centre(log_sigmoid(y * 2).bfloat16()), x, use_reentrant=False)

    def mended(x):
        return centre(F.logsigmoid(x * 2).bfloat16().float()).bfloat16()

    assert_same(block, mended, tracked(MARGINS))


@pytest.mark.parametrize("flag", [True, False])
def test_cond(flag):
    def program(stable):
        return lambda p, x: torch.cond(p, lambda y: stable(y), lambda y: stable(-y), (x,))

    assert_same(program(log_sigmoid), program(F.logsigmoid), torch.tensor(flag), tracked(MARGINS))


def test_in_place_updates_and_aliased_outputs():
    def program(x, total):
        y = log_sigmoid(x)
        head = y[:2]
        y.mul_(2)
        total.add_(y)
        return y, head, total[1:]

    total = torch.ones(3)
    y, head, tail = torch.compile(program, backend=FixedInductor())(MARGINS, total)
    assert torch.equal(y, 2 * LOG_SIGMOID) and torch.equal(total, 1 + y)
    assert head.data_ptr() == y.data_ptr() and tail.data_ptr() == total[1:].data_ptr()


def test_an_input_that_is_overwritten_between_the_two_halves_of_a_match():
    def program(x):
        p = x.sigmoid()
        x.zero_()
        return p.log()

    assert torch.equal(torch.compile(program, backend=FixedInductor())(MARGINS.clone()), LOG_SIGMOID)


def test_a_write_through_a_view_ends_the_match():
    def program(x):
        p = x.sigmoid()
        p[:2] = 1
        return p.log()

    spy = Spy(codegen=False)
    assert torch.compile(program, backend=spy)(MARGINS).tolist() == [0, 0, 0] and not spy.findings


def test_a_defect_that_updates_its_input_in_place():
    def program(x):
        x -= x.mean(-1, keepdim=True)

    x, backend = ROW.clone(), FixedInductor()
    torch.compile(program, backend=backend, options={"emulate_precision_casts": True})(x)
    assert torch.equal(x, CENTRED) and rules_fixed(backend) == ["premature-downcast"]


def test_no_gradient_crosses_a_no_grad_block():
    def program(stable):
        def run(x):
            with torch.no_grad():
                p = x.sigmoid()
            return (F.logsigmoid(x).detach() if stable else p.log()) + x

        return run

    assert_same(program(False), program(True), tracked(MARGINS), codegen=False)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_tensor_subclasses(needs_grad):
    x, backend = TwoTensor(MARGINS.clone(), MARGINS * 2).requires_grad_(needs_grad), FixedInductor()
    got = torch.compile(lambda x: log_sigmoid(x), backend=backend)(x)
    assert isinstance(got, TwoTensor) and rules_fixed(backend) == ["log-of-exp"]
    assert torch.equal(got.a, LOG_SIGMOID) and torch.equal(got.b, 2 * LOG_SIGMOID)
    if needs_grad:
        assert torch.autograd.grad(got.sum(), x)[0].a.tolist() == [1, 1, 0]


def test_each_side_of_a_graph_break_is_repaired():
    def program(x):
        y = log_sigmoid(x)
        torch._dynamo.graph_break()
        return y + (-x).softmax(-1).log()

    backend = FixedInductor()
    assert torch.compile(program, backend=backend)(MARGINS).tolist() == [-200, -200, -320]
    assert rules_fixed(backend) == ["log-of-exp"] * 2


def test_vmap():
    backend = FixedInductor()
    got = torch.compile(lambda x: torch.vmap(log_sigmoid)(x), backend=backend, fullgraph=True)(MARGINS[None])
    assert torch.equal(got[0], LOG_SIGMOID) and not backend.not_analysed


@torch._dynamo.config.patch(compiled_autograd=True)
def test_compiled_autograd():
    x, backend = tracked(MARGINS), FixedInductor()
    torch.compile(lambda x: log_sigmoid(x).sum().backward(), backend=backend)(x)
    assert x.grad.tolist() == [1, 1, 0] and rules_fixed(backend) == ["log-of-exp"]
    assert "out of reach" in {gap.kind for gap in backend.not_analysed}
