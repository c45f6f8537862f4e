"""Defects in the kernels of unmodified libraries. With no GPU they are found on meta tensors."""

import pytest
import torch
from harness import cases

from fixed_inductor import FixedInductor, scan
from kernel_stage.launching import is_close


def group_norm(device):
    from liger_kernel.ops.group_norm import LigerGroupNormFunction

    x = (torch.randn(2, 128, 32, 32, device=device) + 16).bfloat16()
    weight, bias = x.new_ones(128), x.new_zeros(128)
    return (
        lambda x: LigerGroupNormFunction.apply(x, weight, bias, 128, 32, 1e-6),
        lambda x: torch.nn.functional.group_norm(x, 32, eps=1e-6),
        x,
    )


def poly_norm(device):
    from liger_kernel.ops.poly_norm import LigerPolyNormFunction

    x = torch.randn(4, 8192, device=device).half()
    weight, bias = x.new_ones(3), x.new_zeros(())
    return (
        lambda x: LigerPolyNormFunction.apply(x, weight, bias, 1e-6),
        lambda x: sum(x**n * (x.pow(2 * n).mean(1, True) + 1e-6).rsqrt() for n in (1, 2, 3)),
        x,
    )


def embedding_gradient(device):
    from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction

    ids = torch.zeros(4096, dtype=torch.long, device=device)
    table = torch.zeros(1000, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    return lambda table: LigerEmbeddingFunction.apply(table, ids), lambda table: table[ids], table


def activation_quantizer(device):
    from torchao.kernel.blockwise_quantization import fp8_blockwise_act_quant

    x = torch.ones(4, 128, device=device).tril(-1)
    return lambda x: fp8_blockwise_act_quant(x)[0].float(), lambda x: 448 * x, x


DEFECTS = {
    "group_norm": (group_norm, "narrow-accumulator"),
    "poly_norm": (poly_norm, "fp16-overflow"),
    "embedding": (embedding_gradient, "narrow-accumulator"),
}


@cases(DEFECTS, "make, rule")
def test_scan_finds_them(make, rule):
    program, _, x = make("meta")
    findings = scan(program, x)
    assert rule in {finding.rule for finding in findings} and not findings.not_analysed, findings
    assert all('With action="fix"' in finding.outcome for finding in findings), findings


def test_scan_finds_the_offset_of_the_ninth_block():
    from liger_kernel.ops.attn_res import LigerAttnResFunction

    def rules(tokens):
        blocks = torch.empty(9, tokens, 4096, dtype=torch.bfloat16, device="meta")
        findings = scan(lambda x, w: LigerAttnResFunction.apply(x, w, w + 1, 1e-6), blocks, blocks.new_ones(4096))
        return {finding.rule for finding in findings}

    assert (rules(65536), rules(1024)) == ({"offset-overflow"}, set())


@pytest.mark.gpu
def test_the_ninth_block_is_read():
    """With a query of zeros, the result is the blocks' mean. An offset that wraps stays in the larger buffer."""
    from liger_kernel.ops.attn_res import LigerAttnResFunction

    def last_token(blocks, query):
        return LigerAttnResFunction.apply(blocks, query, query + 1, 1e-6)[-1]

    blocks = torch.zeros(17, 65536, 4096, dtype=torch.bfloat16, device="cuda")[8:]
    blocks[8], query = 9, blocks.new_zeros(4096)
    assert (torch.compile(last_token, backend=FixedInductor())(blocks, query) == 1).all()
    assert (last_token(blocks, query) == 0).all()


@pytest.mark.gpu
@pytest.mark.parametrize("make", [*(make for make, _ in DEFECTS.values()), activation_quantizer])
def test_they_come_out_right(make):
    """torchao defines its kernels only where there is a GPU."""

    def result(program, x):
        return torch.autograd.grad(program(x).sum(), x)[0] if x.requires_grad else program(x)

    program, exact, x = make("cuda")
    want, tolerance = result(exact, x.double()), 2 * torch.finfo(x.dtype).eps
    assert is_close(result(torch.compile(program, backend=FixedInductor()), x), want, tolerance)
    assert not is_close(result(torch.compile(program), x), want, tolerance)
