"""Launches of every kernel at the shapes of real models, on uninitialized CPU tensors."""

from functools import partial

import torch

from fusewright.compat.dispatch import tree_leaves
from fusewright.ops import CAUSAL_CONV, GATED_NORM, RECURRENCE
from fusewright.ops.all_reduce.launch import Peers, run_all_reduce
from fusewright.ops.all_reduce.spec import AllReduceSpec
from fusewright.ops.attn.launch import run_attention, run_latent_attention, run_rope_attention
from fusewright.ops.attn.spec import AttentionSpec, LatentAttentionSpec, RopeAttentionSpec
from fusewright.ops.experts.launch import run_moe
from fusewright.ops.experts.spec import MoeOperands, MoeSpec
from fusewright.ops.gemm.launch import run_linear, run_norm_linear
from fusewright.ops.gemm.spec import LinearSpec, NormLinearSpec
from fusewright.ops.inputs import Examples
from fusewright.ops.packed.launch import run_packed_linear
from fusewright.ops.packed.spec import PackedLinearSpec
from fusewright.ops.paged_attn.launch import run_paged_attention
from fusewright.ops.paged_attn.spec import PagedAttentionSpec
from fusewright.ops.rotary.launch import run_rope
from fusewright.ops.rotary.spec import RopeCacheSpec, RopeSpec
from fusewright.ops.router.launch import run_route
from fusewright.ops.router.spec import RouteSpec
from fusewright.ops.row.launch import run_row
from fusewright.ops.row.quant import Quant
from fusewright.ops.row.spec import ActAndMul, Norm, RowSpec
from fusewright.ops.sample.launch import run_sample
from fusewright.ops.sample.spec import SampleSpec
from fusewright.ops.weight import FORMATS, QuantWeight
from fusewright.providers.aiter.slots import distinct_slots

BF16 = torch.bfloat16


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def caches(batch, length, width, dtype):
    scale = None if dtype == BF16 else empty(8, 1, 1, dtype=torch.float32)
    return scale, scale, *(empty(batch, 8, length, width, dtype=dtype) for _ in "kv")


def row_launches(target, fp8):
    def launch(width, norm=None, gate=None, **options):
        spec, x = RowSpec(BF16, norm, gate, **options), empty(32, width)
        scale = empty(1) if spec.quant and spec.quant.scheme == "static" else None
        other = x if gate or "add" in spec.parts else None
        return partial(run_row, spec, target, x, other, norm and empty(width), scale, None)

    add_norm, token = Norm(1e-6, 0.0, BF16, BF16, BF16), Quant(dtype=fp8)
    for_tma = dict.fromkeys(["column_major_scales", "aligned_scales", "power_of_two_scales"], True)
    return {
        "row: add and norm": launch(5120, add_norm),
        "row: per token": launch(5120, add_norm, plain=False, quant=token),
        "row: per group": launch(7168, add_norm, plain=False, quant=Quant("group", dtype=fp8)),
        "row: for TMA": launch(5120, add_norm, plain=False, quant=Quant("group", dtype=fp8, **for_tma)),
        "row: padded": launch(2880, add_norm, padded=True, pad_to=3072),
        "row: padded codes": launch(
            1280, add_norm, quant=Quant("group", dtype=fp8), pad_to=2304, quant_padded=True
        ),
        "row: one head": launch(128, Norm(1e-6, 1.0)),
        "row: wider than the registers": launch(65536, add_norm, quant=token),
        "row: swiglu": launch(17408, gate=ActAndMul(), plain=False, quant=token),
        "row: clamped swiglu": launch(2880, gate=ActAndMul("silu", BF16, 1.702, 7.0, 1.0), quant=token),
        "row: geglu": launch(6912, gate=ActAndMul("gelu"), plain=False, quant=Quant("static", dtype=fp8)),
        "row: quantize": launch(5120, plain=False, quant=token),
    }


def all_reduce_launches(target, fp8):
    def launch(ranks, width, shots, **options):
        spec = AllReduceSpec(RowSpec(BF16, Norm(1e-6, 0.0, BF16, BF16, BF16), **options), "none", ranks)
        peers, x = Peers.at([0] * ranks, 0, 128, torch.device("cpu")), empty(32, width)
        operands = (x, None, None, x, x[0], None, None)
        return partial(run_all_reduce, spec, target, peers, *operands, patience=2**20, shots=shots)

    return {
        "all-reduce: one shot": launch(4, 5120, 1),
        "all-reduce: two shots, FP8": launch(8, 7168, 2, quant=Quant("group", dtype=fp8)),
    }


def linear_launches(target, fp8):
    def launch(tokens, widths, size_k, dtype=fp8, scale=lambda width: (width, 1), bias=False, **options):
        x, weights = (
            empty(tokens, size_k, dtype=dtype),
            [empty(width, size_k, dtype=dtype) for width in widths],
        )
        x_scale, scales = None, []
        if dtype == fp8:
            x_scale = empty(tokens, size_k // 128 if options.get("blocks") else 1, dtype=torch.float32)
            scales = [empty(*scale(width)) for width in widths]
        biases = [empty(width) for width in widths if bias]
        return partial(run_linear, LinearSpec(BF16, **options), target, x, x_scale, weights, scales, biases)

    qkv, blocks = (5120, 1024, 1024), {"scale": lambda width: (width // 128, 40), "blocks": True}
    return {
        "linear: q, k and v": launch(1, qkv, 5120, bias=True),
        "linear: down": launch(32, (5120,), 17408),
        "linear: per tensor": launch(64, (17408, 17408), 5120, scale=lambda width: (1,)),
        "linear: fast sums": launch(64, (17408, 17408), 5120, fast_accum=True),
        "linear: blocks, one token": launch(1, qkv, 5120, **blocks),
        "linear: blocks": launch(32, qkv, 5120, **blocks),
        "linear: blocks, many tokens": launch(2047, qkv, 5120, **blocks),
        "linear: gated": launch(8, (17408, 17408), 5120, gate=ActAndMul()),
        "linear: bf16 down": launch(32, (5120,), 17408, BF16),
        "vector: bf16 gate": launch(1, (17408, 17408), 5120, BF16, gate=ActAndMul()),
        "vector: narrow": launch(1, (1024,), 3072, BF16),
        "vector: long rows": launch(1, (16384,), 53248, BF16),
        "vector: unaligned": launch(1, (4096,), 4097, BF16),
        "vector: router": launch(1, (32,), 2880, BF16, bias=True),
        "vector: shallow gate": launch(1, (3072, 3072), 1024, BF16, gate=ActAndMul()),
        "vector: narrow fp32": launch(1, (136, 24), 384, torch.float32),
        "vector: narrow FP8": launch(1, (576,), 1536),
        "linear: bf16, odd": launch(17, (576, 192, 192), 576, BF16),
    }


def packed_launches(target):
    def run(
        tokens, sizes_n, size_k, stored="int4", group=128, zeros=False, dtype=BF16, scale=None, gate=None
    ):
        kind = FORMATS[stored]
        weights = [empty(n, size_k // kind.packing, dtype=kind.dtypes[-1]) for n in sizes_n]
        scales = [empty(n, size_k // group, dtype=scale or kind.scale_dtypes[0]) for n in sizes_n]
        zero_points = [empty(*own.shape, dtype=torch.uint8) for own in scales if zeros]
        whole = [empty(n, dtype=torch.float32) for n in sizes_n if kind.has_global_scale]
        x, spec = empty(tokens, size_k, dtype=dtype), PackedLinearSpec(dtype, stored, gate)
        run_packed_linear(spec, target, x, None, weights, scales, zero_points, [], whole)

    qkv, mlp, half = ((5120, 1024, 1024), 5120), ((17408, 17408), 5120), torch.float16
    return {
        "vector: int4": partial(run, 1, *qkv),
        "vector: int4 gate": partial(run, 1, *mlp, zeros=True, gate=ActAndMul()),
        "vector: int4 down": partial(run, 1, (5120,), 17408, group=32, dtype=half, scale=half),
        "linear: int4": partial(run, 32, *qkv),
        "linear: int4 gate": partial(run, 32, *mlp, zeros=True, scale=half, gate=ActAndMul()),
        "linear: int4, fp16": partial(run, 8, *qkv, zeros=True, dtype=half, scale=half),
        "linear: int4 gate, four tokens": partial(run, 4, *mlp, zeros=True, gate=ActAndMul()),
        "linear: int4, many tokens": partial(run, 256, *mlp, gate=ActAndMul()),
        "linear: int8": partial(run, 1, *qkv, "int8"),
        "linear: weights in e4m3": partial(run, 128, *qkv, "fp8", 5120),
        "linear: nvfp4": partial(run, 64, *qkv, "nvfp4", 16),
        "linear: mxfp4": partial(run, 1, (2880,), 2880, "mxfp4", 32),
        "dequantize: int4": partial(run, 2049, (64, 32), 256),
    }


def rope_launches(target, fp8):
    def launch(spec, width, table_width, *cache):
        q, k, table = empty(2, 40, 1, width), empty(2, 8, 1, width), empty(2, 1, 1, table_width)
        weight = spec.norm and empty(width)
        return partial(run_rope, spec, target, q, k, weight, weight, table, table, *cache)

    spec, write = RopeCacheSpec(Norm(1e-6, 0.0, BF16)), (empty(2, 8, 1, 128), empty(1, dtype=torch.int64))
    return {
        "rope: norm and cache": launch(spec, 128, 128, *write, *caches(2, 64, 128, BF16)),
        "rope: norm and FP8 cache": launch(spec, 128, 128, *write, *caches(2, 64, 128, fp8)),
        "rope: alone": launch(RopeSpec(), 96, 48),
    }


def attention_launches(target):
    def launch(batch, tokens, length, width=128, sinks=None, **options):
        q, cache = empty(batch, 40, tokens, width), empty(batch, 8, length, width)
        mask = None if options.get("causal") else empty(batch, 1, tokens, length, dtype=torch.bool)
        return partial(run_attention, AttentionSpec(0.1, **options), target, q, cache, cache, mask, sinks)

    def latent(heads):
        given = [empty(1, *sizes, width) for sizes in ((heads, 1), (1, 1024)) for width in (512, 64)]
        return partial(
            run_latent_attention,
            LatentAttentionSpec(0.1),
            target,
            *given,
            empty(1, 1, 1, 1024, dtype=torch.bool),
        )

    def paged(tokens, sequences, width=128, sinks=None, **options):
        spec, starts = PagedAttentionSpec(0.1, **options), empty(sequences + 1, dtype=torch.int32)
        new, cache = [empty(1, heads, tokens, width) for heads in (40, 8, 8)], empty(4096, 8, width)
        pages = empty(sequences, 8, dtype=torch.int32) if spec.page > 1 else empty(4096, dtype=torch.int64)
        return partial(run_paged_attention, spec, target, *new, cache, cache, starts, starts, pages, sinks)

    return {
        "attention: paged decode": paged(64, 64, page=256, one_token=True),
        "attention: paged, one sequence": paged(1, 1, page=256, one_token=True),
        "attention: paged prefill": paged(1088, 64, page=256),
        "attention: paged by key": paged(1088, 64),
        "attention: paged, small pages": paged(1088, 64, page=8),
        "attention: paged, heads of 256": paged(1088, 64, 256, page=256),
        "attention: paged window": paged(1088, 64, 64, empty(40), window=128),
        "attention: one sequence": launch(1, 1, 1024),
        "attention: many sequences": launch(64, 1, 1024),
        "attention: split": launch(1, 1, 8192, 256, softcap=50.0),
        **{
            f"attention: heads of {width}, {tokens} tokens": launch(1, tokens, 1024, width)
            for width in (256, 512)
            for tokens in (1, 500)
        },
        **{f"attention: latent, {heads} heads": latent(heads) for heads in (20, 128)},
        "attention: a draft": launch(1, 8, 1024),
        "attention: a draft, long": launch(1, 8, 8192),
        "attention: many drafts": launch(64, 8, 1024, 64),
        "attention: heads of 256, a draft": launch(1, 8, 1024, 256),
        "attention: heads of 512, a draft": launch(1, 8, 1024, 512),
        "attention: padded prefill": launch(2, 500, 1024),
        "attention: causal with sinks": launch(1, 2048, 2048, 64, empty(40), causal=True),
    }


def recurrent_launches(target):
    make = Examples(torch.device("cpu"), torch.float8_e4m3fn, full=True)
    calls = {
        name: (op, build())
        for op in (CAUSAL_CONV, RECURRENCE, GATED_NORM)
        for name, build in op.examples(make).items()
    }
    return {
        f"recurrent: {name}": partial(op.launch, spec, target, *given)
        for name, (op, (spec, given)) in calls.items()
    }


def decode_launches(target, fp8):
    def attend(batch, length, dtype=BF16, heads=16, width=128):
        spec = RopeAttentionSpec(RopeCacheSpec(Norm(1e-6, 0.0, BF16)), AttentionSpec(0.1))
        q, k, table = (empty(batch, count, 1, width) for count in (heads, 8, 1))
        new = (q, k, empty(width), empty(width), table, table, k, empty(1, dtype=torch.int64))
        mask = empty(batch, 1, 1, length, dtype=torch.bool)
        return partial(
            run_rope_attention, spec, target, *new, mask, None, *caches(batch, length, width, dtype)
        )

    def attend_in_fp8(tokens):
        *scales, k, v = caches(1, 1024, 128, fp8)
        q, mask = empty(1, 40, tokens, 128), empty(1, 1, tokens, 1024, dtype=torch.bool)
        return partial(run_attention, AttentionSpec(0.1), target, q, k, v, mask, None, *scales)

    def sample(vocabulary, draws):
        given = [empty(2, vocabulary, dtype=dtype) for dtype in (BF16, torch.float32, torch.bool)]
        operands = (given[0], given[1] if draws else None, given[2], empty(5, dtype=torch.float32))
        return partial(run_sample, SampleSpec(), target, *operands)

    norm, x = Norm(1e-6, 0.0, BF16, BF16, BF16), empty(1, 1024)
    gated = NormLinearSpec(RowSpec(BF16, norm), LinearSpec(BF16, gate=ActAndMul()))
    return {
        "vector: norm and gate": partial(
            run_norm_linear, gated, target, x, x, x[0], [empty(3072, 1024)] * 2, []
        ),
        "attention: with rope": attend(1, 1024),
        "attention: with rope, narrow": attend(1, 1024, heads=64, width=64),
        "attention: with rope, long": attend(1, 32768),
        "attention: with rope, FP8 cache": attend(1, 1024, fp8),
        "attention: with rope, FP8 cache, many sequences": attend(32, 2048, fp8, 40),
        "attention: with rope, many long sequences": attend(32, 2048, heads=40),
        "attention: with rope, FP8 cache, narrow": attend(1, 1024, fp8, width=64),
        "attention: a draft, FP8 cache": attend_in_fp8(8),
        "attention: padded prefill, FP8 cache": attend_in_fp8(500),
        "sample": sample(151936, draws=True),
        "sample: odd vocabulary": sample(50257, draws=True),
        "sample: greedy": sample(151936, draws=False),
    }


def expert_launches(target, fp8):
    def launch(*args, **options):  # allocates when it runs: all these weights together take gigabytes
        return partial(run, *args, **options)

    def run(
        tokens, stored="float", dtype=BF16, scale=None, k=8, hidden=2048, inner=768, bias=False, shuffle=0
    ):
        def projection(rows, size_k):
            scale_dtype = {"w8a8": torch.float32}.get(stored, FORMATS[stored].scale_dtypes[0])
            scales = scale and empty(64, *scale(rows, size_k), dtype=scale_dtype)
            zeros = empty(*scales.shape, dtype=dtype) if stored == "int4" else None
            weight = empty(64, rows, size_k // FORMATS[stored].packing, dtype=dtype)
            whole = empty(64, rows, dtype=torch.float32) if stored == "nvfp4" else None
            return weight, scales, zeros, empty(64, rows) if bias else None, whole

        routing = empty(tokens, k), empty(tokens, k, dtype=torch.int64), empty(128, dtype=torch.int32)
        weights = *projection(2 * inner, hidden), *projection(hidden, inner)
        operands = (empty(tokens, hidden), None, *routing, None, *weights)
        run_moe(MoeSpec(BF16, ActAndMul(), stored, shuffle=shuffle), target, *operands)

    def slots():
        routing = empty(32, 8), empty(32, 8, dtype=torch.int64), empty(256, dtype=torch.int32)
        weights = QuantWeight(empty(128, 1, 1))
        distinct_slots(target, MoeOperands(empty(32, 1), None, *routing, None, weights, weights))

    def groups(size):
        return lambda rows, size_k: (rows, size_k // size)

    odd = {"k": 4, "hidden": 2880, "inner": 2880, "bias": True}
    return {
        "route: softmax": partial(run_route, RouteSpec(8, renormalize=True), target, empty(4, 128), None),
        "route: groups": partial(
            run_route, RouteSpec(8, BF16, "sigmoid", True, 8, 4), target, empty(4, 256), empty(256)
        ),
        "slots": partial(slots),
        "vector: experts": launch(1),
        "vector: odd experts": launch(1, **odd),
        "experts: few tokens": launch(32),
        "experts: prefill": launch(1024),
        "experts: long prefill": launch(4096),
        "vector: FP8 experts": launch(1, "w8a8", fp8, lambda rows, _: (rows, 1)),
        "experts: FP8 blocks": launch(1024, "w8a8", fp8, lambda rows, size_k: (rows // 128, size_k // 128)),
        "experts: wide": launch(4096, hidden=4096, inner=2048, bias=True),
        "experts: FP8, few tokens": launch(32, "w8a8", fp8, lambda rows, _: (rows, 1)),
        "experts: mxfp4 prefill": launch(1024, "mxfp4", torch.uint8, groups(32), **odd),
        "experts: mxfp4, long prefill": launch(16384, "mxfp4", torch.uint8, groups(32), k=4, inner=2048),
        "experts: shuffled": launch(32, shuffle=8),
        "experts: int8": launch(32, "w8a8", torch.int8, lambda *_: (1, 1)),
        "experts: int4": launch(32, "int4", torch.uint8, groups(128)),
        "experts: int4, busy": launch(128, "int4", torch.uint8, groups(128)),
        "experts: mxfp4": launch(32, "mxfp4", torch.uint8, groups(32), **odd),
        "experts: nvfp4": launch(256, "nvfp4", torch.uint8, groups(16)),
        "experts: weights in int8": launch(32, "int8", torch.uint8, groups(128)),
        "vector: int4 experts": launch(1, "int4", torch.uint8, groups(128)),
        "vector: one int8 expert": launch(1, "int8", torch.uint8, groups(128), k=1),
        "vector: mxfp4 experts": launch(1, "mxfp4", torch.uint8, groups(32), **odd),
    }


def long_prefills(target, tokens):
    """A launch of each op that a prompt passes through, on tensors without memory."""

    def blank(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, norm = blank(tokens, 2048), Norm(1e-6, 0.0, BF16, BF16, BF16)
    q, k, table = (blank(1, heads, tokens, 512) for heads in (128, 1, 1))
    mask, starts = blank(1, 1, tokens, tokens, dtype=torch.bool), blank(2, dtype=torch.int32)
    packed = [blank(2**18, 1024, dtype=torch.uint8)], [blank(2**18, 16)], [], [], []
    routing = blank(tokens, 8), blank(tokens, 8, dtype=torch.int64), None, None
    experts = blank(128, 1536, 2048), *[None] * 4, blank(128, 2048, 768), *[None] * 4
    pool, pages = blank(tokens, 1, 256), blank(1, tokens // 256, dtype=torch.int32)
    paged = (*(heads[..., :256] for heads in (q, k, k)), pool, pool, starts, starts, pages, None)
    calls = {
        "row": (run_row, RowSpec(BF16, norm), x, x, x[0], None, None),
        "linear": (run_linear, LinearSpec(BF16), x, None, [blank(2048, 2048)], [], []),
        "packed": (run_packed_linear, PackedLinearSpec(BF16, "int4"), x, None, *packed),
        "rope": (run_rope, RopeSpec(), q, k, None, None, table, table),
        "causal": (run_attention, AttentionSpec(0.1, True), q, k, k, None, None),
        "masked": (run_attention, AttentionSpec(0.1), q, k, k, mask, None),
        "paged": (run_paged_attention, PagedAttentionSpec(0.1, page=256), *paged),
        "route": (run_route, RouteSpec(8), blank(tokens, 128), None),
        "experts": (run_moe, MoeSpec(BF16, ActAndMul()), x, None, *routing, *experts),
    }
    for name, launch in recurrent_launches(target).items():
        spec, _, first, *others = launch.args
        if "prefill" in name:
            longer = partial(with_tokens, first.shape[1], tokens)
            calls[name] = (launch.func, spec, *map(longer, (first, *others)))
    return {name: partial(run, spec, target, *given) for name, (run, spec, *given) in calls.items()}


def with_tokens(before, after, tensor):
    if tensor is None:
        return None
    sizes = [after if (dim, size) == (1, before) else size for dim, size in enumerate(tensor.shape)]
    return tensor.new_empty(sizes, device="meta")


def uses_fp8(launch):
    specs = [getattr(item, "row", item) for item in launch.args]
    items = [*tree_leaves(launch.args), *(getattr(spec, "quant", None) for spec in specs)]
    return any(
        "float8" in str(getattr(item, "dtype", item if isinstance(item, torch.dtype) else ""))
        for item in items
    )


def launches(target):
    """A GPU without FP8 gets only the launches that have none."""
    fp8 = getattr(torch, target.fp8_dtype or "float8_e4m3fn")
    every = (
        row_launches(target, fp8)
        | all_reduce_launches(target, fp8)
        | linear_launches(target, fp8)
        | packed_launches(target)
        | rope_launches(target, fp8)
        | attention_launches(target)
        | decode_launches(target, fp8)
        | expert_launches(target, fp8)
        | recurrent_launches(target)
    )
    return {name: launch for name, launch in every.items() if target.fp8_dtype or not uses_fp8(launch)}
