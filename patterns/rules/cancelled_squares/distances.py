"""The root of `a² + b² - 2ab`."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from fixed_inductor.patterns import (
    Defect,
    Failure,
    LeftAlone,
    Repair,
    Value,
    Verdict,
    facts,
    ops,
    paths,
    replace,
)
from fixed_inductor.patterns.rules.cancelled_squares.squares import factors

#: A constant below this is an epsilon. It does not outweigh the rounding of large squares.
_EPSILON = 1e-3
#: fp16's smallest number. At an epsilon below it, the root is so steep that the gradients of the terms overflow.
_FP16_FLOOR = 2.0**-24
#: Two lengths, a product, and some constants. Sums that share their parts have exponentially many.
_MOST_TERMS = 8


def judge_distance(root: Value, squared: Value) -> Verdict:
    if not _is_expanded_square(squared):
        return None
    if all(reader.op is ops.ARGMIN for reader, _ in paths.readers(root)):
        return LeftAlone("it only ranks, and argmin takes a NaN for the least")
    if not root.requires_grad and facts.is_handled(root, Failure.NAN):
        return LeftAlone("the program handles the result")
    floored = partial(_floored_root, _FP16_FLOOR if _was_float16(root) else 0.0)
    repair = Repair("the distance and its gradient are 0 there", lambda: replace(root, floored, squared))
    return Defect(root, "for points that are close, an expanded square falls below 0, and its root is NaN", repair)


def _was_float16(root: Value) -> bool:
    """In the source. Another repair may have widened it since."""
    return any(x.dtype == torch.float16 for x in (paths.upstream(root) if root.is_inserted else [root]))


def _floored_root(floor: float, x: Tensor) -> Tensor:
    """Up to `floor`, it has no gradient."""
    is_flat = (x <= floor) & ~x.isinf()
    return torch.where(is_flat, x.detach().relu().sqrt() if floor else 0.0, torch.where(is_flat, 1.0, x).sqrt())


def _is_expanded_square(value: Value) -> bool:
    """Two squared lengths less twice a product of the same vectors. For unit vectors, the lengths are a constant."""
    constant, lengths, products = 0.0, list[Value](), list[tuple[float, Value]]()
    if len(terms := list(islice(_terms(value), _MOST_TERMS + 1))) > _MOST_TERMS:
        return False
    for weight, term in terms:
        if (number := facts.literal(term)) is not None:
            constant += weight * number
        elif weight < 0:
            products.append((weight, term))
        else:
            lengths.append(term)
    if len(products) != 1 or len(vectors := _vectors(products[0][1])) != 2:
        return False
    if not lengths:
        return all(x.op is ops.NORMALIZE for x in vectors) and 0 <= constant + products[0][0] < _EPSILON
    own = [_vectors(length) for length in lengths]
    return len(own) == 2 and 0 <= constant < _EPSILON and all(len(set(x)) == 1 and x[0] in vectors for x in own)


def _terms(value: Value) -> Iterator[tuple[float, Value]]:
    """`value` as a sum of terms, each with a constant weight."""
    pending = [(1.0, value)]
    while pending:
        weight, part = pending.pop()
        term = paths.origin(part, lambda x: paths.rearranges(x) or (x.op is ops.MUTATED and len(x.operands) == 1))
        scale = facts.sampled_scale(term)
        if term.op in (ops.ADD, ops.SUB):
            pending += [(weight, term.operand), (weight if term.op is ops.ADD else -weight, term.operands[1])]
        elif term.op is ops.NEG or scale:
            pending += [(weight * (scale or -1), x) for x in term.operands if facts.sampled_value(x) is None]
        elif term.computes in (ops.ADDMM, ops.BADDBMM):
            beta, alpha = (facts.literal(term.read(term.option(name, 1))) or 0 for name in ("beta", "alpha"))
            pending.append((weight * beta, term.operand))
            yield weight * alpha, term
        else:
            gains = (facts.product(x).coefficient for x in term.operands) if term.op is ops.MATMUL else ()
            yield math.prod(gains, start=weight), term


def _vectors(term: Value) -> list[Value]:
    """The two tensors whose vectors `term` holds the inner products of."""
    if term.computes in (ops.MATMUL, ops.ADDMM, ops.BADDBMM):
        pair = term.operands[-2:]
    elif term.op is ops.SUM:
        pair = list(factors(term.operand) or ())
    else:
        norms = [paths.origin(x) for x in factors(term) or ()]
        pair = [norm.operand for norm in norms if norm.op is ops.NORM]
    return [_unscaled(x) for x in pair]


def _unscaled(vectors: Value) -> Value:
    while facts.sampled_scale(source := paths.origin(vectors)):
        vectors = max(source.operands, key=lambda x: facts.sampled_value(x) is None)
    return source
