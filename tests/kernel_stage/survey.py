"""Runs the matcher over every Triton function in some installed packages, as if all of their tensors were bf16.

    cd tests && python -m kernel_stage.survey liger_kernel torchao

The files are parsed and not imported, which also covers kernels for hardware that is not here.
"""

import ast
import importlib.util
import re
import sys
import textwrap
from collections import ChainMap
from pathlib import Path

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fixed_inductor.patterns import ops, reach
from fixed_inductor.patterns.kernels import Kernel, narrowed_statistics
from fixed_inductor.patterns.kernels.source import Function, UnreadableKernel
from fixed_inductor.patterns.kernels.value import Constant
from fixed_inductor.patterns.location import Location

JIT = re.compile(r"(triton\.)?jit\b")


def functions_in(package):
    functions, everywhere = [], {}
    for path in sorted(Path(importlib.util.find_spec(package).origin).parent.rglob("*.py")):
        text = path.read_text(encoding="utf-8")
        if "triton" not in text:
            continue
        scope = ChainMap({"tl": tl, "triton": triton, "libdevice": libdevice}, everywhere)
        lines = text.splitlines(keepends=True)
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.FunctionDef) and any(JIT.match(ast.unparse(d)) for d in node.decorator_list):
                source = textwrap.dedent("".join(lines[node.lineno - 1 : node.end_lineno]))
                functions.append(Function(node, source, Location(str(path), node.lineno), scope))
                scope[node.name] = everywhere[node.name] = functions[-1]
    return functions


def read(helper):
    return helper if isinstance(helper, Function) else None


def in_bfloat16(function):
    """A launch in which each argument that is used as a pointer, or as a dtype, has bf16 for it."""
    values = Kernel(function, {}, {}, read).values
    names = dict(zip(values, (parameter.arg for parameter in function.parse().args.args), strict=False))
    accesses = [value for value in values if value.op in (ops.LOAD, ops.STORE, ops.ATOMIC)]
    bases = reach(accesses, lambda value: [operand for operand in value.operands[:1] if operand.op is not ops.LOAD])
    dtypes = {ast.unparse(value.dtype_site.node) for value in values if value.dtype_site}
    arguments = {name: Constant(tl.bfloat16) for name in names.values() if name in dtypes}
    arguments |= {names[base]: tl.pointer_type(tl.bfloat16) for base in bases if base in names}
    return Kernel(function, arguments, {}, read)


def survey(package):
    """The number of functions, the defects by function name, and why any function could not be read."""
    functions, defects, unreadable = functions_in(package), [], []
    for function in functions:
        try:
            defects += [(function.jitted.name, defect) for defect in narrowed_statistics(in_bfloat16(function))]
        except UnreadableKernel as error:
            unreadable.append(f"{function.jitted.name}: {error}")
    return len(functions), defects, unreadable


if __name__ == "__main__":
    for package in sys.argv[1:]:
        count, defects, unreadable = survey(package)
        print(f"{package}: {count} functions, {len(defects)} hits, {len(unreadable)} unreadable", *unreadable, sep="\n")
        for name, defect in defects:
            at = defect.location
            print(f"{at.filename}:{at.lineno} in {name}\n    {at.text}\n    {defect.doubt or 'repairable'}")
