"""The stand-in's norms and gates."""

import torch
import torch.nn.functional as F

FP8 = None  # the GPU's type, which the stand-in sets
MOST_OFFSET = 2**31


def normalized(x, weight, epsilon, residual=None, gemma=False):
    """The norm and the sum, in fp32."""
    assert x.dim() == 2 and len(x) > 0, "an empty grid"
    assert weight.shape == x.shape[1:] and weight.is_contiguous()
    assert residual is None or residual.shape == x.shape
    assert type(epsilon) is float
    total = x.float() if residual is None else x.float() + residual.float()
    return total * torch.rsqrt(total.square().mean(1, keepdim=True) + epsilon) * (
        weight.float() + gemma
    ), total


def cast(scaled, dtype):
    assert dtype == FP8, "not this GPU's FP8 type"
    return scaled.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def quantized(values, size, dtype):
    groups = values.float().unflatten(1, (-1, size))
    scales = groups.abs().amax(2, keepdim=True).clamp_min(1e-10) / torch.finfo(dtype).max
    return cast(groups * scales.reciprocal(), dtype).flatten(1), scales[:, :, 0]


def _in_hip(x, *alike, filled=()):
    """The kernels reinterpret every buffer as the input's dtype, and move whole words of a row."""
    assert x.dtype in (torch.float16, torch.bfloat16) and x.shape[-1] % 4 == 0
    assert all(tensor.dtype == x.dtype for tensor in alike)
    assert all(tensor.stride(-1) == 1 for tensor in (x, *alike))
    assert all(tensor.is_contiguous() and len(tensor) == len(x) for tensor in filled)
    assert x.shape[-1] <= 8192 or all(tensor.is_contiguous() for tensor in alike)


def _in_triton(*tensors):
    assert all(t is None or (t.dim() == 2 and 0 < len(t) * t.stride(0) < MOST_OFFSET) for t in tensors)


def rms_norm(input, weight, epsilon, use_model_sensitive_rmsnorm=0):
    _in_hip(input, weight)
    assert not use_model_sensitive_rmsnorm
    return torch.empty_like(input).copy_(normalized(input, weight, epsilon)[0])


def rmsnorm2d_fwd_with_add(
    out, input, residual_in, residual_out, weight, epsilon, gemma_norm=False, use_model_sensitive_rmsnorm=0
):
    _in_hip(input, out, residual_in, residual_out, weight, filled=(out, residual_out))
    assert type(gemma_norm) is bool and not use_model_sensitive_rmsnorm
    values, total = normalized(input, weight, epsilon, residual_in, gemma_norm)
    out.copy_(values)
    residual_out.copy_(total)


def _per_token(out, yscale, values, *options):
    assert not any(options), "only the per-token form is modeled"
    assert values.shape[1] <= 8192 and yscale.dtype == torch.float32 and yscale.numel() == len(values)
    codes, scales = quantized(values, values.shape[1], out.dtype)
    out.copy_(codes)
    yscale.view(-1, 1).copy_(scales)


def rmsnorm2d_fwd_with_dynamicquant(
    out, input, yscale, weight, epsilon, use_model_sensitive_rmsnorm=0, group_size=0, shuffle_scale=False
):
    _in_hip(input, weight, filled=(out, yscale))
    values, _ = normalized(input, weight, epsilon)
    _per_token(out, yscale, values, use_model_sensitive_rmsnorm, group_size, shuffle_scale)


def rmsnorm2d_fwd_with_add_dynamicquant(
    out, input, residual_in, residual_out, yscale, weight, epsilon,
    use_model_sensitive_rmsnorm=0, group_size=0, shuffle_scale=False,
):  # fmt: skip
    _in_hip(input, residual_in, residual_out, weight, filled=(out, residual_out, yscale))
    values, total = normalized(input, weight, epsilon, residual_in)
    _per_token(out, yscale, values, use_model_sensitive_rmsnorm, group_size, shuffle_scale)
    residual_out.copy_(total)


def fused_add_rmsnorm_pad(x, weight, epsilon, res=None, x_pad_to_multiple=0):
    _in_triton(x, res)
    assert res is not None, "the kernel tells the compiler that the residual's strides are positive"
    values, total = normalized(x, weight, epsilon, res)
    out = F.pad(values, (0, -x.shape[1] % (x_pad_to_multiple or 1))).to(x.dtype)
    return out, total.to(res.dtype)


def _others(x, values, total, residual, unquantized):
    return values.to(x.dtype) if unquantized else None, None, None if residual is None else total.to(x.dtype)


def fused_rms_fp8_per_tensor_static_quant(
    inp1, inp1_weight, inp1_epsilon, inp1_scale, inp2=None, inp2_weight=None, inp2_epsilon=None,
    dtype_quant=None, res1=None, output_unquantized_inp1=False, rmsnorm_convert_to_inp1_type=False,
):  # fmt: skip
    _in_triton(inp1, res1)
    assert inp2 is inp2_weight is inp2_epsilon is None and inp1_scale.numel() == 1
    values, total = normalized(inp1, inp1_weight, inp1_epsilon, res1)
    source = values.to(inp1.dtype).float() if rmsnorm_convert_to_inp1_type else values
    codes = cast(source * inp1_scale.float().reshape(()).reciprocal(), dtype_quant)
    return codes, *_others(inp1, values, total, res1, output_unquantized_inp1)


def fused_rms_fp8_group_quant(
    inp1, inp1_weight, inp1_epsilon, inp2=None, inp2_weight=None, inp2_epsilon=None, group_size=128,
    dtype_quant=None, res1=None, output_unquantized_inp1=False,
    transpose_scale=False, is_x_scale_strided=False,
):  # fmt: skip
    _in_triton(inp1, res1)
    assert inp2 is inp2_weight is inp2_epsilon is None and group_size.bit_count() == 1
    values, total = normalized(inp1, inp1_weight, inp1_epsilon, res1)
    codes, scales = quantized(values, group_size, dtype_quant)
    if transpose_scale:
        stored = scales.T.contiguous()
        scales = stored.T if is_x_scale_strided else stored.view(scales.shape)
    return (codes, scales), *_others(inp1, values, total, res1, output_unquantized_inp1)


def gated(both, activation):
    gate, up = both.float().unflatten(1, (2, -1)).unbind(1)
    functions = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
    return functions[activation](gate) * up


def fused_silu_mul_fp8_per_tensor_static_quant(
    inp, inp_scale, dtype_quant=None, silu_convert_to_inp_type=False
):
    _in_triton(inp)
    values = gated(inp, "silu").to(inp.dtype if silu_convert_to_inp_type else torch.float32)
    return cast(values.float() * inp_scale.float().reshape(()).reciprocal(), dtype_quant)


def act_mul_and_fp8_group_quant(x, activation, group_size, dtype_quant=None):
    _in_triton(x)
    assert group_size.bit_count() == 1
    return quantized(gated(x, activation), group_size, dtype_quant)
