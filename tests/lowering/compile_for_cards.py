"""Opens our operators as AOTAutograd does, for cards that are not there, and compiles the kernels that they launch.

It is a script, since Triton cannot compile in a process that interprets. It prints what each card gets, as JSON.
"""

import contextlib
import json
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import MockTensor

from fixed_inductor.lowering import blockwise
from fixed_inductor.lowering.block_formats import FORMATS, empty_layout
from fixed_inductor.lowering.cards import has_little_shared_memory
from fixed_inductor.lowering.embedding_4bit import NestedStatistics, embedding_4bit
from fixed_inductor.lowering.kernels.blockwise import _quantize_kernel
from fixed_inductor.lowering.lora_blocks import CHOICES
from fixed_inductor.lowering.lora_embedding import lora_embedding
from fixed_inductor.lowering.requantize import cat_requantize

TARGETS = {f"sm{number}": GPUTarget("cuda", number, 32) for number in (75, 80, 89, 90, 100)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@contextlib.contextmanager
def pretending(target):
    """torch and Triton answer as they would with this card."""
    is_amd = target.backend == "hip"
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: target, get_current_stream=lambda device: 0
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch("torch.version.hip", "7.0" if is_amd else None),
        mock.patch("torch.cuda.get_device_capability", lambda device: (9, 4) if is_amd else divmod(target.arch, 10)),
        mock.patch("torch.cuda.device_of", contextlib.nullcontext),
        FakeTensorMode(),
    ):
        yield


def tensor(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def compiled(kernel, *arguments, **named):
    """The shared memory that a launch takes. A mock tensor is aligned, which lets Triton pipeline its loads."""
    arguments, named = tree_map_only(torch.Tensor, lambda x: MockTensor(x.dtype), (arguments, named))
    return kernel.warmup(*arguments, **named, grid=(1,)).metadata.shared


def opened(fn, *inputs):
    """What Inductor is given: the shared memory of each launch, and all other calls."""
    graph = make_fx(dispatch_functionalize(fn), tracing_mode="real")(*inputs).graph
    launches, calls = [], []
    for node in graph.nodes:
        if "kernel_idx" in node.kwargs:
            given = torch.fx.map_arg(node.kwargs["kwargs"], lambda argument: argument.meta["val"])
            constants = kernel_side_table.get_constant_args(node.kwargs["constant_args_idx"])
            kernel = kernel_side_table.get_kernel(node.kwargs["kernel_idx"])
            if isinstance(kernel, triton.runtime.Autotuner):  # Which is how torch holds `num_warps`.
                kernel, constants = kernel.fn, {**constants, "num_warps": kernel.configs[0].num_warps}
            launches.append(compiled(kernel, **given, **constants))
        elif hasattr(node.target, "overloadpacket"):
            calls.append(node.target.name())
    return {"launches": launches, "calls": calls}


def lora(count, rank, result, product):
    tables = tensor(32, 4096, dtype=result), tensor(32, rank, dtype=product), tensor(rank, 4096, dtype=product)
    return opened(lambda *inputs: lora_embedding(*inputs, 2.0), tensor(count, dtype=torch.int64), *tables)


def lora_choices():
    """For each dtype and rank, the blocks that hold the most at once."""
    for sizes, ranks in CHOICES.items():
        for choices in ranks:
            tuned = {blocks: count for count, blocks in choices.by_count.items() if blocks}
            count = min(tuned[max(tuned, key=lambda blocks: blocks.ids * blocks.width * min(blocks.steps, 2))], 8192)
            if choices.rank <= 64 or not has_little_shared_memory(torch.device("cuda")):
                yield count, choices.rank, *({2: torch.float16, 4: torch.float32}[size] for size in sizes)


def four_bit():
    def look_up(ids, packed, absmax, *nested):
        form = {"width": 4096, "blocksize": 64, "quant_type": "nf4", "dtype": torch.bfloat16}
        return embedding_4bit(ids, packed, absmax, **form, nested=NestedStatistics(*nested, 256))

    table = tensor(32 * 2048, dtype=torch.uint8), tensor(32 * 64, dtype=torch.uint8)
    return opened(look_up, tensor(64, dtype=torch.int64), *table, tensor(8), tensor(256), tensor())


def requantize(dtype):
    parts, scales = [tensor(64, 128, dtype=dtype) for _ in range(2)], [tensor(), tensor()]
    return opened(lambda parts, scales: cat_requantize(parts, scales, 0), parts, scales)


def quantize(format):
    """The operator stays opaque, so its body is run, with each launch compiled instead."""
    x, launches = tensor(256, 256, dtype=torch.bfloat16), []
    layouts = [empty_layout(x, FORMATS[format], E4M3, columnwise=flag) for flag in (False, True)]
    run = _quantize_kernel.run

    def record(*arguments, grid, warmup, **named):
        if warmup:
            return run(*arguments, grid=grid, warmup=True, **named)
        return launches.append(compiled(_quantize_kernel, *arguments, **named))

    with mock.patch.object(_quantize_kernel, "run", record), mock.patch.object(blockwise, "quantize_aten"):
        blockwise._write(x, FORMATS[format], *layouts)
    return {"launches": launches, "calls": []}


def survey():
    found = {f"lora {choice}": lora(*choice) for choice in lora_choices()}
    found |= {f"requantize {name}": requantize(dtype) for name, dtype in (("e4m3", E4M3), ("e5m2", E5M2))}
    return found | {"4-bit": four_bit()} | {f"quantize {format}": quantize(format) for format in FORMATS}


if __name__ == "__main__":
    results = {}
    for card, target in TARGETS.items():
        with pretending(target):
            results[card] = survey()
    print(json.dumps(results))
