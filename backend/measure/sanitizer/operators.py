"""What the sanitizer knows of ATen's ops. The rules' op table has no backward ops, list ops or fused kernels."""

import enum
import functools
from dataclasses import dataclass

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from fixed_inductor.measure.dispatch import written_names


class Role(enum.Flag):
    NONE = 0
    #: It computes nothing: a view, an allocation or a question about sizes.
    IDLE = enum.auto()
    #: Its result is elements of its operands, or constants.
    MOVES = enum.auto()
    CASTS = enum.auto()
    ELEMENTWISE = enum.auto()
    #: It adds something to its first operand.
    UPDATES = enum.auto()
    #: Each element of its result is a sum of many.
    SUMS = enum.auto()
    #: It subtracts a statistic of its own making. Any result after the first is kept for the backward pass.
    NORMALIZES = enum.auto()
    #: It rounds on purpose, so the shadow takes its result as it is.
    QUANTIZES = enum.auto()
    COMPARES = enum.auto()
    RANKS = enum.auto()
    #: It asks whether a value is finite.
    TESTS = enum.auto()
    #: On narrow integers, it can wrap.
    WRAPS = enum.auto()
    #: It reads integers as bits, for which a wrap is meant.
    READS_BITS = enum.auto()
    #: It does not read its first argument.
    IGNORES_SELF = enum.auto()
    RANDOM = enum.auto()
    #: It is not ATen's, and may have any effect, so it must not run twice.
    FOREIGN = enum.auto()
    #: It works on each position of its lists apart.
    LISTS = enum.auto()


_FILLS = "fill zero zeros_like ones_like full_like new_zeros new_ones new_full"
_NAMES = {
    Role.IDLE: """empty empty_like empty_strided empty_permuted new_empty new_empty_strided _unsafe_view set resize
        record_stream is_pinned is_same_size _efficientzerotensor _has_compatible_shallow_copy_type""",
    Role.MOVES: f"""{_FILLS} zeros ones full scalar_tensor clone cat stack where masked_fill masked_select index gather
        index_select embedding repeat flip roll tril triu constant_pad_nd slice_backward select_backward slice_scatter
        select_scatter index_copy masked_scatter take neg abs relu""",
    Role.CASTS: "_to_copy copy",
    Role.UPDATES: "add sub addcmul addcdiv lerp _fused_adam _fused_adamw _fused_sgd _fused_adagrad",
    Role.SUMS: """sum nansum mean cumsum mm bmm addmm baddbmm addbmm mv addmv dot convolution convolution_backward
        linalg_vector_norm norm var std var_mean std_mean index_add scatter_add scatter_reduce index_reduce index_put
        _index_put_impl embedding_dense_backward nll_loss_forward nll_loss2d_forward mse_loss smooth_l1_loss huber_loss
        binary_cross_entropy binary_cross_entropy_with_logits avg_pool2d _adaptive_avg_pool2d trace""",
    Role.NORMALIZES: """native_layer_norm native_batch_norm _native_batch_norm_legit native_group_norm cudnn_batch_norm
        _native_batch_norm_legit_no_training _batch_norm_with_update _fused_rms_norm _log_softmax log_sigmoid_forward
        _weight_norm_interface""",
    Role.QUANTIZES: """round floor ceil trunc frac sign sgn floor_divide remainder fmod heaviside histc
        fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask""",
    Role.COMPARES: "eq ne lt le gt ge",
    Role.RANKS: "argmax argmin topk sort max min",
    Role.TESTS: "isnan isinf isposinf isneginf",
    Role.WRAPS: "add sub rsub mul neg abs pow addcmul sum cumsum prod mm bmm dot",
    Role.READS_BITS: """bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift __lshift__
        __rshift__ __ilshift__ __irshift__ remainder fmod""",
    Role.IGNORES_SELF: f"{_FILLS} copy normal uniform random bernoulli exponential rand_like randn_like randint_like",
}


@dataclass(frozen=True)
class Operator:
    func: OpOverload
    #: As in "add_" or "_foreach_add_", and as in "add" for both.
    name: str
    stem: str
    roles: Role
    #: The arguments that it writes, and those whose values it does not read.
    written: tuple[str, ...]
    unread: tuple[str, ...]
    #: Autograd takes such an op apart before a mode sees it, except under `inference_mode`.
    is_composite: bool

    def has(self, roles: Role) -> bool:
        return bool(self.roles._value_ & roles._value_)

    @property
    def is_attention(self) -> bool:
        return self.stem.startswith("_scaled_dot_product")


@functools.cache
def operator(func: OpOverload) -> Operator:
    is_aten = func.namespace in ("aten", "prims")
    name = func.overloadpacket.__name__ if is_aten else func._schema.name
    stem = name if name.endswith("__") else name.removeprefix("_foreach_").removesuffix("_")
    facts = {role: stem in names.split() for role, names in _NAMES.items()}
    facts[Role.IDLE] |= func.is_view or torch.Tag.inplace_view in func.tags or func.namespace in ("prim", "profiler")
    facts[Role.QUANTIZES] |= stem == "div" and "mode" in func._overloadname
    facts[Role.NORMALIZES] |= stem.startswith("_scaled_dot_product") and not stem.endswith("backward")
    facts[Role.ELEMENTWISE] = torch.Tag.pointwise in func.tags or name.startswith("_foreach_")
    facts[Role.RANDOM] = torch.Tag.nondeterministic_seeded in func.tags
    facts[Role.FOREIGN] = not is_aten
    facts[Role.LISTS] = name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad"))
    roles = functools.reduce(Role.__or__, (role for role, holds in facts.items() if holds), Role.NONE)
    unread = [each.name for each in func._schema.arguments if each.is_out] + ["self"] * facts[Role.IGNORES_SELF]
    return Operator(func, name, stem, roles, tuple(written_names(func)), tuple(unread), _is_composite(func))


def _is_composite(func: OpOverload) -> bool:
    def has_kernel(key: DispatchKey) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)

    own = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd)
    is_dispatched = torch._C._dispatch_has_kernel(func.name())
    return is_dispatched and has_kernel(DispatchKey.CompositeImplicitAutograd) and not any(map(has_kernel, own))
