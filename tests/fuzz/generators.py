"""For each rule, the ways to write its defect. A generator adds one to a draft, and returns the name of its result."""

from collections import defaultdict

import bitsandbytes  # noqa: F401  It registers its ops.
import torch

from fuzz.draft import BF16, FP16, FP32

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
GENERATORS = defaultdict(list)


def generates(*rules):
    def register(generator):
        for rule in rules:
            GENERATORS[rule].append(generator)
        return generator

    return register


def any_float(p):
    return p.pick(FP32, FP16, BF16)


@generates("log-of-exp")
def log_of_a_probability(p):
    x = p.floats(any_float(p))
    y = p.let(f"{x}.sigmoid()", f"{x}.softmax(-1)", f"{x}.softmax(0)", f"1 / (1 + (-{x}).exp())")
    y = p.let(y, f"1 - {y}", f"{y}.float()", f"{y} * {y}.flip(0)", f"{y}[:, :2]", f"{y}.mean(0)")
    y = p.let(y, y, f"1 - (-{x}.abs()).exp()")
    return p.let(f"{y}.log()", f"{y}.log2()", f"torch.xlogy(0.5, {y})")


@generates("log-of-exp")
def log_of_a_sum(p):
    e = p.let(f"{p.floats(any_float(p))}.exp()")
    if p.pick(False, True):
        e = p.let(f"{e} * {p.mask(p.rows, p.columns)}")
    y = p.let(f"1 + {e}", f"{e}.sum(-1, keepdim=True)", f"{e}.mean(-1)", f"{e}.cumsum(-1)", f"{e} + {e}.flip(0)")
    y = p.let(y, f"1 + {y}", *[f"{e} / {y}"] * (p[y].dim() == 2))
    return p.let(f"{y}.log()")


@generates("log-of-exp")
def loss_over_pairs(p):
    """A row may have no pairs."""
    e = p.let(f"{p.floats(any_float(p))}.exp() * {p.mask(p.rows, p.columns)}")
    total = p.let(f"{e}.sum(-1)", f"{e}.mean(-1)", f"{e}.cumsum(-1)", f"{e}.sum(-1) * {e}.flip(0).sum(-1)")
    return p.let(f"(1 + {total}).log()", f"{total}.log1p()")


@generates("log-of-exp")
def contrastive_loss(p):
    x = p.floats(any_float(p), p.rows, p.rows, sizes=(1, 0.3))
    e = p.let(f"torch.exp({x} / 0.07)")
    share = p.let(f"{e}.diag() / {p.let(f'{e}.sum(1)')}", f"{e}[:, 0] / {e}.sum(1)")
    return p.let(f"-{share}.log().mean()")


@generates("log-of-exp")
def entropy(p):
    x = p.floats(any_float(p))
    y = p.let(f"{x}.softmax(-1)", f"{x}.sigmoid()", f"{x}.abs()")
    log = p.let(f"{y}.log()", f"{y}.log2()", f"({y} / 0.3).log()", f"{x}.log_softmax(-1)")
    return p.let(f"{y} * {log}", f"-({log} * {y}).sum(-1)", f"F.kl_div({log}, {y}, reduction='none')")


@generates("premature-downcast")
def centring(p):
    x = p.floats(dtype := p.pick(BF16, FP16))
    mask = p.mask(p.rows, p.columns)
    mean = p.let(
        f"{x}.mean(-1, keepdim=True)",
        f"{x}.float().mean(-1, keepdim=True).to({dtype})",
        f"{x}.sum(-1, keepdim=True) / {x}.shape[-1]",
        f"({x} * {mask}).sum(-1, keepdim=True) / {mask}.sum(-1, keepdim=True)",
        f"{x}.logsumexp(-1, keepdim=True)",
        f"{x}.mean()",
        f"({x}.sum(-1, keepdim=True) - {x}) / ({x}.shape[-1] - 1)",
    )
    if p.pick(False, False, True):
        p.do(f"{(y := p.plain(f'{x}.clone()'))} -= {mean}")
    else:
        y = p.let(f"{x} - {mean}", f"-{mean} + {x}", f"torch.add({x}, {mean}, alpha=-1)", f"3 * {x} - 3 * {mean}")
    return p.let(y, f"{y}.float()", f"{y} * {mask}")


@generates("premature-downcast")
def narrowed_to_be_averaged(p):
    narrow = p.let(f"{p.floats(FP32)}.to({p.pick(BF16, FP16)})")
    return p.let(f"{narrow}.mean(-1)", f"{narrow}.sum(0) / {narrow}.shape[0]")


@generates("fp16-overflow")
def norm(p):
    x = p.floats(FP16, sizes=(1, 30, 300))
    square = p.let(f"{x} * {x}", f"{x}.pow(2)", f"{x}.float().square().half()")
    total = p.let(f"{square}.mean(-1, keepdim=True)", f"{square}.sum(-1, keepdim=True) / {x}.shape[-1]", square)
    return p.let(f"{x} * ({total} + 1e-4).rsqrt()", f"{x} / {total}.sqrt()", f"{total}.sqrt()", f"{total}.log()")


@generates("fp16-overflow")
def share_of_a_sum(p):
    x = p.floats(FP16)
    x = p.let(f"{x}.abs()", f"{x}.exp()", x)
    total = p.let(f"{x}.sum(-1, keepdim=True)", f"{x}.sum()", f"{x}.cumsum(-1)")
    return p.let(f"{x} / {total}", f"{total} / {x}.shape[-1]", f"{x} * {total}.reciprocal()")


@generates("fp16-overflow")
def scaled_matmul(p):
    dtype = FP32 if p.autocast == FP16 else FP16
    a, b = (p.floats(dtype, sizes=(1, 0.1, 30)) for _ in range(2))
    product = p.let(f"{a} @ {b}.T", f"{a}.T @ {b}", f"torch.einsum('id,jd->ij', {a}, {b})")
    rate = p.input(torch.tensor(p.pick(0.1, 1e-8)))
    y = p.let(f"{product} / 8", f"{product} * 0.11", f"{product} / math.sqrt({a}.size(-1))", f"{rate} * {product}")
    return p.let(y, f"{y}.float()", f"{y}.float().softmax(-1)")


def additive(p, mask, like):
    lowest, dtype = torch.finfo(p[like].dtype).min, p[like].dtype
    return p.let(
        f"torch.zeros_like({mask}, dtype={dtype}).masked_fill({mask}, {lowest})",
        f"{mask}.to({dtype}) * {lowest}",
        f"torch.where({mask}, {torch.finfo(FP32).min}, 0.0).to({dtype})",
        f"({mask} * -1e9).to({dtype})",
    )


@generates("mask-overflow")
def masked_softmax(p):
    z = p.floats(any_float(p), sizes=(1, 10))
    if p.pick(False, False, True):
        z = p.let(f"{z} @ {p.floats(p[z].dtype, p.columns, p.columns, sizes=(0.1,))}")
    shapes = (p.rows, p.columns), p.pick((p.rows, 1), (p.columns,), (p.rows, p.columns))
    masks = [additive(p, p.mask(*shape), z) for shape in shapes]
    for mask in masks if p.pick(True, False) else [p.let(" + ".join(masks))]:
        z = p.let(f"{z} + {mask}")
    if p.pick(False, False, True):
        e = p.let(f"({z} - {z}.amax(-1, keepdim=True)).exp()")
        return p.let(f"{e} / {e}.sum(-1, keepdim=True)")
    return p.let(f"{z}.softmax(-1)", f"F.softmax({z}, -1, dtype=torch.float32)", f"{z}.float().softmax(-1)")


def filled(p, z, mask, number):
    return p.let(f"{z}.masked_fill({mask}, {number})", meant=f"hidden({z}, {mask}, {number})")


@generates("fp16-overflow", "mask-overflow")
def attention(p):
    dtype, length, width = FP32 if p.autocast else FP16, p.rows + 1, p.columns
    groups = p.pick(1, 2)
    q = p.floats(dtype, 2, 2 * groups, length, width, sizes=(1, 0.1, 4))
    k, v = (p.floats(dtype, 2, 2, length, width, sizes=(1, 0.1, 4)) for _ in range(2))
    if groups > 1:
        repeat = p.pick("{}.repeat_interleave(2, 1)", "{}[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)")
        k, v = (p.plain(repeat.format(x)) for x in (k, v))
    z = p.let(
        f"{q} @ {k}.mT",
        f"torch.matmul({q}, {k}.transpose(2, 3))",
        f"torch.einsum('bhid,bhjd->bhij', {q}, {k})",
        f"torch.bmm({q}.flatten(0, 1), {k}.flatten(0, 1).mT).unflatten(0, (2, -1))",
    )
    # Queries take a scale that is a tensor, so it has to stay near the usual one. See docs/limits.md.
    heads = p.input((8 + p.random(2 * groups, 1, 1)).to(dtype).requires_grad_(p.pick(False, True)))
    z = p.let(f"{z} / math.sqrt({q}.size(-1))", f"{z} * 0.125", f"{z} / {heads}.nan_to_num().clamp(4, 16)")
    for _ in range(p.pick(1, 2, 1, 0)):
        mask = p.mask(*p.pick((length, length), (2, 1, 1, length), (2, 1, length, 1)))
        match p.pick("added", "added", "filled", "causal", "bias"):
            case "added":
                z = p.let(f"{z} + {additive(p, mask, z)}")
            case "filled":
                z = filled(p, z, mask, p.pick(torch.finfo(p[z].dtype).min, "-math.inf", -1e4))
            case "causal":
                z = filled(p, z, f"torch.ones({z}.shape[-2:], dtype=torch.bool).triu(1)", "-math.inf")
            case "bias":
                z = p.let(f"{z} + {p.floats(p[z].dtype, length, length, sizes=(1,))}")
    weights = p.let(f"{z}.softmax(-1)", f"F.softmax({z}, -1, dtype=torch.float32)", f"{z}.float().softmax(-1)")
    return p.let(f"{weights}.to({v}.dtype) @ {v}")


@generates("vanishing-epsilon")
def guarded_division(p):
    x = p.floats(FP16)
    size = p.let(f"{x}.abs().amax(-1, keepdim=True)", f"{x}.norm(dim=-1, keepdim=True)", f"{x}.abs()")
    safe = p.let(f"{size} + 1e-8", f"{size}.clamp(min=1e-12)", f"torch.where({size} == 0, 1e-8, {size})")
    return p.let(f"{x} / {safe}", f"{x} * {safe}.rsqrt()", f"{safe}.log()", f"{x} * (127 / {safe})")


@generates("vanishing-epsilon")
def guarded_probability(p):
    y = p.let(f"{p.floats(p.pick(FP16, BF16))}.sigmoid()")
    y = p.let(f"{y}.clamp(1e-4, 1 - 1e-4)", f"{y}.clamp(max=1 - 1e-4)", f"{y} * (1 - 1e-4)")
    return p.let(f"(1 - {y}).log()", f"torch.log1p(-{y})", f"{y}.atanh()", f"({y} / (1 - {y})).log()")


@generates("vanishing-epsilon")
def default_epsilon(p):
    x = p.floats(FP16)
    return p.let(f"F.normalize({x})", f"F.cosine_similarity({x}, {x}.flip(0))", f"{x}.logit(1e-4)")


@generates("narrow-positions")
def rotation(p):
    dtype = p.pick(BF16, FP16)
    x, frequencies = p.floats(dtype, sizes=(1,)), p.input((0.7 ** torch.arange(p.columns)).float())
    given = p.input(p.integers(0, 5000, p.rows))
    whole = p.plain(given, f"torch.arange({x}.shape[0]) + 3000")
    positions = p.let(f"{whole}.to({dtype})", meant=f"{whole}.float()")
    exact = f"{positions}[:, None] * {frequencies}"
    angles = p.let(f"{exact}.to({dtype})", f"{positions}.float().outer({frequencies})", meant=exact)
    return p.let(f"{x} * {angles}.cos() + {x}.flip(-1) * {angles}.sin()", f"{angles}.sin()")


@generates("zero-amax-scale")
def dynamic_scale(p):
    x = p.floats(any_float(p))
    top = p.let(f"{x}.abs().amax(-1, keepdim=True)", f"{x}.detach().abs().max()", f"{x}.norm(math.inf, 0)")
    scale = p.let(f"{top} / 127", top, f"{top}.float() / 448", f"torch.exp2({top}.log2().ceil())")
    quotient = p.pick("{} / {}", "{} * {}.reciprocal()", "{} * (1 / {}).clamp(max=1000)")
    y = p.let(quotient.format(x, scale), meant=quotient.format(x, f"torch.where({scale} == 0, 1, {scale})"))
    return p.let(y, f"{y}.round() * {scale}", f"{y}.to({E4M3}).float() * {scale}")


@generates("unsaturated-cast")
def static_scale(p):
    # An earlier defect's result may be known to fit a scale, which would hide this one. See docs/limits.md.
    scale = p.input(torch.tensor(p.pick(0.02, 1.0, 1e-3) if p.upstream is None else 1e-6))
    x = p.floats(any_float(p))
    y = p.let(f"{x} / {scale}", f"{x} * {scale}.reciprocal()", f"({x} / {scale}).round()", f"({x} / 2 + 0.5) * 255")
    target = p.pick(torch.int8, torch.uint8, E4M3, E5M2)
    codes = p.let(f"{y}.to({target})", meant=f"saturated({y}, {target})")
    return p.let(f"{codes}.float() * {scale}", codes)


@generates("zero-point-wrap")
def dequantizer(p):
    dtype = p.pick(torch.uint8, torch.int8)
    info = torch.iinfo(dtype)
    codes = p.let(p.input(p.integers(info.min, info.max, p.rows, p.columns, dtype=dtype)))
    zero = p.input(p.integers(60, 120, p.rows, 1, dtype=dtype))
    difference = p.pick("{} - {zero}", "torch.sub({}, {zero})", "{}.add({zero}, alpha=-1)", "{} - 100")
    y = p.let(difference.format(codes, zero=zero), meant=difference.format(f"{codes}.int()", zero=zero))
    scale = p.floats(any_float(p), p.rows, 1, sizes=(1, 0.1))
    return p.let(f"{y}.to({scale}.dtype) * {scale}", f"{scale} * {y}", f"{y}.float() / {scale}")


@generates("masked-infinity")
def discarded_elements(p):
    x, mask = p.floats(any_float(p)), p.mask(p.rows, p.columns)
    y = p.let(
        f"{x}.exp()", f"({x} - {x}.flip(0)).exp()", f"{x}.abs().log()", f"{x}.relu().sqrt()", f"{x}.abs().rsqrt()"
    )
    y = p.let(y, f"{y} - {x} - 1", f"{y} * {x}", f"{y}.float() / 3", f"{y}.square()")
    y = p.let(f"{y} * {mask}", f"torch.where({mask}, {y}, {x})", f"{y}.clamp(0.8, 1.2)", f"{y}.tril()")
    return p.let(y, f"{y}.sum(-1)")


@generates("narrow-accumulator")
def summed_in_a_loop(p):
    x = p.floats(dtype := p.pick(BF16, FP16), sizes=(1, 0.1))
    total = p.plain(f"torch.zeros_like({x})", f"{x}.clone()")
    step = p.pick(
        "{0} += {1}", "{0} = {1} + {0}", "{0}.sub_({1}, alpha=2)", f"{{0}} = ({{0}}.float() + {{1}}).to({dtype})"
    )
    p.do(f"for i in range(20): {step.format(total, f'{x}.roll(i, -1)')}")
    return p.let(total, f"{total}.float()", f"{total} * 0.5")


@generates("narrow-accumulator")
def summed_by_one_op(p):
    x, index = p.floats(p.pick(BF16, FP16), 40, p.columns, sizes=(1, 0.1)), p.input(p.integers(0, 2, 40))
    total = p.plain(f"{x}.new_zeros(2, {x}.shape[1])", f"{x}[:2].clone()")
    y = p.let(
        f"{total}.index_add(0, {index}, {x})",
        f"{total}.scatter_add_(0, {index}[:, None].expand_as({x}), {x})",
        f"{total}.index_put(({index},), {x}, accumulate=True)",
        f"{x}.cumsum(0)",
    )
    return p.let(y, f"{y}[1:] - {y}[:-1]", f"{y}.float()")


@generates("unshifted-softmax")
def share_of_exponentials(p):
    x, mask = p.floats(any_float(p), sizes=(1, 10, 100)), p.mask(p.rows, p.columns)
    e = p.let(f"{x}.exp()", f"({x} / 0.07).exp()", f"{x}.float().exp2()")
    e = p.let(e, f"{e} * {mask}", f"{e}.masked_fill({mask}, 0)")
    total = p.let(f"{e}.sum(-1, keepdim=True)", f"{e}.sum(1)[:, None]", f"{e}.sum()")
    total = p.let(total, f"{total} + 1e-3", f"{total}.clamp(min=1e-3)", f"{e}[:, :1] + {total}")
    share = p.let(e, f"{e}[:, :1]", f"({e} * {x}.sin()).sum(-1, keepdim=True)")
    return p.let(f"{share} / {total}", f"{share} * {total}.reciprocal()")


@generates("narrow-integers")
def large_whole_numbers(p):
    dtype, ids = p.pick(BF16, FP16), p.input(p.integers(2100, 5000, p.columns))
    whole = p.let(f"{ids}.to({dtype})", f"torch.arange({p.columns}).add(3000).to({dtype})")
    whole = p.let(whole, f"{whole} - {whole}.flip(0)", f"{whole} * 0.5", f"{whole}[:, None] + 1")
    limit = p.input(p.integers(2100, 5000, 1).to(dtype))
    return p.let(f"({whole} < {limit}).to({dtype})", f"{whole}.long().float()", f"({whole} >= {ids}).float()")


@generates("cancelled-squares")
def difference_of_moments(p):
    x = p.let(f"{p.floats(any_float(p))} + {p.pick(0, 30)}")
    y = p.let(x, x, f"{x}.flip(0)")
    mean = p.pick("{}.mean(-1, keepdim=True)", "{}.mean()", "{0}.sum(0) / {0}.shape[0]", "F.avg_pool1d({}, 4)")
    first, second, both = (p.let(mean.format(each)) for each in (x, y, p.let(f"{x} * {y}")))
    difference = p.let(f"{both} - {first} * {second}", f"-({second} * {first}) + {both}")
    return p.let(difference, f"{difference}.float()")


@generates("cancelled-squares")
def expanded_distance(p):
    a = p.floats(any_float(p), sizes=(1, 0.1))
    b = p.let(f"{a}.flip(0)", a, f"{a} + 1")
    lengths = p.let(f"{a}.square().sum(-1)[:, None] + ({b} * {b}).sum(-1)")
    squared = p.let(f"{lengths} - 2 * {a} @ {b}.T", f"torch.addmm({lengths}, {a}, {b}.T, alpha=-2)")
    return p.let(f"{squared}.sqrt()", f"({squared} + 1e-12) ** 0.5")


@generates("scale-mismatch")
def scale_rounded_afterwards(p):
    # The program is meant otherwise, so nothing may stand in the way of the repair, and hide it.
    x = p.plain(f"{p.floats(FP32)}.detach().clone()")
    top = p.plain(f"{x}.abs().amax(-1, keepdim=True)", f"{x}.abs().max()")
    scale = p.plain(f"{top}.clamp(min=1e-6) / 127")
    rounded = p.pick("{}.log2().ceil().exp2()", "2 ** {}.log2().round()").format(scale)
    quotient = p.pick("{} / ({})", "{} * ({}).reciprocal()")
    y = p.plain(quotient.format(x, scale), meant=quotient.format(x, rounded))
    codes = p.plain(f"{y}.round().clamp(-127, 127)", f"{y}.clamp(-127, 127).to({E4M3}).float()")
    return p.let(f"{codes} * ({rounded})")


@generates("rounded-ranking")
def router(p):
    z, dtype = p.floats(FP32, sizes=(1, 0.1)), p.pick(BF16, FP16)
    scores = p.let(f"{z}.softmax(-1)", f"{z}.sigmoid()", z)
    narrow = p.let(f"{scores}.to({dtype})")
    ranked = p.plain(f"{narrow}.sort(stable=True)", f"{narrow}.max(-1, keepdim=True)", f"{narrow}.topk(2)")
    return p.let(f"{ranked}[0] + {scores}.gather(-1, {ranked}[1])")


@generates("embedding-recast")
def lookup(p):
    ids = p.input(p.integers(0, p.rows, p.rows, dtype=p.pick(torch.int64, torch.int32)))
    table = p.floats(dtype := any_float(p), sizes=(1, 10))
    y = p.let(f"F.embedding({ids}, {table})", f"{table}[{ids}]", f"{table}.index_select(0, {ids})")
    if p.pick(False, True):
        a, b = p.floats(dtype, p.rows, 2, sizes=(1,)), p.floats(dtype, 2, p.columns, sizes=(1,))
        y = p.let(f"{y} + F.embedding({ids}, {a}) @ {b} * 2")
    return p.let(f"{y}.to({ids}.dtype)", f"{y}.type_as({ids})", meant=f"{y}.clone()")


@generates("stacked-fp8-scale")
def fused_weights(p):
    dtype, count = p.pick(E4M3, E5M2), p.pick(2, 3)
    top, dim = torch.finfo(dtype).max, p.pick(0, 1)
    weights = [p.random(p.rows, p.columns) * p.pick(1, 4, 0.2) for _ in range(count)]
    maxima = [x.abs().max() / top for x in weights]
    was_rescaled_when_loaded = p.pick(False, False, True)
    divisors = [max(maxima)] * count if was_rescaled_when_loaded else maxima
    codes = [p.input((x / scale).clamp(-top, top).to(dtype)) for x, scale in zip(weights, divisors, strict=True)]
    scales = [p.input(scale.requires_grad_(p.pick(False, True))) for scale in map(torch.clone, maxima)]
    largest = p.plain(f"torch.stack([{', '.join(scales)}]).max()", f"max({', '.join(scales)})")
    rescaled = (f"{q}.float() * ({s} / {largest})" for q, s in zip(codes, scales, strict=True))
    meant = f"torch.cat([{', '.join(rescaled)}], {dim})"
    joined = p.let(f"torch.cat([{', '.join(codes)}], {dim}).float()", meant=meant, is_private=True)
    x = p.floats(FP32, 2, p[joined].shape[1], sizes=(1,))
    return p.let(f"{joined} * {largest}", f"F.linear({x}, {joined} * {largest})", f"({x} @ {joined}.T) * {largest}")


@generates("quant-state-copy")
def copied_state(p):
    scales, offsets = (p.input(p.random(p.rows, 1)) for _ in range(2))
    state = p.plain(f"copy.deepcopy({{'scales': {scales}, 'offsets': [{offsets}]}})")
    if p.pick(False, True):
        p.do(f"{p.pick(scales, offsets)}.mul_(2)")
    if p.pick(True, False):
        p.do(f"{state}['offsets'] = [{offsets}.flip(0)]")
    scale = p.let(f"{state}['scales']")
    return p.let(f"{p.floats(FP32)} * {scale} + {state}['offsets'][0]")


@generates("whole-table-dequant")
def packed_table(p):
    width, dtype, kind = p.pick(p.columns, 10, 100), any_float(p), p.pick("nf4", "fp4")
    packed = p.let(p.input(p.integers(0, 256, 64 * width // 2, 1, dtype=torch.uint8)))
    absmax = p.let(p.input(p.random(width).abs()))
    ids = p.input(p.integers(0, 64, p.rows))
    # On AVX-512 CPUs, bitsandbytes is right only where no block straddles rows.
    call = f"torch.ops.bitsandbytes.dequantize_4bit({packed}, {absmax}, 64, {kind!r}, {{}}, {dtype})"
    table = p.let(call.format((64, width)), meant=f"{call.format((width, 64))}.view(64, {width})")
    return p.let(f"F.embedding({ids}, {table})", f"{table}[{ids} - 32]", f"{table}.float().index_select(0, {ids})")


@generates("unused-fp8-layout")
def both_layouts(p):
    x = p.floats(any_float(p))
    both = p.plain(f"quantize({x}, {p.pick('1x128', '128x128', 'mxfp8')!r}, rowwise=True, columnwise=True)")
    if p.pick(False, False, True):
        p.returns(p.let(f"{both}.{p.pick('rowwise', 'columnwise')}.codes"))
    return p.let(f"{both}.dequantize(columnwise={p.pick(False, True)}) * {x}")
