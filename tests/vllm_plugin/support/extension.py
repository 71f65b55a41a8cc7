"""Plain torch in place of the C++ ops that vLLM calls, for an installation that was built without them."""

import torch
import torch.nn.functional as F

from tests.vllm_plugin.support.runner import BOOKKEEPING

_LIBRARY = torch.library.Library("_C", "FRAGMENT")
# vLLM's pass manager looks these up by name, and nothing here calls them.
_ONLY_NAMED = (
    "rotary_embedding",
    "rms_norm",
    "fused_add_rms_norm",
    "rms_norm_static_fp8_quant",
    "fused_add_rms_norm_static_fp8_quant",
    "rms_norm_dynamic_per_token_quant",
    "silu_and_mul_quant",
    "fused_qk_norm_rope",
)


def is_built():
    from vllm.platforms import current_platform

    current_platform.import_kernels()
    return hasattr(torch.ops._C, "init_shm_manager")


def _slots(starts, positions, block_table, slots, block_size):
    requests = torch.repeat_interleave(starts.diff().long())
    own = positions[: len(requests)]
    slots[: len(requests)] = block_table[requests, own // block_size] * block_size + own % block_size


def _store(key, value, keys, values, slots, *_):
    count, size = len(key), keys.shape[2]
    keys[slots[:count] // size, :, slots[:count] % size] = key
    values[slots[:count] // size, :, slots[:count] % size] = value


def _attend(query, keys, values, out, starts, lengths, scale, causal, slopes, window, block_table, *_):
    assert causal and slopes is None and window == -1
    for first, end, length, blocks in zip(starts[:-1], starts[1:], lengths, block_table, strict=False):
        used = blocks[: -(-length // keys.shape[2])]
        k, v = (cache[used].transpose(0, 1).flatten(1, 2)[:, :length].float() for cache in (keys, values))
        q = query[first:end].transpose(0, 1).float()
        visible = torch.ones(end - first, length, dtype=torch.bool).tril(length - (end - first))
        heads = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        out[first:end] = heads.transpose(0, 1)


def _native_quantizer(**options):
    """vLLM's own plain form of the same quantizer."""
    from vllm.model_executor.layers.quantization.input_quant_fp8 import GroupShape, QuantFP8

    layer = object.__new__(QuantFP8)
    vars(layer).update(num_token_padding=None, use_ue8m0=False, column_major_scales=False, static=False)
    vars(layer).update(options, group_shape=GroupShape(*options["group_shape"]))
    vars(layer).update(is_group_quant=layer.group_shape.is_per_group(), group_size=layer.group_shape.col)
    return layer.forward_native


def _fill(targets, results):
    for target, result in zip(targets, results, strict=False):
        target.copy_(result.view(target.shape))


def _static(out, x, scale, group_shape=None):
    _fill([out], _native_quantizer(static=True, group_shape=(-1, -1))(x, scale))


def _per_tensor(out, x, scale):
    _fill([out, scale], _native_quantizer(group_shape=(-1, -1))(x))


def _per_token(out, x, scales, bound):
    _fill([out, scales], _native_quantizer(group_shape=(1, -1))(x, None, bound))


def _per_group(x, out, scales, size, floor, low, high, powers_of_two, *_):
    _fill([out, scales], _native_quantizer(group_shape=(1, size), use_ue8m0=powers_of_two)(x))


def _silu_and_mul(out, x):
    from vllm.model_executor.layers.activation import SiluAndMul

    out.copy_(SiluAndMul.forward_native(x))


def _scaled_mm(out, a, b, a_scales, b_scales, bias):
    def scaled(codes, scales):
        scales = scales.view(1, 1) if scales.numel() == 1 else scales
        for dim in (0, 1):
            scales = scales.repeat_interleave(codes.shape[dim] // scales.shape[dim], dim)
        return codes.float() * scales

    out.copy_(scaled(a, a_scales) @ scaled(b, b_scales) + (0 if bias is None else bias))


# What a GPU build's graphs hold, with its schemas.
_IN_GRAPHS = {
    "silu_and_mul(Tensor! result, Tensor input)": _silu_and_mul,
    "cutlass_scaled_mm(Tensor! out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, Tensor? bias)": (
        _scaled_mm
    ),
    "static_scaled_fp8_quant(Tensor! result, Tensor input, Tensor scale, int[]? group_shape=None)": _static,
    "dynamic_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale)": _per_tensor,
    "dynamic_per_token_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale, Tensor? scale_ub)": (
        _per_token
    ),
    "per_token_group_fp8_quant(Tensor input, Tensor! output_q, Tensor! output_s, int group_size, float eps, "
    "float fp8_min, float fp8_max, bool scale_ue8m0, bool transposed, bool aligned)": _per_group,
}
# What the engine calls outside its graphs.
_EAGER = {
    "init_cpu_memory_env": lambda nodes: None,
    "get_scheduler_metadata": lambda *_: None,
    "compute_slot_mapping_kernel_impl": _slots,
    "cpu_attn_reshape_and_cache": _store,
    "cpu_attention_with_kv_cache": _attend,
    "greedy_argmax": lambda logits: logits.argmax(-1),
    "prepack_moe_weight": lambda weight, out, isa: out.copy_(weight),
    "fused_gumbel_argmax": lambda logits, seeds: logits.softmax(-1).multinomial(1)[:, 0],
}


def stand_in():
    if not hasattr(torch.ops._C, "rotary_embedding"):
        for name in _ONLY_NAMED:
            _LIBRARY.define(f"{name}() -> ()")
        for schema, function in _IN_GRAPHS.items():
            _LIBRARY.define(f"{schema} -> ()")
            _LIBRARY.impl(schema.partition("(")[0], function, "CPU")
        for name, function in (_EAGER | BOOKKEEPING).items():
            setattr(torch.ops._C, name, function)
    elif not hasattr(torch.ops._C, "fused_qk_norm_rope"):  # a CPU build lacks some of those names
        for name in _ONLY_NAMED:
            if not hasattr(torch.ops._C, name):
                _LIBRARY.define(f"{name}() -> ()")
