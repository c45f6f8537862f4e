"""Writes into a repaired kernel the loop bounds and divisors that its launch gives it.

A repair is not free: arithmetic that ran on pairs of half-precision numbers now runs on single floats. But the copy
serves one graph, whose static sizes Triton would otherwise see only at run time. Knowing them, it drops a loop that
runs once, the masks of whole blocks, and integer divisions. Other integers stay arguments, so launches that differ in
them share a copy.
"""

import ast
import dataclasses
from collections.abc import Iterator, Mapping

from fixed_inductor.patterns.kernels.rewrite import Rewritten


def pin_sizes(kernel: Rewritten, integers: Mapping[str, object]) -> Rewritten:
    """Starts the kernel by assigning each loop bound and divisor among `integers` the value that it has anyway."""
    definition = dataclasses.replace(kernel.original, source=kernel.source).parse()
    names = {node.id for size in _sizes(definition) for node in ast.walk(size) if isinstance(node, ast.Name)}
    # Triton makes a constexpr of 1 by itself, which a kernel may rely on.
    sizes = {
        name: value for name, value in integers.items() if name in names and type(value) is int and 1 < value < 2**31
    }

    first, lines = definition.body[0], kernel.source.split("\n")
    indent = lines[first.lineno - 1][: first.col_offset]
    # The product folds away. It keeps the argument's type, which the launcher chooses.
    lines[first.lineno - 1 : first.lineno - 1] = [f"{indent}{name} = {name} * 0 + {n}" for name, n in sizes.items()]
    return dataclasses.replace(kernel, source="\n".join(lines))


def _sizes(definition: ast.AST) -> Iterator[ast.expr]:
    for node in ast.walk(definition):
        if isinstance(node, ast.For):
            yield node.iter
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Mod):
            yield node.right
