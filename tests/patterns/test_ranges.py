"""Every transfer function, against what torch and Triton compute."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from harness import cases, first, flow_of, result_of

from fixed_inductor.passes.adapters.dialects import Forward
from fixed_inductor.passes.adapters.kernel_launch import read
from fixed_inductor.patterns import facts, ops, rounded
from fixed_inductor.patterns.analysis.ranges import TRANSFERS
from fixed_inductor.patterns.graph.flow import Flow
from fixed_inductor.patterns.kernels import Kernel

INF = math.inf
INDEX = torch.tensor([[3, 0, 1, 1]] * 4)


def written(x, y):
    z = x.clone()
    z[0].copy_(y[0])
    z[1].add_(y[1])
    z[2].fill_(7.5)
    return z


def assigned(x, y):
    z = x.clone()
    z.__setitem__(0, y[0])
    return z


def ints(x):
    return x.clamp(-1e4, 1e4).int()


#: Programs of two 4 x 4 matrices. Every value in each is checked.
PROGRAMS = {
    "arithmetic": lambda x, y: (x + y, x - y, x * y, x * x, x / y, -x, x.abs(), x.reciprocal(), x.add(y, alpha=-1)),
    "powers": lambda x, y: (
        x**2,
        x**y,
        x.abs() ** 0.5,
        x.sqrt(),
        x.rsqrt(),
        ints(x).clamp(1, 9) ** ints(y).clamp(0, 5),
    ),
    "exponentials": lambda x, y: (x.exp(), x.exp2(), x.log(), x.log2(), x.log1p(), x.sigmoid()),
    "softplus": lambda x, y: (F.softplus(x), F.softplus(x, -1), F.softplus(x, 1, -5), F.logsigmoid(x)),
    "bounded": lambda x, y: (x.sin(), x.cos(), x.tanh(), x.erf(), x.sign(), x.frac(), F.softsign(x), F.hardsigmoid(x)),
    "rounding": lambda x, y: (x.round(), x.floor(), x.ceil(), x.trunc(), x // y, x.div(y, rounding_mode="trunc")),
    "residues": lambda x, y: (x % y, x.fmod(y), ints(x) % (ints(y) | 1), ints(x).fmod(ints(y) | 1), ints(x) // 3),
    "bits": lambda x, y: (ints(x) & ints(y), ints(x) | ints(y), ints(x) ^ ints(y), ints(x) >> (ints(y) & 7)),
    "shift left": lambda x, y: ints(x) << (ints(y) & 7),
    "casts": lambda x, y: (ints(x), ints(x).byte(), ints(x).char() * 3, x.bool(), x.bfloat16(), x.half(), x.float()),
    "FP8": lambda x, y: [x.to(t).float() for t in (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)],
    "limits": lambda x, y: (x.clamp(y), x.clamp(-y, y), x.relu(), F.relu6(x), x.maximum(y), x.minimum(y)),
    "threshold": lambda x, y: (F.threshold(x, 0.5, 20), x.log().fmax(y), x.log().fmin(y), x.minimum(y) - y.maximum(x)),
    "NaN replaced": lambda x, y: (x.log().nan_to_num(nan=300), (x / 0).nan_to_num(1, -5, 7), x.exp().nan_to_num()),
    "moves": lambda x, y: (x.T[1:], x.gather(1, INDEX), torch.cat([x, y]), torch.stack([x, y]), x.where(y > 0, y)),
    "zeros moved in": lambda x, y: (x.tril(), x.triu(), x[0].diag(), F.pad(x, (1, 1)), F.pad(x, (1, 1), value=-9.0)),
    "scatters": lambda x, y: (x.scatter(1, INDEX, y), x.index_fill(0, INDEX[0], 50), x.index_copy(0, INDEX[0], y)),
    "other moves": lambda x, y: (x.masked_scatter(y > 0, y), torch.meshgrid(x[0], y[0], indexing="ij")[1].neg()),
    "shuffled": lambda x, y: F.pixel_shuffle(x.view(4, 2, 2), 2),
    "through our op": lambda x, y: torch.ops.fixed_inductor.with_gradient(x, y),
    "through gates": lambda x, y: torch.ops.fixed_inductor.close_gate(torch.ops.fixed_inductor.open_gate(x)[0], y),
    "a filled diagonal": lambda x, y: x.clone().fill_diagonal_(50),
    "written": written,
    "assigned": assigned,
    "extremes": lambda x, y: (x.amax(1), x.amin(), x.aminmax()[0], x.median(), x.topk(2)[0], x.sort()[0], x.max(1)[1]),
    "sums": lambda x, y: (
        x.sum(1),
        x.sum(),
        x.cumsum(0),
        x.mean(0),
        (x > 0).sum(0),
        x.clamp(-9, 9).sum(dtype=torch.long),
    ),
    "spreads": lambda x, y: (x.norm(), x.var(), x.std(0), F.cosine_similarity(x, y)),
    "distances": lambda x, y: (torch.cdist(x.double(), y.double()), F.pdist(x.double()), F.pairwise_distance(x, y)),
    "softmaxes": lambda x, y: (x.softmax(0), F.softmin(x, 1), x.log_softmax(1)),
    "norms": lambda x, y: (
        F.layer_norm(x, (4, 4)),
        torch.rms_norm(x, (4,)),
        F.layer_norm(x, (4,), y[0]),
        F.normalize(x, -1),
    ),
    "over a norm": lambda x, y: (
        x / x.norm(2, 1, True),
        x / x.norm(2, 1),
        x / x.norm(-1, 1, True),
        x / x.abs().amax(0),
    ),
    "shifted": lambda x, y: (x - x.amax(1, True), x - x.amax(1), x.T - x.amax(1, True), x - x.amax(1)[:, None]),
    "cosines": lambda x, y: [F.normalize(x, dim=a) @ F.normalize(y, dim=b).T for a in (0, 1) for b in (0, 1)],
    "cosines by hand": lambda x, y: [(z := x / x.norm(2, a, keep)) @ z.T for a in (0, 1) for keep in (False, True)],
    "dropout": lambda x, y: (F.dropout(x, 0.3), F.dropout(x, 0.999), F.dropout(x, 1.0), F.dropout(x, 0.5, False)),
    "resized": lambda x, y: [F.interpolate(x[None, None], (7, 7), mode=m) for m in ("nearest", "bilinear", "bicubic")],
    "made": lambda x, y: (
        x.new_full((2,), 3.5),
        torch.fill(x, 2.5),
        torch.rand_like(x),
        F.one_hot((x > 0).long(), 2),
        x.max().item(),
    ),
    **{
        f"pools in {n}d": lambda x, y, n=n: [
            getattr(F, f"{kind}_pool{n}d")(x.float().view(1, 1, *[2] * (n - 1), -1), *sizes)
            for kind, sizes in (("avg", (2, 1, 1)), ("adaptive_avg", (1,)), ("max", (2,)))
        ]
        for n in (1, 2, 3)
    },
}


def random_flow(program, rng):
    """Each input is clamped to a random interval, and holds both of its ends."""
    dtype = rng.choice([torch.float64, torch.float32, torch.bfloat16])
    numbers = [0, 1, -1, 0.5, 2, 127, 255.9, *(rng.gauss(0, size) for size in (0.01, 1, 1, 10, 300))]
    ends = [sorted(rng.sample(numbers, 2)) for _ in "xy"]
    inputs = [low + (high - low) * (3 * torch.rand(4, 4, dtype=torch.float64) - 1) for low, high in ends]
    return flow_of(lambda x, y: program(x.clamp(*ends[0]), y.clamp(*ends[1])), *(x.to(dtype) for x in inputs))


def assert_sound(value, elements):
    elements = torch.as_tensor(elements, dtype=torch.float64)
    elements = elements[~elements.isnan()]
    # A sum or a library function may be a few units in the last place off.
    slack = 4 * torch.finfo(value.dtype).eps if value.is_float else 0
    for low, high in (facts.range(value), facts.sampled_range(value)):
        assert low <= high, value
        assert (elements >= (low - slack * abs(low) if math.isfinite(low) else low)).all(), (value, low, elements.min())
        assert (elements <= (high + slack * abs(high) if math.isfinite(high) else high)).all(), (
            value,
            high,
            elements.max(),
        )


@cases(PROGRAMS)
def test_a_range_holds_every_element(program):
    for seed in range(60):
        torch.manual_seed(seed)
        flow = random_flow(program, random.Random(seed))
        # The example of a tensor that is written holds its last version, which is the result.
        for value in {*(x for x in flow if not x.is_written), result_of(flow)}:
            if isinstance(value.example, torch.Tensor | float):
                assert_sound(value, value.example)


def captured(program, *inputs, **settings):
    flows = []

    def backend(gm, example_inputs):
        flows.append(Flow(gm.graph, Forward(gm.graph)))
        return gm.forward

    return flows, torch.compile(program, backend=backend, fullgraph=True, **settings)(*inputs)


def factories(x, start, end, step):
    return torch.arange(start, end, step), torch.linspace(start, end, 5), torch.eye(2), torch.rand(64)


@pytest.mark.parametrize("seed", range(6))
def test_factories(seed):
    rng = random.Random(seed)
    start, step = rng.randint(-9, 9), rng.choice([1, 3, -2, 0.3])
    (flow,), results = captured(factories, torch.ones(1), start, start + step * rng.uniform(1, 9), step)
    for value, result in zip(flow.value(flow.graph.output_node()).operands, results, strict=True):
        assert_sound(value, result)


def test_a_dynamic_size_bounds_only_the_sampled_range():
    (flow,), _ = captured(lambda x: (x > 0).sum() + torch.arange(len(x)), torch.ones(5), dynamic=True)
    assert facts.sampled_range(result_of(flow)) == (0, 9)
    assert facts.range(result_of(flow)).high > 2**62


@triton.jit
def counting(out_ptr, start, end):
    low, high = 1.0, 0.5
    for index in range(start, end):
        low = tl.minimum(low, 0.25)
        high = high + 1.0
        tl.store(out_ptr + 8 + tl.program_id(0) * 16 + index - start, index)
    picked = tl.program_id(0) if tl.program_id(0) > 0 else -tl.num_programs(0)
    tl.store(out_ptr + 64 + tl.program_id(0) * 4, picked)
    tl.store(out_ptr + 64 + tl.program_id(0) * 4 + 1, low)
    tl.store(out_ptr + 64 + tl.program_id(0) * 4 + 2, high)
    tl.store(out_ptr + 64 + tl.program_id(0) * 4 + 3, tl.cdiv(tl.program_id(0) + 5, 3))


def kernel_ranges(start, end, programs):
    types = {"out_ptr": tl.pointer_type(tl.float32), "start": tl.int32, "end": tl.int32}
    return Kernel(read(counting), types, {"start": start, "end": end}, read, (programs,))


@pytest.mark.parametrize("seed", range(6))
def test_loops_branches_and_program_ids(seed):
    rng = random.Random(seed)
    start, turns, programs = rng.randint(-9, 9), rng.randint(1, 9), rng.randint(1, 3)
    kernel = kernel_ranges(start, start + turns, programs)
    index, picked, low, high, blocks = (store.operands[1] for store in kernel if store.op is ops.STORE)
    assert_sound(index, range(start, start + turns))
    assert_sound(picked, [-programs, *range(1, programs)])
    assert_sound(blocks, [-(-(program + 5) // 3) for program in range(programs)])
    assert_sound(low, [1.0, 0.25])
    assert_sound(high, [0.5 + turn for turn in range(turns + 1)])
    assert (facts.range(low).high, facts.range(high).low, facts.range(picked).high) == (1, 0.5, programs - 1)


def test_every_transfer_function_is_tested():
    flows = [random_flow(program, random.Random(0)) for program in PROGRAMS.values()]
    flows += [*captured(factories, torch.ones(1), 0, 3, 1)[0], kernel_ranges(0, 2, 2)]
    seen = {x.computes for flow in flows for value in flow for x in (value, *value.operands)}
    assert sorted(set(TRANSFERS) - seen) == []


TIGHT = {
    "unknown": (lambda x: x + 1, (-INF, INF)),
    "affine": (lambda x: 1 - 3 * x.clamp(-1, 2), (-5, 4)),
    "square": (lambda x: (y := x.tanh()) * y, (0, 1)),
    "sum of a mask": (lambda x: (x > 0).sum(1), (0, 8)),
    "shifted": (lambda x: (x - x.amax(1, keepdim=True)).exp(), (0, 1)),
    "over its norm": (lambda x: x / (x.norm(dim=1, keepdim=True) + 1e-6), (-1, 1)),
    "cosines": (lambda x: F.normalize(x) @ F.normalize(x).T, (-1, 1)),
    "unit columns": (lambda x: F.normalize(x, dim=0) @ F.normalize(x, dim=0).T, (-INF, INF)),
    "NaN replaced": (lambda x: x.tanh().nan_to_num(nan=300), (-1, 300)),
    "truncated": (lambda x: (x.sigmoid() * 2.5 + 1.25).long(), (1, 3)),
    "range": (lambda x: torch.arange(2, 11, 4), (2, 10)),
    "head of a range": (lambda x: torch.arange(100)[:5], (0, 4)),
    "nibble": (lambda x: (x.abs().byte() >> 4) ^ 8, (0, 15)),
    "wraps around": (lambda x: x.abs().byte() - 8, (0, 255)),
    "padded": (lambda x: F.pad(F.relu6(x), (1, 1), value=-2.0), (-2, 6)),
}


@cases(TIGHT, "program, expected")
def test_known_ranges(program, expected):
    (flow,), _ = captured(program, torch.randn(4, 8))
    assert facts.range(result_of(flow)) == expected


def test_a_chain_of_any_length_keeps_its_range():
    def program(x):
        y = x.sigmoid()
        for _ in range(5000):
            y = 1 - y
        return y

    assert facts.range(result_of(flow_of(program, torch.ones(1)))) == (0, 1)


@pytest.mark.parametrize("end, scale", [(257, 1), (258, 1), (257, 0.25), (64, 3), (128, 3), (64, 0.1)])
def test_exactness_agrees_with_rounding(end, scale):
    (flow,), result = captured(lambda x: torch.arange(end).bfloat16() * scale, torch.ones(1))
    assert facts.is_exact(result_of(flow)) == torch.equal(result.double(), torch.arange(end).double() * scale)


def test_a_literal_is_folded_before_rounding():
    assert facts.literal(first(flow_of(lambda x: torch.ones_like(x).half() * 1e-9, torch.ones(1)), "mul")) == 1e-9


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e5m2, torch.float32])
def test_rounding_agrees_with_torch(dtype):
    numbers = torch.randn(2000) * 10.0 ** torch.randint(-44, 38, (2000,))
    numbers = torch.cat([numbers, torch.tensor([65519.0, 65520.0, 1 + 2**-8, 1 + 3 * 2**-8])])
    assert [rounded(number, dtype) for number in numbers.tolist()] == numbers.to(dtype).double().tolist()
