"""Writes into a repaired kernel the bounds that its launch gives to its loops.

A repair is not free: arithmetic that ran on pairs of half-precision numbers now runs on single floats. But the copy
serves one graph, whose static sizes Triton would otherwise see only at run time. Knowing them, it drops a loop that
runs once, and the masks of whole blocks. Other integers stay arguments, so launches that differ in them share a copy.
"""

import ast
import dataclasses
from collections.abc import Mapping

from fixed_inductor.patterns.kernels.kernel import Kernel
from fixed_inductor.patterns.kernels.rewrite import Rewritten


def loop_bounds(kernel: Kernel) -> dict[str, int]:
    """The integer arguments that the heads of the kernel's `for` loops read."""
    loops = [node for node in ast.walk(kernel.function.parse()) if isinstance(node, ast.For)]
    names = {node.id for loop in loops for node in ast.walk(loop.iter) if isinstance(node, ast.Name)}
    # Triton makes a constexpr of 1 by itself, which a kernel may rely on.
    return {name: value for name, value in kernel.integers.items() if name in names and 1 < value < 2**31}


def pin(rewritten: Rewritten, bounds: Mapping[str, int]) -> Rewritten:
    """Starts the kernel by assigning each of `bounds` the value that it has anyway."""
    first = dataclasses.replace(rewritten.original, source=rewritten.source).parse().body[0]
    lines = rewritten.source.split("\n")
    indent = lines[first.lineno - 1][: first.col_offset]
    # The product folds away. It keeps the argument's type, which the launcher chooses.
    lines[first.lineno - 1 : first.lineno - 1] = [f"{indent}{name} = {name} * 0 + {n}" for name, n in bounds.items()]
    return dataclasses.replace(rewritten, source="\n".join(lines))
