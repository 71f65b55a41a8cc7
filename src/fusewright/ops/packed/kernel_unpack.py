"""Multiplying by packed weights, for dense layers and experts alike. `W` comes from `weight_options`.

4-bit weights are read as 16-bit words. The nibbles at one place of each word form a plane, which a shift and
a mask unpack two at a time, in the registers where the tensor cores want them. `x` is permuted to match, so
the weights keep their checkpoint's order.
"""

import triton
import triton.language as tl

# An e2m1 value's bits, placed in a bf16, are 2^-126 of it. The scale and the sum each make up a part.
_SCALE_LIFT, SUM_LIFT = tl.constexpr(2.0**64), tl.constexpr(2.0**62)


@triton.constexpr_function
def unpacking_ptx(format, is_bf16, has_remainder):
    """From two words in $4, their scales in $5, offsets in $6 and what the scales lost in rounding in $7."""
    fma, one, magic = ("bf16x2", 0x3F803F80, 0x43004300) if is_bf16 else ("f16x2", 0x3C003C00, 0x64006400)
    code = f".reg .b32 t, u, one; mov.b32 one, {one};"
    for plane in range(4):
        if format == "int4":  # the nibble becomes the low mantissa bits of 128 or 1024
            code += f"shr.u32 t, $4, {4 * plane}; lop3.b32 t, t, 0x000F000F, {magic}, 0xEA;"
            code += f"fma.rn.{fma} t, t, one, $6;"
        else:  # one product moves the sign to bit 15, and the other bits to 6 and up
            code += f"shr.u32 t, $4, {plane // 2 * 8}; and.b32 t, t, {0x000F000F << plane % 2 * 4};"
            code += f"mul.lo.u32 t, t, {0x1040 >> plane % 2 * 4}; and.b32 t, t, 0x81C081C0;"
        code += "mov.b32 u, 0x80008000;" + f"fma.rn.{fma} u, t, $7, u;" * has_remainder
        code += f"fma.rn.{fma} ${plane}, t, $5, u;"
    return f"{{ {code} }}"


@triton.constexpr_function
def four(dtype):
    return [dtype] * 4


@triton.jit
def _from_bits(bits, SIGN: tl.constexpr, MANTISSA: tl.constexpr, BIAS: tl.constexpr):
    """A small float, by way of fp16's fields, since not every GPU converts it."""
    bits = bits.to(tl.uint16)
    half = (bits & (2**SIGN - 1)) << (10 - MANTISSA) | (bits & 2**SIGN) << (15 - SIGN)
    return half.to(tl.float16, bitcast=True).to(tl.float32) * 2.0 ** (15 - BIAS)


@triton.jit
def _decoded(stored, zero, W: tl.constexpr):
    if W.format == "fp8":
        values = _from_bits(stored, 7, 3, 7)
    elif W.format == "int4" or W.format == "int8":  # as low mantissa bits of 2^23, with no conversion
        values = ((stored.to(tl.uint32) ^ W.sign) | 0x4B000000).to(tl.float32, bitcast=True) - (
            2.0**23 + W.sign
        )
        values -= zero
    else:
        values = _from_bits(stored, 3, 1, 1)
    return values


@triton.jit
def _by_group(pointers, step, W: tl.constexpr, BLOCK_K: tl.constexpr):
    COUNT: tl.constexpr = max(BLOCK_K // W.group, 1) if W.groups > 1 else 1
    groups = (step * COUNT if COUNT > 1 else step * BLOCK_K // W.group) + tl.arange(0, COUNT)
    IS_WHOLE: tl.constexpr = W.size_k % BLOCK_K == 0
    return tl.load(pointers + groups) if IS_WHOLE else tl.load(pointers + groups, groups < W.groups, other=0)


@triton.jit
def _spread(tile, SIZE: tl.constexpr):
    """Each group's value for all its columns. A plain broadcast would cost the weights their layout."""
    wide = tl.broadcast_to(tl.expand_dims(tile, -1), tile.shape + [SIZE // tile.shape[-1]])
    return tl.reshape(wide, tile.shape[:-1] + [SIZE])


@triton.jit
def _scales(stored, W: tl.constexpr):
    if W.format == "mxfp4":
        scales = (stored.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    elif W.format == "nvfp4":
        scales = _from_bits(stored, 7, 3, 7)
    else:
        scales = stored.to(tl.float32)
    return scales


@triton.jit
def _zeros(zero, like, step, W: tl.constexpr, BLOCK_K: tl.constexpr):
    if zero is None:
        zeros = tl.full(like.shape, W.default_zero, tl.float32)
    else:
        zeros = _by_group(zero, step, W, BLOCK_K).to(tl.float32)
    return zeros


@triton.jit
def _row_items(pointers, step, COUNT: tl.constexpr, SIZE: tl.constexpr):
    items = step * COUNT + tl.arange(0, COUNT)
    return (
        tl.load(pointers + items) if SIZE % COUNT == 0 else tl.load(pointers + items, items < SIZE, other=0)
    )


@triton.jit
def dequantized(weight, scale, zero, step, W: tl.constexpr, BLOCK_K: tl.constexpr):
    """One step of the rows that the pointers start, in fp32 and in their own order."""
    stored = _row_items(weight, step, BLOCK_K // W.packing, W.size_k // W.packing)
    if W.packing == 2:
        stored = tl.interleave(stored & 15, stored >> 4)
    scales = _scales(_by_group(scale, step, W, BLOCK_K), W)
    zeros = _zeros(zero, scales, step, W, BLOCK_K)
    return _decoded(stored, _spread(zeros, BLOCK_K), W) * _spread(scales, BLOCK_K)


@triton.jit
def factors_of(stored_scales, zeros, DTYPE: tl.constexpr, W: tl.constexpr):
    """The operands of `unpacking_ptx` after the words."""
    scales = _scales(stored_scales, W)
    if W.format != "int4":
        factors = ((scales * _SCALE_LIFT).to(DTYPE),)
    else:
        offsets = (-(128.0 if tl.bfloat16 == DTYPE else 1024.0) - zeros).to(DTYPE)
        if stored_scales.dtype == DTYPE:
            factors = (stored_scales, offsets)
        else:
            factors = (scales.to(DTYPE), offsets, (scales - scales.to(DTYPE).to(tl.float32)).to(DTYPE))
    return factors


@triton.jit
def _planes(words, stored_scales, zeros, DTYPE: tl.constexpr, W: tl.constexpr):
    SIZE: tl.constexpr = words.shape[-1]
    if W.ptx:
        operands, factors = (words,), factors_of(stored_scales, zeros, DTYPE, W)
        for index in tl.static_range(len(factors)):
            operands = operands + (_spread(factors[index], SIZE),)
        CODE: tl.constexpr = unpacking_ptx(W.format, tl.bfloat16 == DTYPE, len(factors) == 3)
        SLOTS: tl.constexpr = "=r,=r,=r,=r" + ",r" * len(operands)
        planes = tl.inline_asm_elementwise(CODE, SLOTS, operands, four(DTYPE), True, 2)
    else:
        planes, scales = (), _scales(stored_scales, W)
        for plane in tl.static_range(4):
            values = _decoded(words >> 4 * plane & 15, _spread(zeros, SIZE), W) * _spread(scales, SIZE)
            planes = planes + (values.to(DTYPE),)
    return planes


@triton.jit
def split_four(tile):
    """Every fourth column, from each of the first four."""
    even, odd = tl.split(tl.reshape(tile, tile.shape[:-1] + [tile.shape[-1] // 4, 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def by_plane(tile):
    """Each 64 columns as four planes of 16, the K of one matrix instruction."""
    runs = tl.reshape(tile, (tile.shape[0], tile.numel // tile.shape[0] // 64, 16, 4))
    return tl.reshape(tl.permute(runs, (0, 1, 3, 2)), (tile.shape[0], tile.numel // tile.shape[0]))


@triton.jit
def unpermuted(columns):
    """The column that `by_plane` puts in each of these places."""
    return columns // 64 * 64 + columns % 16 * 4 + columns % 64 // 16


@triton.jit
def _dot(weights, x, total):
    x = tl.permute(x, (1, 0)) if len(x.shape) == 2 else tl.permute(x, (0, 2, 1))
    return tl.dot(weights, x, total, input_precision="ieee")


@triton.jit
def packed_product(x, live, weight, scale, zero, first, count, W: tl.constexpr, CONFIG: tl.constexpr):
    """`[rows, tokens]` sums over `count` steps, for pointers to the starts of `[rows, 1]` and `[tokens, 1]`.

    With one more dimension in front, each warp takes a product of its own, and `first` may differ by warp.
    """
    BLOCK_K: tl.constexpr = CONFIG.block_k
    total = tl.full(weight.shape[:-1] + [x.shape[-2]], 0.0, tl.float32)
    # Triton does not pipeline loads of bytes. Carrying them would send wgmma's operand through shared memory.
    AHEAD: tl.constexpr = W.byte_scales and len(total.shape) == 3
    LAST: tl.constexpr = (W.size_k - 1) // BLOCK_K
    coming = _by_group(scale, tl.minimum(first, LAST), W, BLOCK_K)
    for index in tl.range(0, count, num_stages=CONFIG.stages):
        step, offs_k = first + index, (first + index) * BLOCK_K + tl.arange(0, BLOCK_K)
        if len(total.shape) == 3:  # a warp's last steps may lie past the end
            step = tl.minimum(step, LAST)
        if live is None:
            values = _row_items(x, step, BLOCK_K, W.size_k)
        else:
            values = tl.load(
                x + offs_k,
                live & (offs_k < W.size_k) if W.size_k % BLOCK_K or len(total.shape) == 3 else live,
                other=0.0,
            )
        if W.planes:
            words = _row_items(weight.to(tl.pointer_type(tl.int16)), step, BLOCK_K // 4, W.size_k // 4)
            if AHEAD:
                scales, coming = coming, _by_group(scale, tl.minimum(step + 1, LAST), W, BLOCK_K)
            else:
                scales = _by_group(scale, step, W, BLOCK_K)
            planes = _planes(words, scales, _zeros(zero, scales, step, W, BLOCK_K), values.dtype, W)
            if len(total.shape) == 3:
                columns = split_four(values)
                for plane in tl.static_range(4):
                    total = _dot(planes[plane], columns[plane], total)
            else:
                joined = tl.join(tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3]))
                total = _dot(by_plane(joined), values if W.permuted else by_plane(values), total)
        else:
            total = _dot(dequantized(weight, scale, zero, step, W, BLOCK_K).to(values.dtype), values, total)
        if W.waits:  # any use of the sums makes Triton wait for them
            total = tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, False, 1)
    return total * SUM_LIFT if W.ptx and W.format != "int4" else total
