import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from harness import cases

from fixed_inductor.testing import snapshot
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy

RULE = "quant-state-copy"


@dataclasses.dataclass
class State:
    scales: torch.Tensor
    blocksize: int = 64
    inner: "State | None" = None


def state():
    return State(torch.arange(8.0), inner=State(torch.ones(3)))


def rebinds(s, ids):
    mine = copy.deepcopy(s)
    mine.scales = s.scales[ids]
    mine.blocksize = 2
    return mine.scales * mine.blocksize + mine.inner.scales.sum()


def compiled(fn, spy):
    return torch.compile(fn, backend=spy, fullgraph=True)


def test_a_copy_that_is_only_read_is_not_made():
    s, ids, spy = state(), torch.tensor([3, 1]), Spy()
    with pytest.warns(UserWarning, match=RULE):
        assert compiled(rebinds, spy)(s, ids).tolist() == [9, 5]
    assert [(f.rule, f.fixed, f.lineno) for f in spy.findings] == [(RULE, True, rebinds.__code__.co_firstlineno + 1)]
    assert "clone" not in spy.after[0]
    assert (s.scales.tolist(), s.blocksize) == (list(range(8)), 64)


def test_stock_inductor_still_breaks_the_graph():
    with pytest.raises(torch._dynamo.exc.Unsupported, match="deepcopy"):
        torch.compile(rebinds, fullgraph=True)(state(), torch.tensor([0]))


def test_a_copy_that_is_written_to_is_made():
    def fn(s):
        mine = copy.deepcopy(s)
        mine.scales.mul_(2)
        s.inner.scales.add_(1)
        return mine.scales.sum() + mine.inner.scales.sum()

    s, spy = state(), Spy()
    assert compiled(fn, spy)(s).item() == 56 + 3
    assert (s.scales.sum().item(), s.inner.scales.sum().item()) == (28, 6)
    assert not spy.findings


def test_a_copy_that_escapes_is_independent():
    s, spy = state(), Spy()
    mine = compiled(lambda s: copy.deepcopy(s), spy)(s)
    mine.scales.zero_(), mine.inner.scales.zero_()
    assert type(mine) is State and mine.inner is not s.inner and mine.blocksize == 64
    assert (s.scales.sum().item(), s.inner.scales.sum().item()) == (28, 3)
    assert not spy.findings


def test_containers_and_shared_objects():
    def fn(states):
        mine = copy.deepcopy(states)
        mine["a"][0].blocksize = 1
        return mine["b"][0].scales * mine["b"][0].blocksize

    s = state()
    assert torch.equal(evaluate(fn, [{"a": [s], "b": (s,)}], Spy(codegen=False))[0], s.scales)


@dataclasses.dataclass(slots=True)
class Slots:
    scales: torch.Tensor


Named = collections.namedtuple("Named", "scales")
HOLDERS = {
    "slots": Slots,
    "namedtuple": Named,
    "ordered dict and callables": lambda scales: State(scales, inner=collections.OrderedDict(a=State, b=state)),
}


@cases(HOLDERS, "hold")
def test_kinds_of_state(hold):
    def fn(s):
        return copy.deepcopy(s), copy.deepcopy(s).scales + 1

    s = hold(torch.zeros(1))
    with pytest.warns(UserWarning, match=RULE):
        mine, result = compiled(fn, Spy(codegen=False))(s)
    assert (type(mine), mine, result) == (type(s), s, 1) and mine.scales is not s.scales


def through_numpy(x):
    array = x.numpy()
    array += 1


ALIASES = {
    "bitcast": lambda x: x.view(torch.int32),
    "as_tensor": torch.as_tensor,
    "unfold": lambda x: x.unfold(0, 2, 2),
    "tensor_split": lambda x: x.tensor_split(2)[0],
    "dropout that is off": lambda x: F.dropout(x, training=False),
}
HIDDEN_WRITES = {
    "batch_norm": lambda x: F.batch_norm(torch.ones(3, 8), x, torch.ones(8), training=True),
    "numpy": through_numpy,
}


@pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")
@cases(ALIASES, "alias")
def test_an_alias_that_escapes_is_independent(alias):
    s = state()
    compiled(lambda s: alias(copy.deepcopy(s).scales), Spy(codegen=False))(s).zero_()
    assert s.scales.sum() == 28


@cases(HIDDEN_WRITES, "write")
def test_a_hidden_write_does_not_reach_the_original(write):
    def fn(s):
        mine = copy.deepcopy(s)
        write(mine.scales)
        return mine.scales - s.scales

    assert torch.equal(evaluate(fn, [state()], Spy(codegen=False))[0], fn(state()))


def test_an_input_that_shares_memory_in_a_later_call():
    def fn(scales, other):
        mine = copy.deepcopy(scales)
        other.add_(1)
        return mine + 0

    run, scales = compiled(fn, Spy(codegen=False)), torch.zeros(2)
    run(scales, torch.zeros(2))
    assert not run(scales, scales[:]).any()


def test_a_tensor_keeps_its_attributes():
    s = state()
    s.scales.unit = "volt"
    assert torch.compile(lambda s: copy.deepcopy(s), backend=Spy(codegen=False))(s).scales.unit == "volt"


class CountsCopies(State):
    def __deepcopy__(self, memo):
        return State(self.scales + 100, inner=self.inner)


def sharing_memory():
    scales = torch.arange(8.0)
    return State(scales, inner=State(scales[:3]))


def writes(s):
    mine = copy.deepcopy(s)
    mine.scales.data.add_(1)
    return mine.scales.sum() + mine.inner.scales.sum()


UNUSUAL = {
    "its own copy method": lambda: CountsCopies(torch.ones(2), inner=state()),
    "shared memory": sharing_memory,
    "a parameter": lambda: State(torch.nn.Parameter(torch.ones(2)), inner=state()),
}


@pytest.mark.parametrize("make", UNUSUAL.values(), ids=UNUSUAL)
def test_what_cannot_be_copied_faithfully_goes_to_the_real_deepcopy(make):
    spy = Spy(codegen=False)
    assert torch.compile(writes, backend=spy)(make()) == writes(make())
    assert not spy.findings


def test_report_keeps_the_graph_break():
    spy = Spy(codegen=False, action="report")
    with pytest.warns(UserWarning, match=RULE):
        assert torch.compile(rebinds, backend=spy)(state(), torch.tensor([3])).item() == 9
    assert [(f.rule, f.fixed) for f in spy.findings] == [(RULE, False)]
    assert "graph break" in {gap.kind for gap in spy.not_analysed}


def test_snapshot():
    assert_expected_inline(
        snapshot(rebinds, state(), torch.tensor([3, 1])),
        """\
# before
%0: f32[2] = gather(s.scales, ids)
%1: f32[2] = mul(%0, 2)
%2: f32[] = sum(___stack0.inner.scales)
%3: f32[2] = add(%1, %2)
return %3, %0
# after
%0: f32[2] = gather(s.scales, ids)
%1: f32[2] = mul(%0, 2)
%2: f32[] = sum(s.inner.scales)
%3: f32[2] = add(%1, %2)
return %3""",
    )
