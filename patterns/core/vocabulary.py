"""One name for each operation, however it was spelled: method, function, operator or ATen overload.

`describe` gives a node's op and its operands in a fixed order, so that one rule serves Dynamo's graphs, exported
programs and ATen joint graphs. An op that is not listed here keeps its own name, and all its inputs are operands.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

#: Where an operand sits in a node: a position or a keyword, then an index if the argument is a list.
Slot = tuple[int | str, ...]

AVERAGE_POOLS = tuple(f"{kind}avg_pool{n}d" for kind in ("", "adaptive_") for n in (1, 2, 3))

_SPELLINGS = {
    "abs": "absolute",
    "add": "radd",
    "amax": "max",
    "amin": "min",
    "and": "and_ bitwise_and",
    "attention": "scaled_dot_product_attention",
    "cast": "to type type_as float double half bfloat16 long int short char byte bool cpu cuda _to_copy"
    " convert_element_type",
    "cat": "concat concatenate vstack hstack row_stack",
    "clamp": "clip clamp_min clamp_max relu relu6 hardtanh",
    "div": "truediv true_divide divide rtruediv rdiv",
    "floordiv": "floor_divide",
    "full": "full_like new_full zeros zeros_like new_zeros ones ones_like new_ones scalar_tensor tensor new_tensor",
    "gather": "embedding index_select index take take_along_dim",
    "log_softmax": "_log_softmax",
    "lshift": "bitwise_left_shift",
    "matmul": "mm bmm mv dot inner linear einsum tensordot vecdot outer ger rmatmul",
    "mean": "nanmean",
    "mul": "multiply rmul",
    "neg": "negative",
    "norm": "vector_norm",
    "or": "or_ bitwise_or",
    "pow": "square rpow",
    "remainder": "mod fmod",
    "round": "floor ceil trunc fix",
    "rshift": "bitwise_right_shift",
    "scaled_mm": "_scaled_mm _scaled_mm_v2",
    "sigmoid": "expit",
    "softmax": "_softmax _safe_softmax",
    "sub": "subtract rsub",
    "sum": "nansum",
    "view": "reshape view_as reshape_as _unsafe_view flatten unflatten ravel squeeze unsqueeze permute transpose t T mT"
    " numpy_T"
    " movedim moveaxis swapaxes swapdims expand expand_as broadcast_to repeat repeat_interleave tile slice select"
    " narrow split split_with_sizes chunk unbind flip roll diagonal contiguous clone alias detach data _get_data_attr"
    " lift_fresh lift_fresh_copy rearrange",
    "where": "masked_fill",
    "xor": "bitwise_xor",
}
_OPS = {spelling: op for op, spellings in _SPELLINGS.items() for spelling in spellings.split()}

# Parameters in call order. Operands carry their position in the op's own order; the others are options.
_BINARY = "input:0 other:1"
_SIGNATURES = {
    **dict.fromkeys(("add", "sub", "mul", "div", "maximum", "minimum", "matmul", "remainder", "xlogy"), _BINARY),
    **dict.fromkeys(("floordiv", "rshift", "and", "or", "xor"), _BINARY),
    **dict.fromkeys(("rsub", "rtruediv", "rdiv", "rpow", "rmatmul"), "input:1 other:0"),
    **dict.fromkeys(("sum", "mean", "amax", "amin", "logsumexp"), "input:0 dim keepdim"),
    **dict.fromkeys(("softmax", "softmin", "log_softmax", "cumsum"), "input:0 dim"),
    **dict.fromkeys(("view", "cast", "bitcast", "square", "relu", "relu6"), "input:0"),
    **dict.fromkeys(("cat", "stack"), "tensors:0 dim"),
    **dict.fromkeys(("gather", "index_select"), "input:0 dim index:1"),
    **dict.fromkeys(("index", "take", "take_along_dim"), "input:0 indices:1"),
    "aten.embedding": "weight:0 indices:1 padding_idx scale_grad_by_freq sparse",
    "attention": "query:0 key:1 value:2 attn_mask:3",
    "bitsandbytes::dequantize_4bit": "A:0 absmax:1 blocksize quant_type shape dtype out:2",
    "clamp": "input:0 min:1 max:2",
    "clamp_max": "input:0 max:2",
    "cosine_similarity": "x1:0 x2:1 dim eps",
    "dropout": "input:0 p training",
    "einsum": "equation *:0",
    "embedding": "input:1 weight:0 padding_idx max_norm norm_type scale_grad_by_freq sparse",
    "full": "size fill_value:0",
    "full_like": "input fill_value:0",
    "linspace": "start:0 end:1 steps",
    "linear": "input:0 weight:1 bias:2",
    "logit": "input:0 eps",
    "hardtanh": "input:0 min_val:1 max_val:2",
    "interpolate": "input:0 size scale_factor mode",
    "layer_norm": "input:0 normalized_shape weight:1 bias:2",
    "masked_fill": "input:2 mask:0 value:1",
    "new_full": "input size fill_value:0",
    "new_tensor": "input data:0",
    "norm": "input:0 p dim keepdim",
    "normalize": "input:0 p dim eps",
    "pad": "input:0 pad mode value:1",
    "polar": "abs:0 angle:1",
    "pow": "input:0 exponent:1",
    "rms_norm": "input:0 normalized_shape weight:1",
    "scalar_tensor": "s:0",
    "tensor": "data:0",
    "Tensor.where": "input:1 condition:0 other:2",
    "threshold": "input:0 threshold value:1",
    "where": "condition:0 input:1 other:2",
    "_scaled_mm": "input:0 mat2:1 scale_a:2 scale_b:3 bias:4 scale_result out_dtype use_fast_accum",
    "_scaled_mm_v2": "input:0 mat2:1 scale_a:2 recipe_a swizzle_a scale_b:3 recipe_b swizzle_b bias:4 out_dtype"
    " contraction_dim use_fast_accum",
}
_KEYWORDS = {"self": "input", "x": "input", "axis": "dim", "keepdims": "keepdim", "ord": "p", "vec2": "other"}

# Operands that a spelling implies, by position.
_IMPLIED: dict[str, dict[int, float]] = {
    **{name: {0: 0.0} for name in ("zeros", "zeros_like", "new_zeros")},
    **{name: {0: 1.0} for name in ("ones", "ones_like", "new_ones")},
    "clamp": {1: -math.inf, 2: math.inf},
    "hardtanh": {1: -1.0, 2: 1.0},
    "pad": {1: 0.0},
    "relu": {1: 0.0, 2: math.inf},
    "relu6": {1: 0.0, 2: 6.0},
    "square": {1: 2},
}
# What each element of a tuple result is. Any other element of a view's result is a view.
_ELEMENTS = {
    "amax": ("view", "argmax"),
    "amin": ("view", "argmin"),
    "aminmax": ("amin", "amax"),
    "var_mean": ("var", "mean"),
    "std_mean": ("std", "mean"),
    "topk": ("view", "argsort"),
    "sort": ("view", "argsort"),
}
_KNOWN_MODULES = ("torch", "_operator", "operator", "math", "builtins", "einops")


@dataclass(frozen=True)
class Call:
    """A node in the common vocabulary. An operand has no slot when its spelling only implies it."""

    op: str
    spelling: str
    operands: tuple[tuple[Any, Slot | None], ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    #: The options that were passed by position, and where.
    positions: dict[str, int] = field(default_factory=dict)


def spelling_of(target: Any) -> str:
    """The bare name of a torch function, method or ATen op; `namespace::name` for a custom op."""
    if isinstance(target, str):
        name = target
    elif hasattr(target, "overloadpacket") or hasattr(target, "overloads"):
        namespace, _, name = str(getattr(target, "overloadpacket", target)).partition(".")
        if namespace not in ("aten", "prims"):
            return f"{namespace}::{name}"
    else:
        name, module = getattr(target, "__name__", ""), getattr(target, "__module__", None) or "torch"
        if module.partition(".")[0] not in _KNOWN_MODULES:
            return f"{module}.{name}"
    if name.startswith("__"):
        name = name.strip("_")
    name = name.removeprefix("prim_")  # How Dynamo 2.11 names the methods of a DTensor.
    return name.removeprefix("special_").removeprefix("linalg_")


def op_of(spelling: str) -> str:
    return _OPS.get(spelling, spelling)


def describe(node: Node, example: Callable[[Node], Any]) -> Call:
    """`example` gives the fake value of a node."""
    if node.op not in ("call_function", "call_method"):
        name = {"placeholder": "input", "get_attr": "input"}.get(node.op, node.op)
        return Call(name, name, _all_inputs(node))
    if node.target is operator.getitem:
        return _describe_subscript(node, example)
    spelling = str(node.args[1]) if node.target is getattr else spelling_of(node.target)
    op = op_of(spelling)
    second = node.args[1] if len(node.args) > 1 else node.kwargs.get("other", node.kwargs.get("dtype"))
    if spelling in ("max", "min") and isinstance(second, Node):
        op = f"{spelling}imum"
    elif spelling == "view" and isinstance(second, torch.dtype):
        op = "bitcast"
    elif node.kwargs.get("rounding_mode") is not None:
        op = "floordiv"
    elif node.kwargs.get("alpha", 1) != 1:
        opposite = {"add": "sub", "sub": "add"}.get(op) if node.kwargs["alpha"] == -1 else None
        op = opposite or f"scaled_{op}"

    prefix = "Tensor" if node.op == "call_method" else "torch" if _is_python_function(node.target) else "aten"
    signature = next((_SIGNATURES[key] for key in (f"{prefix}.{spelling}", spelling, op) if key in _SIGNATURES), None)
    if signature is None or (op == "where" and len(node.args) + len(node.kwargs) < 3):
        return Call("nonzero" if op == "where" else op, spelling, _all_inputs(node), dict(node.kwargs))
    if op == "full" and spelling in _IMPLIED:
        signature = ""
    return _bind(node, op, spelling, signature)


def _is_python_function(target: Any) -> bool:
    return hasattr(target, "__code__")


def _bind(node: Node, op: str, spelling: str, signature: str) -> Call:
    keywords = {_KEYWORDS.get(key, key): key for key in node.kwargs}
    if op == "matmul" and spelling != "linear":
        keywords = {{"mat2": "other", "vec": "other"}.get(name, name): key for name, key in keywords.items()}
    implied = _IMPLIED.get(spelling, _IMPLIED.get(op, {}))
    operands: dict[int, list[tuple[Any, Slot | None]]] = {at: [(value, None)] for at, value in implied.items()}
    options = {name: node.kwargs[key] for name, key in keywords.items()}
    positions: dict[str, int] = {}
    for index, parameter in enumerate(signature.split()):
        name, _, position = parameter.partition(":")
        if name == "*":
            operands[int(position)] = [x for i in range(index, len(node.args)) for x in _flatten(node.args[i], (i,))]
        elif index < len(node.args) or name in keywords:
            key = index if index < len(node.args) else keywords[name]
            value = node.args[key] if isinstance(key, int) else node.kwargs[key]
            options.pop(name, None)
            if not position:
                options[name] = value
                positions |= {name: key} if isinstance(key, int) else {}
            elif value is not None:
                operands[int(position)] = _flatten(value, (key,))
    return Call(op, spelling, tuple(x for at in sorted(operands) for x in operands[at]), options, positions)


def _flatten(value: Any, slot: Slot) -> list[tuple[Any, Slot | None]]:
    if isinstance(value, list | tuple):
        return [x for i, item in enumerate(value) if item is not None for x in _flatten(item, (*slot, i))]
    return [(value, slot)]


def _all_inputs(node: Node) -> tuple[tuple[Any, Slot | None], ...]:
    arguments: list[tuple[int | str, Any]] = [*enumerate(node.args), *node.kwargs.items()]
    return tuple(x for key, value in arguments for x in _flatten(value, (key,)) if isinstance(x[0], Node))


def _describe_subscript(node: Node, example: Callable[[Node], Any]) -> Call:
    source, index = node.args
    first = ((source, (0,)),)
    if not isinstance(source, Node):
        return Call("getitem", "getitem", _all_inputs(node))
    if isinstance(example(source), torch.Tensor):
        tensors = [x for x in _all_inputs(node)[1:] if isinstance(example(x[0]), torch.Tensor)]
        if tensors:
            leading = tensors[0][1] in ((1,), (1, 0))
            return Call("gather", "index", (*first, *tensors), {} if leading else {"dim": None})
        return Call("view", "slice", first)
    whole = op_of(spelling_of(source.target)) if source.op != "placeholder" else "input"
    if whole in _ELEMENTS and isinstance(index, int):
        return Call(_ELEMENTS[whole][index], "getitem", first, {"index": index})
    return Call("view" if whole == "view" else "getitem", "getitem", first, {"index": index})
