"""What the table reads from a call must be what torch computes, on torch's own sample inputs for that op."""

import functools
import itertools
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.operator_schemas import normalize_function
from torch.utils._pytree import tree_leaves, tree_map_only

from fixed_inductor.passes.adapters.dialects import Exported
from fixed_inductor.patterns import Trait, compute, facts, ops, paths
from fixed_inductor.patterns.graph.calls import spelling_of
from fixed_inductor.patterns.graph.flow import Flow
from fixed_inductor.patterns.rules.fp16_overflow.contraction import Contraction

SAMPLES = 8
FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p atanh sin cos sigmoid tanh erf sign"


@functools.cache
def op_db():
    """Importing it freezes the flags of `torch.backends`, which other tests set."""
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def reduced(fn):
    def meaning(value, x):
        result = fn(x, paths.reduced_dims(value), keepdim=bool(value.option("keepdim"))) if x.dim() else fn(x, 0)
        return result.to(value.dtype)

    return meaning


def contracted(value, *operands):
    if (product := Contraction.of(value)) is None:
        return None
    result = product.alpha * product.multiply(*operands[-2:], torch.bmm)
    return result + product.beta * operands[0] if product.addends else result


def looked_up(value, table, ids, *others):
    return table[ids] if value.spelling == "embedding" and value.option("max_norm") is None else None


#: The result from the operands in the table's order, for the ops that have no `fold`. None if it does not say.
MEANINGS = {
    ops.WHERE: lambda value, *operands: torch.where(*operands),
    ops.CAST: lambda value, x: x.to(value.dtype),
    ops.FULL: lambda value, x: torch.as_tensor(x, dtype=torch.float64).to(value.dtype).expand(value.shape),
    ops.ARANGE: lambda value, *operands: torch.arange(*operands, dtype=value.dtype),
    ops.CAT: lambda value, *parts: torch.cat(parts, value.option("dim", 0)) if value.spelling == "cat" else None,
    ops.STACK: lambda value, *parts: torch.stack(parts, value.option("dim", 0)),
    ops.GATHER: looked_up,
    ops.SUM: reduced(torch.sum),
    ops.MEAN: reduced(torch.mean),
    ops.AMAX: reduced(torch.amax),
    ops.AMIN: reduced(torch.amin),
    ops.LOGSUMEXP: reduced(torch.logsumexp),
    ops.SOFTMAX: lambda value, x: x.softmax(value.option("dim"), value.dtype),
    ops.LOG_SOFTMAX: lambda value, x: x.log_softmax(value.option("dim"), value.dtype),
    ops.SOFTMIN: lambda value, x: (-x).softmax(value.option("dim"), value.dtype),
    ops.CUMSUM: lambda value, x: x.cumsum(value.option("dim"), dtype=value.dtype),
    ops.MATMUL: contracted,
    ops.BADDBMM: contracted,
    ops.XLOGY: lambda value, x, y: torch.xlogy(x, y),
    ops.LOG_SIGMOID: lambda value, x: F.logsigmoid(x),
    **{
        op: lambda value, *operands: getattr(torch, value.op)(*operands)
        for op in ops.table()
        if op.traits & Trait.COMPARES and op is not ops.EQUAL
    },
    **dict.fromkeys(FUNCTIONS.split(), lambda value, x: getattr(torch, value.op)(x)),
}


def calls(info, sample):
    """The function, its aliases, the method, the function with keywords, and the ATen op, as one-node graphs."""
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    for target in filter(callable, [info.op, *(alias.op for alias in info.aliases)]):
        if not getattr(target, "__module__", "").startswith("torch.testing") and "lambda" not in repr(target):
            yield graph_of("call_function", target, args, kwargs)
            try:
                named = normalize_function(target, args, kwargs, normalize_to_only_use_kwargs=True)
            except (RuntimeError, TypeError, ValueError):  # Several overloads fit, or it has no signature.
                continue
            yield named and graph_of("call_function", target, *named)
    if info.method_variant is not None and isinstance(sample.input, torch.Tensor):
        yield graph_of("call_method", info.name, args, kwargs)
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    try:
        traced = make_fx(lambda *_: info.op(*args, **kwargs), pre_dispatch=True)(*tensors).graph
    except RuntimeError:  # It reads data.
        return
    for node in traced.nodes:
        if node.op == "call_function" and all(source.op == "placeholder" for source in node.all_input_nodes):
            real = dict(zip(traced.find_nodes(op="placeholder"), tensors, strict=True))
            yield graph_of(node.op, node.target, *torch.fx.map_arg((node.args, node.kwargs), real.get))


def graph_of(kind, target, args, kwargs):
    """None if torch does not take the call."""
    graph = Graph()

    def placeholder(x):
        node = graph.placeholder("x")
        node.meta["val"] = x.clone()
        return node

    try:
        own = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        result = (getattr(torch.Tensor, target) if kind == "call_method" else target)(*own[0], **own[1])
    except (TypeError, RuntimeError, AttributeError):
        return None
    node = graph.create_node(kind, target, *tree_map_only(torch.Tensor, placeholder, (tuple(args), dict(kwargs))))
    node.meta["val"] = result
    graph.output(node)
    return Flow(graph, Exported(graph, {})).value(node)


def elements(x):
    return torch.as_tensor(x, dtype=torch.float64).flatten()


def assert_read_rightly(value):
    result, operands = value.tensor, [operand.example for operand in value.operands]
    numbers = elements(result)[~elements(result).isnan()]
    low, high = facts.range(value)
    assert ((numbers >= low - 1e-9) & (numbers <= high + 1e-9)).all(), "range"
    if value.op in MEANINGS and (meant := MEANINGS[value.op](value, *operands)) is not None:
        torch.testing.assert_close(result, meant, equal_nan=True)
    if value.op.fold is not None:
        wide = torch.broadcast_tensors(*(torch.as_tensor(x, dtype=torch.float64) for x in operands))
        for got, *given in itertools.islice(zip(*(x.flatten().tolist() for x in (result, *wide)), strict=True), 20):
            meant = compute(value.op, *given)
            assert meant is None or not math.isfinite(sum(given)) or got == pytest.approx(meant), "fold"
    if value.has(Trait.ELEMENTWISE):
        assert value.shape == torch.broadcast_shapes(*(operand.shape for operand in value.operands)), "elementwise"
    if value.has(Trait.MOVES | Trait.PICKS):
        given = torch.cat([elements(torch.as_tensor(x.example, dtype=result.dtype)) for x in value.data])
        assert torch.isin(numbers, given).all(), "moves"
    if value.has(Trait.KEEPS_ORDER):
        assert torch.equal(elements(result), elements(operands[0])), "order"
    if value.has(Trait.KEEPS_PLACE):
        assert value.shape == value.operand.shape, "place"
    is_given_whole = all(not elements(x.example).frac().nan_to_num().any() for x in value.data)
    if value.has(Trait.MAKES_WHOLE) or (value.has(Trait.KEEPS_WHOLE) and is_given_whole):
        assert not numbers.frac().nan_to_num().any(), "whole"


def readings():
    """Each call that the table knows, on torch's samples as they are and rounded."""
    for info in op_db():
        name = info.name.rpartition(".")[2].strip("_").replace("logsigmoid", "log_sigmoid")
        dtype = next((each for each in (torch.float64, torch.int64) if each in info.supported_dtypes("cpu")), None)
        if dtype is None or name not in ops.SPELLINGS:
            continue
        for index, sample in enumerate(itertools.islice(info.sample_inputs("cpu", dtype), 2 * SAMPLES)):
            if index % 2:
                sample = sample.transform(lambda x: x.round() if torch.is_tensor(x) and x.is_floating_point() else x)
            for value in filter(None, calls(info, sample)):
                is_dense = value.tensor is not None and value.tensor.layout == torch.strided
                if is_dense and value.numel and not value.op.is_opaque and not value.dtype.is_complex:
                    yield value, sample


@pytest.mark.slow
def test_every_spelling_that_torch_has_samples_for():
    failures, seen = {}, set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for value, sample in readings():
            seen.add(value.spelling)
            try:
                assert_read_rightly(value)
            except (AssertionError, RuntimeError, TypeError) as error:
                failures.setdefault(
                    f"{value.node.target}", f"{error!r:.200} {value.node.format_node()} {sample.summary()}"
                )
    assert not failures, "\n".join(f"{name}: {failure}" for name, failure in failures.items())
    assert len(seen) > 200


def parameters_of(spelling):
    """The names of the positional parameters of each overload that torch has."""
    name = spelling.rpartition(".")[2] if spelling.startswith(("F.", "Tensor.")) else spelling.partition(".")[0]
    for prefix, namespace in itertools.product(("", "linalg_", "special_"), (torch.ops.aten, torch.ops.prims)):
        packet = getattr(namespace, prefix + name, None)
        for overload in packet.overloads() if packet and spelling_of(packet) == name else ():
            yield [each.name for each in getattr(packet, overload)._schema.arguments if not each.kwarg_only]


def test_no_schema_has_a_parameter_in_another_place():
    """A name that the signature has must mean the same, whether it is passed by position or by keyword."""
    checked, wrong = 0, set()
    for spelling, entry in ops.SPELLINGS.items():
        for names in [] if spelling.startswith(("tl.", "F.", "Tensor.")) else parameters_of(spelling):
            by_position = entry.signature.bind(names, {})
            by_keyword = entry.signature.bind((), {name: name for name in names})
            if len(names) > 1 and by_position is not None and by_keyword is not None:
                checked += 1
                a, b = ([x.argument for x in each.operands] for each in (by_position, by_keyword))
                if a != b or any(
                    by_keyword.options.get(k, x) != x for k, x in by_position.options.items() if isinstance(x, str)
                ):
                    wrong.add(f"{spelling}{names}")
    assert not wrong and checked > 300
