"""Builds the graph node for a kernel launch by hand, since Dynamo traces none without a GPU."""

import inspect

import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation

from fixed_inductor.passes.review import Policy, Review
from fixed_inductor.passes.stages import kernel as kernel_stage
from fixed_inductor.patterns.rules.premature_downcast import PrematureDowncast

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROWS, COLUMNS = 4, 32


def graph_of(kernel, arguments, target=triton_kernel_wrapper_mutation, meta="example_value"):
    graph, tensors, constants = torch.fx.Graph(), {}, {}
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            tensors[name] = graph.placeholder(name)
            tensors[name].meta[meta] = value
        else:
            constants[name] = value
    launch = {
        "kernel_idx": kernel_side_table.add_kernel(kernel),
        "constant_args_idx": kernel_side_table.add_constant_args(constants),
        "grid": [(ROWS, 1, 1)],
        "tma_descriptor_metadata": {},
        "kwargs": tensors,
    }
    graph.output(graph.call_function(target, kwargs=launch))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def launched_by(gm):
    (index,) = [node.kwargs["kernel_idx"] for node in gm.graph.nodes if "kernel_idx" in node.kwargs]
    assert f"kernel_idx = {index}," in gm.code
    return kernel_side_table.get_kernel(index)


def review_of(gm, *rules, fix=True):
    rules = rules or (PrematureDowncast(),)
    review = Review(Policy(rules, frozenset(rule.name for rule in rules if fix)))
    kernel_stage.run(gm, review)
    return review


def reviewed(kernel, arguments):
    """The kernel that a graph launches after the stage, and what the stage recorded."""
    gm = graph_of(kernel, arguments)
    review = review_of(gm)
    return launched_by(gm), review


def close_rows(dtype):
    """Rows of neighbouring numbers, whose mean lies between two values of `dtype`."""
    steps = torch.arange(COLUMNS) % 2 * torch.finfo(dtype).eps
    return ((1 + steps) * 2.0 ** torch.arange(ROWS)[:, None]).to(DEVICE, dtype)


def arguments_for(kernel, x, **overrides):
    """The test kernels read rows from `x_ptr`, write rows to `out_ptr`, and may write a number a row to `stat_ptr`."""
    while not inspect.isfunction(kernel):
        kernel = kernel.fn
    offered = {"x_ptr": x, "y_ptr": x.clone(), "out_ptr": torch.zeros_like(x), "stat_ptr": x.new_zeros(ROWS)}
    offered |= {"n": COLUMNS, "N": COLUMNS, **overrides}
    return {name: value for name, value in offered.items() if name in inspect.signature(kernel).parameters}


def output_of(kernel, arguments):
    kernel[(ROWS,)](**arguments)
    return arguments["out_ptr"].double()


def centred(x):
    return x.double() - x.double().mean(-1, keepdim=True)
