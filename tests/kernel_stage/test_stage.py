import inspect

import torch
import triton
import triton.language as tl
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_functional
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fixed_inductor import FixedInductor
from fixed_inductor.passes import cache
from fixed_inductor.passes.review import Review
from fixed_inductor.passes.stages.joint import JointStage
from fixed_inductor.patterns import Defect, Op, Repair, Rule, ops, rewrite_source
from fixed_inductor.patterns.kernels import KernelDefect, narrowed_statistics
from fixed_inductor.patterns.rules.premature_downcast import PrematureDowncast
from kernel_stage.defective import in_helpers, looped, row, stored_in_a_branch_not_taken, widened_again
from kernel_stage.support import (
    COLUMNS,
    arguments_for,
    centred,
    close_rows,
    graph_of,
    launched_by,
    output_of,
    review_of,
    reviewed,
)


class KernelRule(Rule):
    """A rule that judges a kernel as a whole."""

    name, advice = "premature-downcast", "subtract in float32"

    def check_kernel(self, kernel):
        return narrowed_statistics(kernel)


def launch_of(kernel, dtype=torch.float16, **options):
    return graph_of(kernel, arguments_for(kernel, close_rows(dtype)), **options)


def parent_of(*children):
    parent = torch.fx.GraphModule(torch.nn.Module(), torch.fx.Graph())
    for index, child in enumerate(children):
        parent.add_submodule(f"bwd_body_{index}", child)
    return parent


def test_only_the_reviewed_graph_changes():
    gm, other = launch_of(in_helpers), launch_of(in_helpers)
    names = set(in_helpers.fn.__globals__)
    review_of(gm)

    assert launched_by(gm) is not in_helpers
    assert launched_by(other) is in_helpers
    assert set(in_helpers.fn.__globals__) == names


def test_diff_has_the_lines_of_the_file():
    (finding,) = review_of(launch_of(widened_again)).findings
    assert f"@@ -{finding.lineno} +{finding.lineno} @@" in finding.diff
    assert "+    mean = tl.cast(tl.sum(x) / n, tl.float32).to(tl.float32)" in finding.diff


def test_each_dtype_is_analysed_once_in_all_subgraphs():
    class Counting(KernelRule):
        calls = 0

        def check_kernel(self, kernel):
            self.calls += 1
            return super().check_kernel(kernel)

    rule = Counting()
    first, second, wide = launch_of(widened_again), launch_of(widened_again), launch_of(widened_again, torch.float32)
    review = review_of(parent_of(first, second, wide), rule)

    assert rule.calls == 2 and [finding.layers for finding in review.findings] == [2]
    assert launched_by(first) is launched_by(second) is not widened_again
    assert launched_by(wide) is widened_again


def test_launches_share_a_copy_unless_a_loop_bound_differs():
    x = close_rows(torch.float16)
    launches = [graph_of(looped, arguments_for(looped, x, n=n, offset=at)) for n, at in ((16, 2), (16, 4), (8, 2))]
    review = review_of(parent_of(*launches))
    first, moved, shorter = map(launched_by, launches)

    assert len(review.findings) == 1
    assert first is moved and len({first, shorter, looped}) == 3


def test_a_symbolic_loop_bound_stays_an_argument():
    def source(n):
        repaired, _ = reviewed(looped, arguments_for(looped, close_rows(torch.float16), n=n))
        return inspect.getsource(repaired.fn)

    assert "n = n" in source(COLUMNS)
    assert "n = n" not in source(ShapeEnv().create_unbacked_symint())


@triton.jit
def in_groups(x, out, groups, offset, BLOCK: tl.constexpr):
    row = tl.load(x + offset + tl.arange(0, BLOCK))
    mean = (tl.sum(row.to(tl.float32)) / BLOCK).to(tl.float16)
    tl.store(out + tl.program_id(0) // groups * BLOCK + tl.arange(0, BLOCK), row - mean)


def test_a_copy_holds_its_divisors():
    x = torch.ones(64, dtype=torch.float16)
    repaired, _ = reviewed(in_groups, {"x": x, "out": x.float(), "groups": 3, "offset": 5, "BLOCK": 32})
    source = inspect.getsource(repaired.fn)
    assert "groups = groups * 0 + 3" in source and "offset = " not in source


def test_joint_graph():
    gm = launch_of(widened_again, target=triton_kernel_wrapper_functional, meta="val")
    assert review_of(gm).findings[0].fixed
    assert launched_by(gm) is not widened_again


def test_repaired_kernel_is_not_reviewed_again():
    gm = launch_of(widened_again)
    review_of(gm)
    repaired = launched_by(gm)
    assert not review_of(gm).findings
    assert launched_by(gm) is repaired


def test_report_mode():
    gm = launch_of(widened_again)
    (finding,) = review_of(gm, fix=False).findings
    assert not finding.fixed and finding.diff
    assert launched_by(gm) is widened_again


def test_autotuner_heuristics_and_hooks_are_kept():
    calls = []
    inner = triton.jit(widened_again.fn)
    inner.add_pre_run_hook(lambda *args, **kwargs: calls.append("run"))
    config = triton.Config({}, num_warps=2, pre_hook=lambda arguments: calls.append("config"))
    heuristics = triton.heuristics({"N": lambda arguments: arguments["n"]})(inner)
    kernel = triton.autotune([config], key=["n"], restore_value=["x_ptr"])(heuristics)
    x = close_rows(torch.float16)
    arguments = {"x_ptr": x, "out_ptr": torch.empty_like(x), "n": COLUMNS}
    repaired, _ = reviewed(kernel, arguments)

    assert torch.equal(output_of(repaired, arguments), centred(x))
    assert calls == ["config", "run"]
    assert (repaired.configs, repaired.keys, repaired.restore_value) == ([config], ["n"], ["x_ptr"])
    assert kernel.fn is heuristics and heuristics.fn is inner


def test_a_statistic_that_another_configuration_stores_is_only_reported():
    def findings(*choices):
        configs = [triton.Config({"SAVE": choice}) for choice in choices]
        return review_of(launch_of(triton.autotune(configs, key=[])(stored_in_a_branch_not_taken))).findings

    assert [finding.fixed for finding in findings(False, False)] == [True]
    assert [finding.fixed for finding in findings(False, True)] == [False]


def test_ignore_comment():
    @triton.jit
    def kernel(x_ptr, out_ptr, N: tl.constexpr):
        x = tl.load(row(x_ptr, N))
        mean = (tl.sum(x.to(tl.float32)) / N).to(x.dtype)  # fixed-inductor: ignore[premature-downcast]
        tl.store(row(out_ptr, N), x - mean)

    gm = launch_of(kernel)
    assert not review_of(gm).findings
    assert launched_by(gm) is kernel


def test_ignore_comment_at_the_launch():
    gm = launch_of(widened_again)
    line = inspect.currentframe().f_lineno  # fixed-inductor: ignore[premature-downcast]
    for node in gm.graph.nodes:
        node.stack_trace = f'  File "{__file__}", line {line}, in launch\n'
    assert not review_of(gm).findings
    assert launched_by(gm) is widened_again


def test_unknown_construct_is_a_gap():
    @triton.jit
    def kernel(x_ptr):
        del x_ptr

    gm = launch_of(kernel)
    (gap,) = review_of(gm).gaps
    assert (gap.kind, gap.filename, gap.lineno) == (
        "unreadable kernel",
        __file__,
        kernel.fn.__code__.co_firstlineno + 1,
    )
    assert launched_by(gm) is kernel


def test_unknown_launcher_is_a_gap():
    class Wrapper(triton.KernelInterface):
        fn = widened_again

    (gap,) = review_of(launch_of(Wrapper())).gaps
    assert gap.kind == "unreadable kernel" and "Wrapper" in gap.reason


def test_rule_that_raises_changes_nothing():
    class Broken(KernelRule):
        def check_kernel(self, kernel):
            raise KeyError("missing")

    class BrokenToo(PrematureDowncast):
        def judge_kernel(self, match, facts):
            raise KeyError("missing")

    gm = launch_of(widened_again)
    review = review_of(gm, Broken(), BrokenToo())
    assert {gap.kind for gap in review.gaps} == {"rule failure"} and not review.findings
    assert launched_by(gm) is widened_again


def test_a_launch_that_is_traced_again_keeps_its_cache_key():
    def key_of(gm):
        stage = JointStage(gm, Review(FixedInductor()._pipeline.policy))
        stage.lines = {"a hand-written backward"}
        return cache.key(gm, stage)

    first, again, other = launch_of(widened_again), launch_of(widened_again), launch_of(widened_again, torch.bfloat16)
    assert first.code != again.code
    assert key_of(first) == key_of(again) != key_of(other)


def test_a_rule_may_report_on_a_whole_kernel():
    class Doubtful(KernelRule):
        def check_kernel(self, kernel):
            return [KernelDefect(kernel.function.location, "it is long", "", (), "it may have to be")]

    (finding,) = review_of(launch_of(widened_again), Doubtful()).findings
    assert (finding.problem, finding.outcome) == ("It is long.", "Not repaired: it may have to be.")


class Rewrites(Rule):
    """Puts the difference in a kernel into a template."""

    advice, kernel_pattern = "none", Op(ops.SUB)

    def __init__(self, name, template):
        self.name, self.template = name, template

    def judge_kernel(self, match, facts):
        return Defect(match.root, "a difference", Repair("done", lambda: rewrite_source(match.root, self.template)))


def test_two_edits_of_one_expression_both_apply():
    x = close_rows(torch.float32)
    gm = graph_of(widened_again, arguments := arguments_for(widened_again, x))
    review = review_of(gm, Rewrites("doubles", "{} * 2"), Rewrites("adds", "{} + 1"))
    assert [finding.fixed for finding in review.findings] == [True, True]
    assert torch.equal(output_of(launched_by(gm), arguments), (output_of(widened_again, arguments) * 2 + 1).float())


def test_two_replacements_of_one_expression_are_not_both_called_repaired():
    review = review_of(launch_of(widened_again, torch.float32), Rewrites("one", "x * 0"), Rewrites("other", "x * 1"))
    assert [finding.fixed for finding in review.findings] == [True, False]
