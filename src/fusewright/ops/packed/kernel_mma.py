"""4-bit weights by four or eight tokens, from global memory into the registers of NVIDIA's `mma.sync`.

Every tensor here has one element for each thread. A thread reads a run of 32 weights from each of its rows,
and the same columns of its token: the instruction is free in its order along K. Warps divide K. The first
weights arrive while the last kernel drains.

The cache lines that a warp touches bound the speed. So four tokens fill the instruction's eight columns with
two words each, and eight tokens may come from `fragments_kernel`.
"""

import triton
import triton.language as tl

from fusewright.ops.kernel import await_inputs
from fusewright.ops.packed.kernel_unpack import SUM_LIFT, factors_of, four, unpacking_ptx

_WEIGHTS = tl.constexpr("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {$0, $1, $2, $3}, [$4];")
_INPUTS = tl.constexpr("ld.global.v4.u32 {$0, $1, $2, $3}, [$4];")
# Eight inputs, paired as the nibbles of a word are unpacked.
_PAIRED = tl.constexpr(
    "{ .reg .b32 a, b, c, d; mov.b32 a, $4; mov.b32 b, $5; mov.b32 c, $6; mov.b32 d, $7;"
    "prmt.b32 $0, a, c, 0x5410; prmt.b32 $1, a, c, 0x7632;"
    "prmt.b32 $2, b, d, 0x5410; prmt.b32 $3, b, d, 0x7632; }"
)


@triton.constexpr_function
def _mma_ptx(is_bf16):
    kind, registers = "bf16" if is_bf16 else "f16", "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}"
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {registers}, {{$10, $11, $12, $13}};"


@triton.jit
def thread_row(CONFIG: tl.constexpr):
    """Which of every eight rows a thread reads. Its token is that, modulo `CONFIG.tokens`."""
    return tl.arange(0, 32 * CONFIG.warps) // 4 % 8


@triton.jit(do_not_specialize=["token_count"])
def fragments_kernel(x, out, token_count, x_stride, SIZE_K: tl.constexpr, OVERLAP: tl.constexpr):
    """128 columns of eight tokens, in the order in which a warp reads them."""
    items = tl.arange(0, 1024)
    columns = tl.program_id(0) * 128 + items // 8 % 4 * 32 + items // 256 * 8 + items % 8
    tokens = tl.minimum(items // 32 % 8, token_count - 1).to(tl.int64)
    await_inputs(OVERLAP, IS_BRIEF=True)
    tl.store(
        out + tl.program_id(0) * 1024 + items, tl.load(x + tokens * x_stride + columns, columns < SIZE_K)
    )


@triton.jit
def _read(CODE: tl.constexpr, pointers):
    return tl.inline_asm_elementwise(
        CODE, "=r,=r,=r,=r,l", [pointers.to(tl.int64)], four(tl.uint32), False, 1
    )


@triton.jit
def _run(step, W: tl.constexpr, CONFIG: tl.constexpr):
    """The thread's run, and whether it exists. If not, it reads the last one again, with a scale of zero."""
    threads = tl.arange(0, 32 * CONFIG.warps)
    run, exists = step * 4 * CONFIG.warps + threads // 32 * 4 + threads % 4, True
    if W.size_k % (128 * CONFIG.warps) != 0:
        run, exists = tl.minimum(run, W.size_k // 32 - 1), run < W.size_k // 32
    return run.to(tl.uint32), exists


@triton.jit
def _fetch_rows(rows, step, W: tl.constexpr, CONFIG: tl.constexpr):
    """For each row, four words, and the scale and zero point of each group in them."""
    run, exists = _run(step, W, CONFIG)
    fetched = ()
    for row in tl.static_range(len(rows)):
        words, groups = _read(_WEIGHTS, rows[row][0] + run * 16), ()
        for half in tl.static_range(2 if W.group == 16 else 1):
            group = 2 * run + half if W.group == 16 else run // (W.group // 32)
            own = (tl.load(rows[row][1] + group, exists, other=0),)
            groups = groups + (own if len(rows[row]) == 2 else own + (tl.load(rows[row][2] + group),),)
        fetched = fetched + ((words, groups),)
    return fetched


@triton.jit
def _fetch_inputs(x, step, W: tl.constexpr, CONFIG: tl.constexpr):
    """As early as their weights: loads return in order, so a later one would wait for the next stage's."""
    run, inputs = _run(step, W, CONFIG)[0], ()
    if W.permuted:
        x += run // 4 * 1024 + thread_row(CONFIG) * 32 + run % 4 * 8
    else:
        x += run * 32 + thread_row(CONFIG) // CONFIG.tokens * 8
    for word in tl.static_range(0, 4, 8 // CONFIG.tokens):
        inputs = inputs + (_read(_INPUTS, x + word * (256 if W.permuted else 8)),)
    return inputs


@triton.jit
def _unpacked(fetched, DTYPE: tl.constexpr, W: tl.constexpr):
    """The 16 pairs of a run."""
    words, groups, pairs = fetched[0], fetched[1], ()
    for half in tl.static_range(len(groups)):
        scale = groups[half][0]
        zero = tl.full(scale.shape, W.default_zero, tl.float32) if len(groups[0]) == 1 else groups[half][1]
        factors, doubled = factors_of(scale, zero.to(tl.float32), DTYPE, W), ()
        for index in tl.static_range(len(factors)):
            doubled = doubled + (factors[index].to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001,)
        for word in tl.static_range(half * 2, half * 2 + 4 // len(groups)):
            pairs = pairs + tl.inline_asm_elementwise(
                unpacking_ptx(W.format, tl.bfloat16 == DTYPE, len(factors) == 3),
                "=r,=r,=r,=r,r" + ",r" * len(factors), (words[word],) + doubled, four(tl.uint32), True, 1,
            )  # fmt: skip
    return pairs


@triton.jit
def _add_word(sums, upper, lower, inputs, WORD: tl.constexpr, DTYPE: tl.constexpr):
    CODE: tl.constexpr = _mma_ptx(tl.bfloat16 == DTYPE)
    SLOTS: tl.constexpr = "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"
    x = tl.inline_asm_elementwise(_PAIRED, "=r,=r,=r,=r,r,r,r,r", inputs, four(tl.uint32), True, 1)
    for at in tl.static_range(4 * WORD, 4 * WORD + 4, 2):
        operands = (upper[at], lower[at], upper[at + 1], lower[at + 1], x[at % 4], x[at % 4 + 1]) + sums
        sums = tl.inline_asm_elementwise(CODE, SLOTS, operands, four(tl.float32), False, 1)
    return sums


@triton.jit
def _add_step(sums, fetched, inputs, DTYPE: tl.constexpr, W: tl.constexpr):
    """With four tokens, even and odd words have sums of their own, and each is right in half its columns."""
    SHARES: tl.constexpr = 4 // len(inputs)
    added = ()
    for tile in tl.static_range(len(fetched) // 2):
        upper, lower = _unpacked(fetched[2 * tile], DTYPE, W), _unpacked(fetched[2 * tile + 1], DTYPE, W)
        for share in tl.static_range(SHARES):
            own = sums[len(added)]
            for read in tl.static_range(len(inputs)):
                own = _add_word(own, upper, lower, inputs[read], read * SHARES + share, DTYPE)
            added = added + (own,)
    return added


@triton.jit
def _gathered(sums, ROWS: tl.constexpr, CONFIG: tl.constexpr):
    """The sums of all warps as one `[ROWS, tokens]` tile."""
    SHARES: tl.constexpr = 8 // CONFIG.tokens
    is_first, parts = tl.arange(0, 32 * CONFIG.warps) % 4 < 2, ()
    for index in tl.static_range(0, len(sums), SHARES):
        own = ()
        for item in tl.static_range(4):
            own = own + (tl.where(is_first, sums[index][item], sums[index + SHARES - 1][item]),)
        parts = parts + (tl.join(tl.join(own[0], own[2]), tl.join(own[1], own[3])),)
    for _ in tl.static_range((len(sums) // SHARES).bit_length() - 1):
        joined = ()
        for index in tl.static_range(len(parts) // 2):
            joined = joined + (tl.join(parts[index], parts[index + len(parts) // 2]),)
        parts = joined
    SHAPE: tl.constexpr = (CONFIG.warps, 8, SHARES, 4 // SHARES, 2, 2, ROWS // 16)
    total = tl.sum(tl.sum(tl.reshape(parts[0], SHAPE), 2), 0)
    return tl.reshape(tl.permute(total, (4, 2, 0, 1, 3)), (ROWS, CONFIG.tokens))


@triton.jit
def mma_product(x, rows, AWAITS: tl.constexpr, W: tl.constexpr, CONFIG: tl.constexpr):
    """`[rows, tokens]` sums. `x` starts the thread's token, or the fragments. With `AWAITS` it is not ready.

    For every eight rows, `rows` points to the weights, scales and perhaps zero points of `thread_row`.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    STEPS: tl.constexpr = (W.size_k + 128 * CONFIG.warps - 1) // (128 * CONFIG.warps)
    STAGES: tl.constexpr = min(CONFIG.stages, STEPS)
    LOOPED: tl.constexpr = (STEPS - STAGES) // STAGES * STAGES
    zero, sums, fetched, inputs = tl.zeros((32 * CONFIG.warps,), tl.float32), (), (), ()
    for _ in tl.static_range(len(rows) * 4 // CONFIG.tokens):
        sums = sums + ((zero, zero, zero, zero),)
    for stage in tl.static_range(STAGES):
        fetched = fetched + (_fetch_rows(rows, tl.full((), stage, tl.int32), W, CONFIG),)
    if AWAITS:
        await_inputs(CONFIG.overlap)
    for stage in tl.static_range(STAGES):
        inputs = inputs + (_fetch_inputs(x, tl.full((), stage, tl.int32), W, CONFIG),)
    if LOOPED > 0:  # each stage keeps its registers, since moving one would wait for its load
        for first in tl.range(0, LOOPED, STAGES, num_stages=1):
            coming, coming_inputs = (), ()
            for stage in tl.static_range(STAGES):
                sums = _add_step(sums, fetched[stage], inputs[stage], DTYPE, W)
                coming_inputs = coming_inputs + (_fetch_inputs(x, first + stage + STAGES, W, CONFIG),)
                coming = coming + (_fetch_rows(rows, first + stage + STAGES, W, CONFIG),)
            fetched, inputs = coming, coming_inputs
    for last in tl.static_range(STEPS - LOOPED):
        sums = _add_step(sums, fetched[last], inputs[last], DTYPE, W)
        if LOOPED + last + STAGES < STEPS:
            step = tl.full((), LOOPED + last + STAGES, tl.int32)
            inputs = inputs + (_fetch_inputs(x, step, W, CONFIG),)
            fetched = fetched + (_fetch_rows(rows, step, W, CONFIG),)
    total = _gathered(sums, 8 * len(rows), CONFIG)
    return total if W.format == "int4" else total * SUM_LIFT
