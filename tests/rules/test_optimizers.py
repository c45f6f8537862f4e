"""`vanishing-epsilon` on optimizers whose weights and state are fp16."""

import pytest
import torch
from harness import cases

from fixed_inductor.testing import assert_keeps_contract, assert_left_alone
from fixed_inductor.testing.running import assert_no_rule_failed, compiled
from fixed_inductor.testing.spy import Spy

RULE = "vanishing-epsilon"
#: No gradient, three whose squares are 0 in fp16, and two ordinary ones. Each is exact.
GRADIENT = torch.tensor([0, 2**-17, -(2**-14), 2**-13, 2**-5, -1])
RATE = 0.25


def first_step(kind, dtype, spy=None, options=None, **settings):
    weights = [torch.nn.Parameter(torch.full((6,), start, dtype=dtype)) for start in (0.5, -0.25)]
    optimizer = kind(weights, lr=RATE, **settings)
    for weight in weights:
        weight.grad = GRADIENT.to(dtype)
    (optimizer.step if spy is None else compiled(optimizer.step, spy, fullgraph=False, options=options))()
    assert_no_rule_failed(spy)
    return torch.stack(weights).detach().double()


def outcomes(spy):
    return {(finding.rule, finding.fixed) for finding in spy.findings}


def assert_step_repaired(kind, spy, options=None, **settings):
    want = first_step(kind, torch.float64, **settings)
    assert not first_step(kind, torch.float16, **settings).isfinite().all()
    torch.testing.assert_close(
        first_step(kind, torch.float16, spy, options, **settings), want, rtol=2**-10, atol=2**-11
    )
    assert outcomes(spy) == {(RULE, True), (RULE, False)}, spy.findings
    assert all("stored state" in finding.outcome for finding in spy.findings if not finding.fixed)
    assert not spy.second_pass


@pytest.mark.parametrize("foreach", [False, True])
def test_adamw_after_code_generation(foreach):
    assert_step_repaired(torch.optim.AdamW, Spy(), {"emulate_precision_casts": True}, foreach=foreach)


OPTIMIZERS = {
    "Adam": (torch.optim.Adam, {}),
    "AMSGrad": (torch.optim.Adam, {"amsgrad": True}),
    "RMSprop": (torch.optim.RMSprop, {}),
    "Adagrad": (torch.optim.Adagrad, {}),
}


@pytest.mark.parametrize("foreach", [False, True])
@cases(OPTIMIZERS, "kind, settings")
def test_other_optimizers(kind, settings, foreach):
    assert_step_repaired(kind, Spy(codegen=False), foreach=foreach, **settings)


def test_a_list_is_still_stored_by_one_call():
    first_step(torch.optim.Adam, torch.float16, spy := Spy(codegen=False), foreach=True)
    assert spy.after[-1].count("copy_(") == spy.after[-1].count("_foreach_copy_(") == 3


HEALTHY = {
    "bfloat16": (torch.optim.AdamW, torch.bfloat16, {}),
    "float32": (torch.optim.AdamW, torch.float32, {}),
    "a guard that is held": (torch.optim.AdamW, torch.float16, {"eps": 1e-3}),
    "no division": (torch.optim.SGD, torch.float16, {"momentum": 0.9, "weight_decay": 0.01}),
}


@pytest.mark.parametrize("foreach", [False, True])
@cases(HEALTHY, "kind, dtype, settings")
def test_healthy_optimizers(kind, dtype, settings, foreach):
    first_step(kind, dtype, spy := Spy(codegen=False), foreach=foreach, **settings)
    assert not spy.findings and spy.before == spy.after


def test_addcmul_is_left_alone_however_dynamo_spells_it():
    gradient = torch.full((6,), 4, dtype=torch.float16)
    assert_left_alone(lambda m, g: m.addcmul_(g, g, value=0.25).sqrt(), torch.zeros(6).half(), gradient)
    assert_left_alone(lambda m, g: m.add_(g * g * 0.25).sqrt(), torch.zeros(6).half(), gradient)
    spy = assert_keeps_contract(lambda m, g: m + g * g * 0.25, torch.zeros(6).half(), gradient, codegen=False)
    assert outcomes(spy) == {("fp16-overflow", True)}


def state():
    return torch.randn(6).half(), GRADIENT.half(), torch.zeros(6).half()


def by_hand(weight, gradient, squares):
    squares *= 0.99
    squares += 0.01 * gradient * gradient
    weight.data -= 0.01 * gradient / (squares**0.5 + 1e-8)


def read_between_writes(weight, gradient, squares):
    head = squares[:3]
    squares.add_(1).mul_(0.5)
    seen = head * 2
    squares.zero_().addcmul_(gradient, gradient)
    weight.addcdiv_(gradient, squares.sqrt() + 1e-8)
    return seen, head, squares


def written_through_a_view(weight, gradient, squares):
    squares.addcmul_(gradient, gradient)
    squares[1:].add_(4)
    return weight.addcdiv_(gradient, squares.sqrt().add_(1e-8))


def source_written_afterwards(weight, gradient, squares):
    squares.copy_(size := gradient.abs())
    size[0] = 3
    return weight / (squares + 1e-8), size


def lists_that_feed_each_other(weight, gradient, squares):
    torch._foreach_add_([squares, weight], [weight, squares])
    sizes = torch._foreach_abs([squares, gradient])
    torch._foreach_maximum_(sizes, 1e-8)
    torch._foreach_div_([weight, gradient], sizes)


def read_under_autograd(weight, gradient, squares):
    with torch.no_grad():
        weight.mul_(0.5)
    return weight / (gradient.abs() + 1e-8)


WRITES = [by_hand, read_between_writes, written_through_a_view, source_written_afterwards, lists_that_feed_each_other]


@pytest.mark.parametrize("program", WRITES)
def test_writes_keep_their_meaning(program):
    assert (RULE, True) in outcomes(assert_keeps_contract(program, *state(), codegen=False))


def test_a_weight_that_was_updated_keeps_its_gradient():
    weight, *others = state()
    assert outcomes(assert_keeps_contract(read_under_autograd, weight.requires_grad_(), *others, codegen=False))


def test_state_under_a_guard_that_is_held_is_only_reported():
    def step(weight, gradient, squares):
        weight.addcdiv_(gradient, squares.lerp_(gradient.square(), 0.01).sqrt() + 1e-6)

    assert_left_alone(step, *state(), reported=RULE)


def test_a_running_variance_under_its_guard_is_left_alone():
    def norm(weight, x, variance):
        return weight * x / (variance.lerp_(x.clamp(-9, 9).square(), 0.1) + 1e-5).sqrt()

    assert_left_alone(norm, *state())
