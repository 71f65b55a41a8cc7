"""Experts through AITER's `fused_moe`, which quantizes its own inputs and reads shuffled weights."""

from typing import Any

import torch
from torch import Tensor

from fusewright.dtypes import dtype_name
from fusewright.ops.experts.spec import MoeOperands, MoeSpec
from fusewright.ops.row.spec import ActAndMul
from fusewright.ops.shuffle import shuffle_step
from fusewright.ops.weight import BLOCK, QuantWeight
from fusewright.providers.aiter.library import entry
from fusewright.providers.aiter.rows import SIXTEEN_BITS
from fusewright.target import Target, detect_target

_ACTIVATIONS = {ActAndMul("silu"): "Silu", ActAndMul("gelu"): "Gelu"}
# In one call. It chooses kernels by powers of two up to this, and each of them is checked.
MOST_TOKENS = 32768
_HIDDEN_STEP, _INNER_STEP = 128, 64  # the tiles of its GEMM kernels


def unsupported(spec: MoeSpec, target: Target, *operands: Any) -> str | None:
    given = spec.unpack(*operands)
    weight, hidden = given.gate_up.weight, given.down.weight.shape[1]
    if spec.dtype not in SIXTEEN_BITS:
        return f"AITER's experts are bfloat16 or float16, not {dtype_name(spec.dtype)}"
    if spec.format != "float" and dtype_name(weight.dtype) != target.fp8_dtype:
        stored = dtype_name(weight.dtype) if spec.format == "w8a8" else spec.format
        return (
            f"the weights are {stored}, and on {target.name} AITER is used for floats and {target.fp8_dtype}"
        )
    if given.gate_up.bias is not None or given.down.bias is not None:
        return "the experts have biases, which AITER ignores for these weights"
    if spec.gate not in _ACTIVATIONS or spec.interleaved:
        return "AITER's gate is a plain SiLU or GELU, with all the gate's rows first"
    if hidden % _HIDDEN_STEP or given.inner % _INNER_STEP:
        return f"the sizes {hidden} and {given.inner} are no multiples of {_HIDDEN_STEP} and {_INNER_STEP}"
    if spec.weight_on_input and given.ids.shape[1] != 1:
        return "AITER is given the router's weight on the input only for one expert a token"
    if _quant_type(spec, given) is None:
        return "AITER's scales are dynamic per channel, dynamic per 128 x 128 block, or static per tensor"
    if spec.shuffle != shuffle_step(weight):
        return "the weights are not shuffled for AITER, which `prepare` does once AITER has passed its check"
    return None


def _quant_type(spec: MoeSpec, given: MoeOperands) -> str | None:
    """AITER's dynamic per-tensor scale spans all tokens, so such weights get a scale for each channel."""
    if spec.format == "float":
        return "No"
    layouts = [(_scale(p).shape[1:], p.weight.shape[1:]) for p in (given.gate_up, given.down)]
    static = [scale is not None for scale in (given.x_scale, given.hidden_scale)]
    if static[1] or (static[0] and given.x.dtype == spec.dtype):  # codes bring their dynamic scales
        return "per_Tensor" if all(static) and all(scales == (1, 1) for scales, _ in layouts) else None
    if all(scales in ((1, 1), (rows, 1)) for scales, (rows, _) in layouts):
        return "per_Token"
    blocks = all((scales[0] * BLOCK, scales[1] * BLOCK) == sizes for scales, sizes in layouts)
    return "per_1x128" if blocks else None


def _scale(projection: QuantWeight) -> Tensor:
    assert projection.scale is not None
    return projection.scale


def run(spec: MoeSpec, *operands: Any) -> list[Tensor]:
    given = spec.unpack(*operands)
    if len(given.x) == 0:
        return spec.allocate(given.x)
    by_token = ["x", "router_weights", "ids"]
    if given.x_scale is not None and given.x_scale.numel() > 1:
        by_token.append("x_scale")
    chunks = [
        _run_tokens(spec, given._replace(**{name: getattr(given, name)[own] for name in by_token}))
        for own in (slice(start, start + MOST_TOKENS) for start in range(0, len(given.x), MOST_TOKENS))
    ]
    return chunks if len(chunks) == 1 else [torch.cat(chunks)]


def _run_tokens(spec: MoeSpec, given: MoeOperands) -> Tensor:
    from fusewright.providers.aiter.slots import distinct_slots

    weights, ids, mask = distinct_slots(detect_target(given.x.device), given)
    quant_type = _quant_type(spec, given)
    assert quant_type is not None
    out: Tensor = entry("fused_moe")(
        given.x.contiguous(),
        _marked(given.gate_up.weight),
        _marked(given.down.weight),
        weights,
        ids,
        expert_mask=mask,
        activation=getattr(entry("ActivationType"), _ACTIVATIONS[spec.gate]),
        quant_type=getattr(entry("QuantType"), quant_type),
        doweight_stage1=spec.weight_on_input,
        **_scales(quant_type, given),
    )
    return out


def _marked(weight: Tensor) -> Tensor:
    """AITER knows a shuffled weight by an attribute, which no view or parameter keeps."""
    marked = weight.detach().contiguous()
    vars(marked)["is_shuffled"] = True
    return marked


def _scales(quant_type: str, given: MoeOperands) -> dict[str, Tensor]:
    scales = {}
    for stage, projection, static in ((1, given.gate_up, given.x_scale), (2, given.down, given.hidden_scale)):
        if (scale := projection.scale) is None:
            continue
        if quant_type == "per_Token":
            scale = scale.expand(-1, projection.weight.shape[1], 1)
        if static is not None:
            scale, scales[f"a{stage}_scale"] = scale.reshape(-1, 1), static.to(torch.float32).reshape(1)
        scales[f"w{stage}_scale"] = scale.to(torch.float32).contiguous()
    return scales
