"""Checks the repaired kernels against Triton's front end and Inductor's cache keys, neither of which needs a GPU."""

import importlib
import pkgutil
import re
from unittest import mock

import torch
import triton
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails
from torch._inductor.codecache import FxGraphHashDetails
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fixed_inductor.passes.adapters import kernel_launch
from fixed_inductor.passes.adapters.ttir import build_ttir
from kernel_stage import defective, rules
from kernel_stage.support import arguments_for, close_rows, graph_of, launched_by, review_of, reviewed
from kernel_stage.test_stage import Rewrites

TARGET = GPUTarget("cuda", 90, 32)


def triton_ir(kernel, arguments):
    pointers = {torch.float16: "*fp16", torch.bfloat16: "*bf16"}
    constants = {p.name: arguments.get(p.name, p.default) for p in kernel.params if p.is_constexpr}
    types = {name: pointers.get(getattr(argument, "dtype", None), "i32") for name, argument in arguments.items()}
    return build_ttir(kernel, types, constants)


def check_types():
    for kernel in [*defective.CENTRING, defective.log_softmax, defective.weighted_in_half]:
        arguments = arguments_for(kernel, close_rows(torch.float16))
        repaired, _ = reviewed(kernel, arguments)
        assert repaired is not kernel, kernel
        subtractions = re.findall(r"arith\.subf .* : (\S+)", triton_ir(repaired, arguments))
        assert not any("f16" in dtype for dtype in subtractions), kernel


def check_loop_bounds():
    def loops(kernel):
        signature = {"x_ptr": "*fp16", "out_ptr": "*fp16", "n": "i32", "offset": "i32"}
        return triton.compile(ASTSource(kernel, signature), TARGET).asm["ttir"].count("scf.for")

    repaired, _ = reviewed(defective.looped, arguments_for(defective.looped, close_rows(torch.float16), n=8))
    assert (loops(defective.looped), loops(repaired)) == (2, 0)


def check_options():
    kernel = triton.jit(defective.widened_again.fn, do_not_specialize=["n"], debug=True)
    repaired, _ = reviewed(kernel, arguments_for(kernel, close_rows(torch.bfloat16)))
    assert [p.name for p in repaired.params if p.do_not_specialize] == ["n"]
    assert repaired.debug and repaired.constexprs == kernel.constexprs
    assert repaired.cache_key != kernel.cache_key


def check_cache_keys():
    assert issubclass(AOTAutogradCacheDetails, FxGraphHashDetails)
    kernel = defective.in_helpers

    def key(fix):
        gm = graph_of(kernel, arguments_for(kernel, close_rows(torch.float16)))
        review_of(gm, fix=fix)
        return repr(FxGraphHashDetails(gm, [], {}, []).user_defined_triton_source)

    stock, repaired = key(fix=False), key(fix=True)
    assert stock != repaired and "def moments_repaired" in repaired
    assert (key(fix=False), key(fix=True)) == (stock, repaired)


def check_a_bad_edit():
    kernel = defective.widened_again
    gm = graph_of(kernel, arguments_for(kernel, close_rows(torch.float32)))
    review = review_of(gm, Rewrites("clumsy", "{} & 1"))
    assert launched_by(gm) is kernel and not review.findings
    assert [(gap.kind, "Triton refuses" in gap.reason) for gap in review.gaps] == [("rule failure", True)]


def check_each_rules_repairs():
    names = [module.name for module in pkgutil.iter_modules(rules.__path__) if module.name.startswith("test_")]
    for name in names:
        for label, case in importlib.import_module(f"{rules.__name__}.{name}").DEFECTS.items():
            with mock.patch.object(kernel_launch, "build_ttir", wraps=kernel_launch.build_ttir) as front_end:
                findings = case.scan()
            assert findings and not findings.not_analysed, (label, findings)
            # The original is built only if its copy was refused.
            assert all(call.args[0].fn.__qualname__.startswith("repaired.") for call in front_end.mock_calls), label


if __name__ == "__main__":
    check_types()
    check_loop_bounds()
    check_options()
    check_cache_keys()
    check_a_bad_edit()
    check_each_rules_repairs()
