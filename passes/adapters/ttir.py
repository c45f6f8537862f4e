"""Runs Triton's front end on a kernel, which checks its types and needs no GPU."""

from collections.abc import Mapping
from typing import Any

import torch
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction

_ANY_CARD = GPUTarget("cuda", 90, 32)


def build_ttir(kernel: JITFunction, types: Mapping[str, str], constants: Mapping[str, Any]) -> str:
    """`types` names the type of each argument that is not among `constants`, as in "*fp16" or "i32"."""
    target = triton.runtime.driver.active.get_current_target() if torch.cuda.is_available() else _ANY_CARD
    backend = make_backend(target)
    options, context = backend.parse_options({}), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
    codegen = backend.get_codegen_implementation(options)
    module = ASTSource(kernel, signature, dict(constants)).make_ir(
        target, options, codegen, backend.get_module_map(), context
    )
    return str(module)
