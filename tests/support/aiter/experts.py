"""The stand-in's `fused_moe`."""

from enum import Enum

import torch

from tests.support.aiter import rows

ActivationType = Enum("ActivationType", ["No", "Silu", "Gelu", "Swiglu", "Situv2"], start=-1)
QuantType = Enum(
    "QuantType", ["No", "per_Tensor", "per_Token", "per_1x32", "per_1x128", "per_128x128"], start=0
)


def _places(weight):
    """Where each element of one shuffled matrix lies: in tiles of 16 rows by 16 bytes."""
    (count, depth), lane = weight.shape[-2:], 16 // weight.itemsize
    assert count % 16 == 0 and depth % 32 == 0
    row, column = torch.arange(count)[:, None], torch.arange(depth)
    tile = row // 16 * (depth // lane) + column // lane
    return ((tile * 16 + row % 16) * lane + column % lane).to(weight.device)


def shuffle_weight(weight):
    shuffled = weight.new_empty(weight.shape, dtype=torch.float32)
    shuffled.flatten(1)[:, _places(weight)] = weight.float()
    return shuffled.to(weight.dtype)


def _values(weight, scale, quant_type):
    assert getattr(weight, "is_shuffled", False) and weight.is_contiguous()
    values, (experts, count, depth) = weight.float().flatten(1)[:, _places(weight)], weight.shape
    if quant_type is QuantType.No:
        assert scale is None
        return values
    assert weight.dtype == rows.FP8 and scale.dtype == torch.float32 and scale.is_contiguous()
    if quant_type is QuantType.per_1x128:
        assert scale.shape == (experts, count / 128, depth / 128)
        return values * scale.repeat_interleave(128, 1).repeat_interleave(128, 2)
    assert (
        scale.shape
        == {QuantType.per_Tensor: (experts, 1), QuantType.per_Token: (experts, count, 1)}[quant_type]
    )
    return values * scale.view(experts, -1, 1)


def _input(x, scale, quant_type):
    assert (scale is not None) == (quant_type is QuantType.per_Tensor), "only static per-tensor is modeled"
    if quant_type is QuantType.No:
        return x.float()
    if scale is not None:
        assert scale.dtype == torch.float32 and scale.shape == (1,)
        return rows.cast(x.float() / scale, rows.FP8).float() * scale
    size = 128 if quant_type is QuantType.per_1x128 else x.shape[1]
    codes, scales = rows.quantized(x, size, rows.FP8)
    return codes.float() * scales.repeat_interleave(size, 1)


def _local(ids, mask, experts):
    """The sort uses an id as an index without a test, and has one cell for each token and expert."""
    assert ids.dtype == torch.int32 and ids.is_contiguous() and len(ids) > 0
    assert ((ids >= 0) & (ids < (experts if mask is None else len(mask)))).all(), "an id is out of range"
    if mask is not None:
        assert mask.dtype == torch.int32 and ((mask == 0) | (mask == 1)).all() and mask.sum() == experts
        ids = torch.where(mask[ids] == 1, mask.cumsum(0)[ids] - 1, -1)
        assert (ids[:, -1] == -1).all(), "the tuning tables take the last slot for a masked one"
    assert all((ids == expert).sum(1).max() <= 1 for expert in range(experts)), (
        "a token names an expert twice"
    )
    return ids


def fused_moe(
    hidden_states, w1, w2, topk_weight, topk_ids, expert_mask=None, activation=ActivationType.Silu,
    quant_type=QuantType.No, doweight_stage1=False,
    w1_scale=None, w2_scale=None, a1_scale=None, a2_scale=None,
):  # fmt: skip
    """The release's further parameters, for tuning, padding and MXFP4, are left out."""
    dtype, (experts, hidden, inner) = hidden_states.dtype, w2.shape
    assert dtype in (torch.float16, torch.bfloat16) and hidden_states.is_contiguous()
    assert w1.shape == (experts, 2 * inner, hidden) and hidden % 128 == 0 and inner % 64 == 0
    assert w1.dtype == w2.dtype and (w1.dtype == dtype) == (quant_type is QuantType.No)
    assert topk_weight.dtype == torch.float32 and topk_weight.is_contiguous()
    assert topk_weight.shape == topk_ids.shape and type(quant_type) is QuantType
    gate = {ActivationType.Silu: "silu", ActivationType.Gelu: "gelu"}[activation]
    ids, x = _local(topk_ids, expert_mask, experts), _input(hidden_states, a1_scale, quant_type)
    first, second = _values(w1, w1_scale, quant_type), _values(w2, w2_scale, quant_type)
    out = torch.zeros_like(hidden_states)
    for expert in range(experts):
        tokens, slots = torch.where(ids == expert)
        share = topk_weight[tokens, slots, None]
        before, after = (share, 1) if doweight_stage1 else (1, share)
        middle = rows.gated(x[tokens] @ first[expert].T * before, gate).to(dtype)
        out[tokens] += (_input(middle, a2_scale, quant_type) @ second[expert].T * after).to(dtype)
    return out
