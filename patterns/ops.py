"""Each op once: its name, its traits, and the signature of each way to spell it in a graph or a Triton kernel.

A spelling is the bare name of a function, method or ATen op. A prefix narrows it to a function of
`torch.nn.functional` (`F.`), a method (`Tensor.`) or a function of Triton (`tl.`).
"""

from __future__ import annotations

import difflib
import enum
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fixed_inductor.patterns.signature import Signature


class Trait(enum.Flag):
    """What a rule or an analysis may assume of an op, without naming it."""

    #: Each element of the result is computed from the elements at its own place.
    ELEMENTWISE = enum.auto()
    #: The two operands may be swapped.
    COMMUTES = enum.auto()
    #: Each element of the result is an element of a data operand, chosen by its place.
    MOVES = enum.auto()
    #: Each element of the result is an element of an operand, chosen by its size.
    PICKS = enum.auto()
    #: It puts several tensors side by side.
    JOINS = enum.auto()
    #: A view that lists the same elements in the same order.
    KEEPS_ORDER = enum.auto()
    #: A view that leaves each element in its place.
    KEEPS_PLACE = enum.auto()
    #: A view that reorders the dimensions.
    PERMUTES = enum.auto()
    #: A view that only repeats elements along dimensions of size 1.
    BROADCASTS = enum.auto()
    #: A view that no gradient passes.
    DETACHES = enum.auto()
    #: It combines elements from along some dimensions.
    REDUCES = enum.auto()
    #: It adds its operands or their elements, each with a sign.
    ADDS = enum.auto()
    #: It multiplies or divides by an operand.
    SCALES = enum.auto()
    #: Each element of the result is a mean of elements of the operand.
    AVERAGES = enum.auto()
    #: It sums products, as a layer does.
    CONTRACTS = enum.auto()
    #: A norm, an activation or another step that stands between layers, and keeps real-valued features such.
    KEEPS_FEATURES = enum.auto()
    #: A logarithm of the operand itself.
    LOGARITHM = enum.auto()
    #: A root, an inverse or a logarithm: the result is small for any large operand.
    REDUCES_MAGNITUDE = enum.auto()
    #: It is flat, to the last digit, far from zero.
    SATURATES = enum.auto()
    #: A sine or a cosine.
    PERIODIC = enum.auto()
    #: It gives whole numbers if it is given whole numbers.
    KEEPS_WHOLE = enum.auto()
    #: It gives whole numbers, whatever it is given.
    MAKES_WHOLE = enum.auto()
    #: Its operands are meant to be integers.
    TAKES_INTEGERS = enum.auto()
    #: It reads integers as bits or as residues.
    MODULAR = enum.auto()
    #: It gives booleans from the order or the equality of its operands.
    COMPARES = enum.auto()
    #: It looks for NaNs, and passes none on.
    CATCHES_NAN = enum.auto()
    #: It looks for infinities, and passes none on.
    CATCHES_INFINITY = enum.auto()
    #: It makes a tensor from numbers alone, and takes a `dtype`.
    FACTORY = enum.auto()
    #: The same call may give another result.
    UNREPEATABLE = enum.auto()
    #: It reads only the shapes and dtypes of tensors.
    READS_NO_DATA = enum.auto()
    #: What it is given leaves the program.
    LEAVES = enum.auto()


class Operator(str):
    """An op. It equals its name, so `value.op == "add"` and `value.op is ops.ADD` say the same."""

    traits = Trait(0)
    #: Whether the table knows what it computes. Nothing is assumed of an opaque op.
    is_opaque = True
    #: What it gives on Python numbers.
    fold: Callable[..., Any] | None = None
    #: The numbers at which it is infinite, and the operand that they apply to.
    poles: tuple[int, ...] = ()
    pole_operand = 0


@dataclass(frozen=True)
class Spelling:
    op: Operator
    signature: Signature
    #: The op's traits, and those of this spelling alone.
    traits: Trait


_OPERATORS: dict[str, Operator] = {}
SPELLINGS: dict[str, Spelling] = {}


def named(name: str) -> Operator:
    """The op of that name. One that is not in the table is opaque."""
    return _OPERATORS.setdefault(name, Operator(name))


def table() -> list[Operator]:
    return [op for op in _OPERATORS.values() if not op.is_opaque]


def mistake_in(name: str) -> str | None:
    """Why no value can have an op of that name, if none can."""
    if name in SPELLINGS and name not in table():
        return f"{name!r} is a spelling of the op {str(SPELLINGS[name].op)!r}"
    namespaces = (torch, torch.Tensor, torch.nn.functional, torch.special, torch.linalg, torch.ops.aten, operator)
    if name in table() or "::" in name or "." in name or any(hasattr(each, name) for each in namespaces):
        return None
    close = difflib.get_close_matches(name, [*table(), *(key for key in SPELLINGS if "." not in key)], n=1)
    meant = close and (SPELLINGS[close[0]].op if close[0] in SPELLINGS else close[0])
    return f"there is no op {name!r}" + (f"; did you mean {str(meant)!r}?" if meant else "")


def _op(name: str, traits: Trait = Operator.traits, spellings: dict[str, str] | str = "", **facts: Any) -> Operator:
    """`spellings` maps names to their signature. A bare signature is that of the op's own name."""
    op = named(name)
    vars(op).update(facts, traits=traits, is_opaque=False)
    _spell(op, spellings if isinstance(spellings, dict) else {name: spellings} if spellings else {})
    return op


def _spell(op: Operator, spellings: dict[str, str], traits: Trait = Operator.traits) -> None:
    for names, text in spellings.items():
        SPELLINGS.update(dict.fromkeys(names.split(), Spelling(op, Signature(text), op.traits | traits)))


def _unary(name: str, traits: Trait = Operator.traits, others: str = "", triton: str = "", **facts: Any) -> Operator:
    spellings = {f"{name} {others}": "input:0", triton or f"tl.{name}": "x:0"}
    return _op(name, Trait.ELEMENTWISE | traits, spellings, **facts)


def _binary(name: str, traits: Trait = Operator.traits, others: str = "", **facts: Any) -> Operator:
    return _op(name, Trait.ELEMENTWISE | traits, {f"{name} {others}": _PAIR, f"tl.{name}": _TRITON_PAIR}, **facts)


T = Trait
_PAIR, _SWAPPED = "input:0 other:1", "input:1 other:0"
_TRITON_PAIR = "x:0 y:1 * sanitize_overflow propagate_nan ieee_rounding"
_REDUCTION = "input:0 dim keepdim * dtype"
_PLACEMENT = "dtype layout device pin_memory requires_grad memory_format"
_MOVES, _PICKS, _ADDS = (trait | T.KEEPS_WHOLE for trait in (T.MOVES, T.PICKS, T.ADDS))
_BITWISE = T.MODULAR | T.TAKES_INTEGERS

# The structure of a program.

INPUT = _op("input", T.UNREPEATABLE)
OUTPUT = _op("output", T.LEAVES)
NUMBER = _op("number", T.READS_NO_DATA)
ITEM = _op("item", T.TAKES_INTEGERS, {"item _local_scalar_dense": "input:0"})
GETITEM = _op("getitem", T.KEEPS_WHOLE)
#: A tensor after a write. Its operands are the write and, unless that covers it all, the tensor as it was.
MUTATED = _op("mutated", T.UNREPEATABLE)
#: A node that autograd derived, and one inside `vmap` or a nested tensor. Neither is what it seems.
GRADIENT, TRANSFORMED = _op("gradient", T.UNREPEATABLE), _op("transformed", T.UNREPEATABLE)
SIZE = _op("size", T.READS_NO_DATA, {"size sym_size": "input dim"})
ASSERT_METADATA = _op("_assert_tensor_metadata", T.READS_NO_DATA, f"input size stride {_PLACEMENT}")

# Making tensors.

FULL = _op(
    "full",
    T.FACTORY | T.KEEPS_WHOLE,
    {
        "full": f"size fill_value:0 * {_PLACEMENT}",
        "full_like": f"input fill_value:0 * {_PLACEMENT}",
        "new_full": f"input size fill_value:0 * {_PLACEMENT}",
        "zeros zeros_like new_zeros": f"*size input _:0=0 {_PLACEMENT}",
        "ones ones_like new_ones": f"*size input _:0=1 {_PLACEMENT}",
        "scalar_tensor": f"s:0 * {_PLACEMENT}",
        "tensor": f"data:0 * {_PLACEMENT}",
        "new_tensor": f"input data:0 * {_PLACEMENT}",
        "tl.zeros": "shape dtype * _:0=0",
    },
)
ARANGE = _op(
    "arange",
    T.FACTORY | T.KEEPS_WHOLE,
    {
        "arange": f"start:0=0 end:1 step:2=1 * {_PLACEMENT}",
        "arange.end": f"end:1 * _:0=0 step:2=1 {_PLACEMENT}",
        "tl.arange": "start:0 end:1 * _:2=1",
    },
)
LINSPACE = _op("linspace", T.FACTORY, f"start:0 end:1 steps * {_PLACEMENT}")
EYE = _op("eye", T.MAKES_WHOLE, f"n m * {_PLACEMENT}")
ONE_HOT = _op("one_hot", T.MAKES_WHOLE | T.TAKES_INTEGERS, {"one_hot": "input:0 num_classes"})
EMPTY_LIKE, NEW_EMPTY, RAND, RAND_LIKE, RANDN_LIKE = (
    _op(name, T.READS_NO_DATA | T.UNREPEATABLE, f"*size input generator {_PLACEMENT}")
    for name in ("empty_like", "new_empty", "rand", "rand_like", "randn_like")
)
RANDINT, RANDPERM = (
    _op(name, T.MAKES_WHOLE | T.UNREPEATABLE, f"*bounds low high size generator {_PLACEMENT}")
    for name in ("randint", "randperm")
)

# Moving elements.

VIEW = _op(
    "view",
    _MOVES,
    {
        "slice select narrow": "input:0 *bounds dim start end step index length",
        "split split_with_sizes chunk unbind": "input:0 *pieces split_size split_size_or_sections chunks dim",
        "repeat tile": "input:0 *repeats dims",
        "repeat_interleave": "input:0 repeats dim * output_size",
        "flip roll tl.flip": "input:0 *how shifts dims dim",
        "diagonal": "input:0 offset dim1 dim2",
        "rearrange": "input:0 pattern",
    },
)
_spell(VIEW, {"expand expand_as broadcast_to tl.broadcast_to": "input:0 *size other implicit shape"}, T.BROADCASTS)
_spell(
    VIEW,
    {
        "t T mT numpy_T": "input:0",
        "permute transpose swapaxes swapdims tl.permute tl.trans": "input:0 *dims dim0 dim1 axis0 axis1",
        "movedim moveaxis": "input:0 source destination",
    },
    T.PERMUTES,
)
_spell(
    VIEW,
    {
        "view reshape _unsafe_view view_as reshape_as tl.reshape": "input:0 *shape size other",
        "flatten ravel": "input:0 start_dim end_dim",
        "unflatten": "input:0 dim sizes",
        "squeeze unsqueeze tl.expand_dims": "input:0 *dim",
    },
    T.KEEPS_ORDER,
)
_spell(VIEW, {"tl.view tl.ravel": "input:0 *shape"})  # These may reorder.
_spell(
    VIEW,
    {
        "contiguous clone alias lift_fresh lift_fresh_copy": "input:0 memory_format",
        "tl.max_constancy tl.max_contiguous tl.multiple_of": "input:0 values",
    },
    T.KEEPS_ORDER | T.KEEPS_PLACE,
)
_spell(VIEW, {"detach data _get_data_attr": "input:0"}, T.KEEPS_ORDER | T.KEEPS_PLACE | T.DETACHES)
CAST = _op(
    "cast",
    T.ELEMENTWISE | T.KEEPS_WHOLE | T.KEEPS_FEATURES,
    {
        "to type type_as cuda _to_copy convert_element_type": f"input:0 *target other non_blocking copy {_PLACEMENT}",
        "float double half bfloat16 long int short char byte bool cpu": "input:0 memory_format",
        "fixed_inductor::firm_cast": "input:0 dtype",
        "tl.to tl.cast": "input:0 dtype fp_downcast_rounding bitcast",
        "tl.full": "shape value:0 dtype",
    },
)
BITCAST = _op("bitcast", _BITWISE, {"view.dtype": "input:0 dtype"})
GATHER = _op(
    "gather",
    _MOVES,
    {
        "gather index_select": "input:0 dim index@1 * sparse_grad",
        "index take": "input:0 indices@1 * index@1",
        "take_along_dim": "input:0 indices@1 dim",
        "embedding": "weight:0 indices@1 padding_idx scale_grad_by_freq sparse",
        "F.embedding": "input@1 weight:0 padding_idx max_norm norm_type scale_grad_by_freq sparse",
    },
)
CAT = _op("cat", _MOVES | T.JOINS, {"cat concat concatenate": "tensors:0 dim", "vstack hstack row_stack": "tensors:0"})
STACK = _op("stack", _MOVES | T.JOINS, "tensors:0 dim")
WHERE = _op(
    "where",
    _MOVES | T.ELEMENTWISE,
    {
        "where": "condition@0 input:1 other:2",
        "Tensor.where": "input:1 condition@0 other:2",
        "masked_fill": "input:2 mask@0 value:1",
        "tl.where": "condition@0 x:1 y:2",
    },
)
PAD = _op("pad", _MOVES, {"pad": "input:0 pad mode value:1=0", "constant_pad_nd": "input:0 pad value:1=0"})
TRIL, TRIU, DIAG = (_op(name, _MOVES, "input:0 diagonal * _:1=0") for name in ("tril", "triu", "diag"))
MESHGRID = _op("meshgrid", _MOVES, "*tensors:0 indexing")
PIXEL_SHUFFLE = _op("pixel_shuffle", _MOVES, "input:0 upscale_factor")
COPY = _op("copy", _MOVES, "input@0 src:1 non_blocking")
FILL = _op("fill", _MOVES, "input@0 value:1")
FILL_DIAGONAL = _op("fill_diagonal", _MOVES, "input:0 fill_value:1 wrap")
SETITEM = _op("setitem", _MOVES, {"setitem": "input:0 index@2 value:1", "index_put": "input:0 indices@2 values:1"})
SCATTER, INDEX_FILL, INDEX_COPY = (
    _op(name, _MOVES, "input:0 dim index@2 src:1 * value:1 source:1")
    for name in ("scatter", "index_fill", "index_copy")
)
MASKED_SCATTER = _op("masked_scatter", _MOVES, "input:0 mask@2 source:1")
#: The whole or a shard of a `DTensor`. A partial sum is completed on the way.
TO_LOCAL, REDISTRIBUTE = (
    _op(
        name,
        T.KEEPS_WHOLE | T.KEEPS_FEATURES,
        "input:0 *layout placements device_mesh async_op grad_placements forward_dtype backward_dtype",
    )
    for name in ("to_local", "redistribute")
)

# Arithmetic.

ADD = _op(
    "add",
    T.ELEMENTWISE | T.COMMUTES | _ADDS,
    {"add radd": f"{_PAIR} alpha", "tl.add": _TRITON_PAIR},
    fold=operator.add,
)
SUB = _op(
    "sub",
    T.ELEMENTWISE | _ADDS,
    {
        "sub subtract": f"{_PAIR} alpha",
        "rsub": f"{_SWAPPED} alpha",
        "fixed_inductor::floored_difference": _PAIR,
        "tl.sub": _TRITON_PAIR,
    },
    fold=operator.sub,
)
#: With an `alpha` other than 1 or -1.
SCALED_ADD, SCALED_SUB = (
    _op("scaled_add", T.KEEPS_FEATURES | T.ELEMENTWISE),
    _op("scaled_sub", T.KEEPS_FEATURES | T.ELEMENTWISE),
)
NEG = _unary("neg", _ADDS, "negative", fold=operator.neg)
ABS = _unary("abs", T.KEEPS_WHOLE, "absolute", fold=abs)
MUL = _binary("mul", T.COMMUTES | T.SCALES | T.KEEPS_WHOLE, "multiply rmul", fold=operator.mul)
DIV = _op(
    "div",
    T.ELEMENTWISE | T.SCALES,
    {
        "div truediv true_divide divide": f"{_PAIR} * rounding_mode",
        "rtruediv rdiv": _SWAPPED,
        "tl.div_rn tl.fdiv tl.fast_dividef": _TRITON_PAIR,
    },
    fold=operator.truediv,
    poles=(0,),
    pole_operand=1,
)
FLOORDIV = _binary("floordiv", T.SCALES | T.MAKES_WHOLE | T.TAKES_INTEGERS, "floor_divide")
REMAINDER = _binary("remainder", _BITWISE | T.KEEPS_WHOLE, "mod fmod")
RECIPROCAL = _unary("reciprocal", T.REDUCES_MAGNITUDE, fold=lambda x: 1 / x, poles=(0,))
POW = _op(
    "pow",
    T.ELEMENTWISE,
    {"pow": "input:0 exponent:1", "rpow": _SWAPPED, "square": "input:0 * _:1=2", "tl.pow": "arg0:0 arg1:1"},
    fold=math.pow,
)
SQRT = _unary("sqrt", T.REDUCES_MAGNITUDE, triton="tl.sqrt tl.sqrt_rn", fold=math.sqrt)
RSQRT = _unary("rsqrt", T.REDUCES_MAGNITUDE, fold=lambda x: 1 / math.sqrt(x), poles=(0,))
LDEXP = _binary("ldexp", T.SCALES)
_THREE = "input:0 tensor1:1 tensor2:2 * value"
ADDCMUL = _op("addcmul", T.ELEMENTWISE | T.SCALES, {"addcmul": _THREE, "fma tl.fma": "x:1 y:2 z:0"})
ADDCDIV = _op("addcdiv", T.ELEMENTWISE | T.SCALES, _THREE, poles=(0,), pole_operand=2)
LERP = _op("lerp", T.KEEPS_FEATURES | T.ELEMENTWISE, "input:0 end:1 weight:2")
ROUND = _unary("round", T.MAKES_WHOLE, "floor ceil trunc fix", "tl.floor tl.ceil tl.trunc tl.rint tl.round")
SIGN = _unary("sign", T.MAKES_WHOLE)
COPYSIGN = _binary("copysign", T.KEEPS_WHOLE)
FRAC = _unary("frac")
MAXIMUM = _binary("maximum", T.COMMUTES | _PICKS, fold=max)
MINIMUM = _binary("minimum", T.COMMUTES | _PICKS, fold=min)
CLAMP = _op(
    "clamp",
    T.ELEMENTWISE | _PICKS,
    {
        "clamp clip clamp_min": "input:0 min:1=-inf max:2=inf",
        "clamp_max": "input:0 max:2 * _:1=-inf",
        "relu": "input:0 inplace * _:1=0 __:2=inf",
        "relu6": "input:0 inplace * _:1=0 __:2=6",
        "hardtanh": "input:0 min_val:1=-1 max_val:2=1 inplace",
        "tl.clamp": "x:0 min:1 max:2",
    },
    fold=lambda x, low, high: min(max(x, low), high),
)
THRESHOLD = _op("threshold", T.ELEMENTWISE | _PICKS, {"threshold _threshold": "input:0 threshold value:1 inplace"})

# Functions.

EXP = _unary("exp", triton="tl.exp tl.fast_expf")
EXP2, EXPM1 = _unary("exp2"), _unary("expm1")
LOG, LOG2, LOG10 = (_unary(name, T.LOGARITHM | T.REDUCES_MAGNITUDE, poles=(0,)) for name in ("log", "log2", "log10"))
LOG1P = _unary("log1p", poles=(-1,))
XLOGY = _binary("xlogy", poles=(0,), pole_operand=1)
LOGIT = _op("logit", T.ELEMENTWISE, "input:0 eps", poles=(0, 1))
ATANH = _unary("atanh", others="arctanh", poles=(-1, 1))
SIN, COS = _unary("sin", T.PERIODIC), _unary("cos", T.PERIODIC)
POLAR = _op("polar", T.ELEMENTWISE, "abs:0 angle:1")
SIGMOID, TANH, ERF = (
    _unary("sigmoid", T.SATURATES, "expit"),
    _unary("tanh", T.SATURATES | T.KEEPS_FEATURES),
    _unary("erf", T.SATURATES),
)
HARDSIGMOID = _op("hardsigmoid", T.ELEMENTWISE | T.SATURATES, "input:0 inplace")
SOFTSIGN, LOG_SIGMOID = _unary("softsign"), _unary("log_sigmoid")
SOFTPLUS = _op("softplus", T.ELEMENTWISE, "input:0 beta threshold")
GELU = _op("gelu", T.KEEPS_FEATURES | T.ELEMENTWISE, "input:0 * approximate")
SILU = _op("silu", T.KEEPS_FEATURES | T.ELEMENTWISE, "input:0 inplace")
LEAKY_RELU = _op("leaky_relu", T.KEEPS_FEATURES | T.ELEMENTWISE, "input:0 negative_slope inplace")
DROPOUT = _op("dropout", T.KEEPS_FEATURES | T.ELEMENTWISE | T.UNREPEATABLE, "input:0 p training inplace")

# Bits, comparisons and tests.

AND = _binary("and", _BITWISE | T.COMMUTES, "and_ bitwise_and")
OR = _binary("or", _BITWISE | T.COMMUTES, "or_ bitwise_or")
XOR = _binary("xor", _BITWISE | T.COMMUTES, "bitwise_xor")
LSHIFT, RSHIFT = _binary("lshift", _BITWISE, "bitwise_left_shift"), _binary("rshift", _BITWISE, "bitwise_right_shift")
INVERT = _unary("invert", _BITWISE, "bitwise_not")
EQ, NE = (_binary(name, T.COMPARES | T.COMMUTES) for name in ("eq", "ne"))
LT, LE, GT, GE = (_binary(name, T.COMPARES) for name in ("lt", "le", "gt", "ge"))
EQUAL = _op("equal", T.COMPARES | T.REDUCES, _PAIR)
ISNAN = _unary("isnan", T.CATCHES_NAN)
ISINF, ISPOSINF, ISNEGINF = (_unary(name, T.CATCHES_INFINITY) for name in ("isinf", "isposinf", "isneginf"))
_CATCHES = T.CATCHES_NAN | T.CATCHES_INFINITY
ISFINITE = _unary("isfinite", _CATCHES)
NAN_TO_NUM = _op("nan_to_num", T.KEEPS_FEATURES | T.ELEMENTWISE | _CATCHES, "input:0 nan posinf neginf")
FMAX, FMIN = (_binary(name, T.CATCHES_NAN | T.KEEPS_WHOLE) for name in ("fmax", "fmin"))
NANSUM, NANMEAN, NANMEDIAN = (
    _op(name, T.REDUCES | T.CATCHES_NAN, _REDUCTION) for name in ("nansum", "nanmean", "nanmedian")
)
NANQUANTILE = _op("nanquantile", T.REDUCES | T.CATCHES_NAN, "input:0 q dim keepdim * interpolation")
CHECK_AND_UNSCALE = _op("_amp_foreach_non_finite_check_and_unscale", _CATCHES, "input:0 found_inf@1 inv_scale:2")
#: Of these, only that they take integers is known.
_COUNTING = "gcd lcm isin searchsorted bucketize nonzero count_nonzero bincount unique unravel_index tolist"
for _name in _COUNTING.split():
    _op(_name, T.TAKES_INTEGERS)
NONZERO = named("nonzero")
DISTANCES = tuple(map(named, ("cdist", "pdist", "pairwise_distance")))

# Reductions.

SUM = _op("sum", T.REDUCES | _ADDS, {"sum": _REDUCTION, "tl.sum": "input:0 dim keep_dims dtype"})
CUMSUM = _op("cumsum", T.REDUCES | _ADDS, {"cumsum": "input:0 dim * dtype", "tl.cumsum": "input:0 dim reverse dtype"})
MEAN = _op("mean", T.REDUCES | T.AVERAGES, _REDUCTION)
_TRITON_EXTREMUM = "input:0 dim * keep_dims"
AMAX = _op("amax", T.REDUCES | _PICKS, {"amax max": "input:0 dim keepdim", "tl.max": _TRITON_EXTREMUM})
AMIN = _op("amin", T.REDUCES | _PICKS, {"amin min": "input:0 dim keepdim", "tl.min": _TRITON_EXTREMUM})
AMINMAX, MEDIAN = (_op(name, T.REDUCES | _PICKS, "input:0 dim keepdim") for name in ("aminmax", "median"))
TOPK = _op("topk", T.REDUCES | _PICKS, "input:0 k dim largest sorted")
SORT = _op("sort", T.REDUCES | _PICKS, "input:0 dim descending * stable")
ARGMAX, ARGMIN, ARGSORT = (_op(name, T.REDUCES | T.MAKES_WHOLE) for name in ("argmax", "argmin", "argsort"))
PROD, CUMPROD = (_op(name, T.REDUCES | T.KEEPS_WHOLE, _REDUCTION) for name in ("prod", "cumprod"))
DIFF = _op("diff", T.REDUCES | _ADDS, "input:0 n dim")
LOGSUMEXP = _op("logsumexp", T.REDUCES, "input:0 dim keepdim")
NORM = _op("norm", T.REDUCES, {"norm vector_norm": "input:0 p dim keepdim * dtype"})
VAR, STD, VAR_MEAN, STD_MEAN = (
    _op(name, T.REDUCES, "input:0 dim unbiased keepdim * correction") for name in ("var", "std", "var_mean", "std_mean")
)
SOFTMAX, LOG_SOFTMAX, SOFTMIN = (
    _op(name, T.REDUCES, {name: "input:0 dim dtype", f"F.{name}": "input:0 dim _stacklevel dtype"})
    for name in ("softmax", "log_softmax", "softmin")
)
_spell(SOFTMAX, {"_softmax": "input:0 dim half_to_float"})
_spell(LOG_SOFTMAX, {"_log_softmax": "input:0 dim half_to_float"})
NORMALIZE = _op("normalize", T.REDUCES | T.KEEPS_FEATURES, "input:0 p dim eps")
COSINE_SIMILARITY = _op("cosine_similarity", T.REDUCES, "x1:0 x2:1 dim eps")
LAYER_NORM = _op(
    "layer_norm", T.REDUCES | T.KEEPS_FEATURES, "input:0 normalized_shape weight:1 bias:2 eps cudnn_enable"
)
RMS_NORM = _op("rms_norm", T.REDUCES | T.KEEPS_FEATURES, "input:0 normalized_shape weight:1 eps")
GROUP_NORM = _op("group_norm", T.REDUCES | T.KEEPS_FEATURES, "input:0 num_groups weight:1 bias:2 eps cudnn_enabled")
INTERPOLATE = _op(
    "interpolate", T.REDUCES, "input:0 size scale_factor mode align_corners recompute_scale_factor antialias"
)
for _name in ("1d", "2d", "3d"):
    _op(f"avg_pool{_name}", T.REDUCES | T.AVERAGES, "input:0 kernel_size stride padding ceil_mode count_include_pad")
    _op(f"adaptive_avg_pool{_name}", T.REDUCES | T.AVERAGES, "input:0 output_size")
    _op(f"max_pool{_name}", T.REDUCES | _PICKS, "input:0 kernel_size stride padding dilation ceil_mode return_indices")
    _op(f"conv{_name}", T.CONTRACTS, "input:0 weight:1 bias:2 stride padding dilation groups")
INDEX_ADD = _op("index_add", T.REDUCES | T.KEEPS_FEATURES, "input:0 dim index@2 source:1 * alpha")
SCATTER_ADD = _op("scatter_add", T.REDUCES, "input:0 dim index@2 src:1")
SCATTER_REDUCE = _op("scatter_reduce", T.REDUCES, "input:0 dim index@2 src:1 reduce * include_self")
#: An `index_put` that is told to accumulate.
INDEX_PUT_ADD = _op("index_put_add", T.REDUCES, {"index_put.accumulate": "input:0 indices@2 values:1 accumulate"})
SCATTERED_SUMS = (INDEX_ADD, SCATTER_ADD, SCATTER_REDUCE, INDEX_PUT_ADD)
_BAG = "scale_grad_by_freq mode sparse per_sample_weights:3 include_last_offset padding_idx"
EMBEDDING_BAG = _op(
    "embedding_bag",
    T.REDUCES | T.KEEPS_FEATURES,
    {
        "embedding_bag": f"weight:0 indices@1 offsets@2 {_BAG}",
        "F.embedding_bag": f"input@1 weight:0 offsets@2 max_norm norm_type {_BAG}",
    },
)
_LOSS = "size_average reduce reduction"
MSE_LOSS = _op(
    "mse_loss", T.REDUCES, {"F.mse_loss": f"input:0 target:1 {_LOSS}", "mse_loss": "input:0 target:1 reduction"}
)
BINARY_CROSS_ENTROPY = _op("binary_cross_entropy", T.REDUCES, f"input:0 target:1 weight:2 {_LOSS}", poles=(0, 1))
KL_DIV = _op(
    "kl_div",
    T.REDUCES,
    {"F.kl_div": f"input:0 target:1 {_LOSS} log_target", "kl_div": "input:0 target:1 reduction * log_target"},
)
CROSS_ENTROPY, NLL_LOSS = (
    _op(name, T.REDUCES, "input:0 target@1 weight:2 size_average ignore_index reduce reduction label_smoothing")
    for name in ("cross_entropy", "nll_loss")
)
#: None is below 0, as it is meant to be called.
LOSSES = (
    *(MSE_LOSS, BINARY_CROSS_ENTROPY, CROSS_ENTROPY, NLL_LOSS),
    *map(named, ("l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits")),
)

# Products.

MATMUL = _op(
    "matmul",
    T.CONTRACTS | T.KEEPS_WHOLE,
    {
        "matmul mm bmm mv inner outer ger": _PAIR,
        "dot": f"{_PAIR} * tensor:1",
        "rmatmul": _SWAPPED,
        "vecdot": "x:0 y:1 * dim",
        "tensordot": "a:0 b:1 dims * dims_other",
        "linear": "input:0 weight:1 bias:2",
        "einsum": "equation *operands:0",
        "tl.dot": "input:0 other:1 acc:2 input_precision allow_tf32 max_num_imprecise_acc out_dtype",
    },
)
INT_MM = _op("_int_mm", T.CONTRACTS | T.KEEPS_WHOLE, _PAIR)
KRON = _op("kron", T.KEEPS_WHOLE, _PAIR)
ADDMM = _op("addmm", T.CONTRACTS, "input:0 mat1:1 mat2:2 * beta alpha")
BADDBMM = _op("baddbmm", T.CONTRACTS, "input:0 batch1:1 batch2:2 * beta alpha")
ATTENTION = _op(
    "attention",
    T.CONTRACTS | T.UNREPEATABLE,
    {"scaled_dot_product_attention": "query:0 key:1 value:2 attn_mask:3 dropout_p is_causal * scale enable_gqa"},
)
SCALED_MM = _op(
    "scaled_mm",
    T.CONTRACTS,
    {
        "_scaled_mm": "input:0 mat2:1 scale_a:2 scale_b:3 bias:4 scale_result out_dtype use_fast_accum",
        "_scaled_mm_v2": "input:0 mat2:1 scale_a:2 recipe_a swizzle_a scale_b:3 recipe_b swizzle_b bias:4 out_dtype"
        " contraction_dim use_fast_accum",
        "tl.dot_scaled": "lhs:0 lhs_scale:2 lhs_format rhs:1 rhs_scale:3 rhs_format acc:4 * fast_math out_dtype",
    },
)
DEQUANTIZE_4BIT = _op(
    "bitsandbytes::dequantize_4bit", T.KEEPS_FEATURES, "A:0 absmax:1 blocksize quant_type shape dtype"
)
DEQUANTIZE_BLOCKWISE = _op("bitsandbytes::dequantize_blockwise", spellings="A:0 absmax:1 code:2 blocksize dtype")
#: The first operand's values, with the second's gradient.
WITH_GRADIENT = _op("fixed_inductor::with_gradient", T.ELEMENTWISE | _MOVES, "value:0 surrogate@1")
#: The two ends of a step that keeps a zero gradient zero. Each passes its first operand on.
OPEN_GATE = _op("fixed_inductor::open_gate", T.ELEMENTWISE | _MOVES, "input:0")
CLOSE_GATE = _op("fixed_inductor::close_gate", T.ELEMENTWISE | _MOVES, "input:0 token")
SCALED_BMM = _op("fixed_inductor::scaled_bmm", T.CONTRACTS, "a:0 b:1 scale")
WIDE_BMM = _op("fixed_inductor::wide_bmm", T.CONTRACTS, "a:0 b:1")

# Only in Triton kernels.

_ACCESS = "boundary_check padding_option cache_modifier eviction_policy volatile"
LOAD = _op("load", T.UNREPEATABLE, {"tl.load": f"pointer@0 mask@1 other:2 {_ACCESS}"})
STORE = _op("store", T.LEAVES | T.UNREPEATABLE, {"tl.store": f"pointer@0 value:1 mask@2 {_ACCESS}"})
_ATOMICS = " ".join(f"tl.atomic_{name}" for name in ("add", "max", "min", "and", "or", "xor", "xchg"))
ATOMIC = _op("atomic", T.LEAVES | T.UNREPEATABLE, {_ATOMICS: "pointer@0 val:1 mask@2 sem scope"})
PROGRAM_ID = _op("program_id", T.MAKES_WHOLE, {"tl.program_id": "axis"})
NUM_PROGRAMS = _op("num_programs", T.MAKES_WHOLE, {"tl.num_programs": "axis"})
CDIV = _op("cdiv", T.ELEMENTWISE | T.MAKES_WHOLE, {"tl.cdiv": "x:0 div:1"}, fold=lambda x, by: -(-x // by))
BLOCK_POINTER = _op(
    "block_pointer",
    spellings={
        "tl.make_block_ptr": "base:0 shape@1 strides@2 offsets@3 block_shape order",
        "tl.make_tensor_descriptor": "base:0 shape@1 strides@2 block_shape padding_option",
        "tl.advance": "base:0 offsets@3",
    },
)
#: With a combining function that is not a plain sum, maximum or minimum.
REDUCE = _op("reduce", T.REDUCES, {"tl.reduce tl.associative_scan": "input:0 dim combine_fn * keep_dims reverse"})
#: The variable of a `for` loop. Its operands are the start, the end and the step.
LOOP_INDEX = _op(
    "loop_index",
    T.MAKES_WHOLE | T.UNREPEATABLE,
    {"tl.range tl.static_range": "arg1:0 arg2:1 step:2=1 num_stages loop_unroll_factor * flatten warp_specialize"},
)
#: A variable that a loop carries. Its operands are its first value, and its value after the loop's body.
LOOP = _op("loop", T.UNREPEATABLE)
#: One of its operands, according to the path that was taken.
BRANCH = _op("branch", T.UNREPEATABLE)
TUPLE = _op("tuple")
DTYPE = _op("dtype", T.READS_NO_DATA)

#: What each element of an op's tuple is. Those of a view's are views.
ELEMENTS = {
    AMAX: (VIEW, ARGMAX),
    AMIN: (VIEW, ARGMIN),
    MEDIAN: (VIEW, ARGSORT),
    AMINMAX: (AMIN, AMAX),
    VAR_MEAN: (VAR, MEAN),
    STD_MEAN: (STD, MEAN),
    TOPK: (VIEW, ARGSORT),
    SORT: (VIEW, ARGSORT),
    OPEN_GATE: (VIEW, EMPTY_LIKE),
}
