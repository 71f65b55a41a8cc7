"""`moe`: the experts of a mixture-of-experts layer."""

import itertools
from typing import Any

import torch
from torch import Tensor

from fusewright.dtypes import FLOAT_DTYPES, FP8_DTYPES
from fusewright.ops.dispatch import ProviderLike, is_traced, needs_gradients
from fusewright.ops.experts import inputs
from fusewright.ops.experts.library import MOE
from fusewright.ops.experts.spec import MoeOperands, MoeSpec, input_quant
from fusewright.ops.op import Op, missing_fp8_cast
from fusewright.ops.row.spec import ActAndMul
from fusewright.ops.shuffle import shuffle_step
from fusewright.ops.weight import FORMATS, QuantWeight
from fusewright.target import Target

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swigluoai")


def moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    apply_router_weight_on_input: bool = False,
    global_num_experts: int | None = None,
    alpha: float | None = None,
    limit: float | None = None,
    transposed: bool = False,
    interleaved: bool = False,
    shuffled: bool = False,
    weight_format: str | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    gate_up_zero_point: Tensor | None = None,
    down_zero_point: Tensor | None = None,
    gate_up_global_scale: Tensor | None = None,
    down_global_scale: Tensor | None = None,
    x_scale: Tensor | None = None,
    hidden_scale: Tensor | None = None,
    provider: ProviderLike = None,
) -> Tensor:
    """Each token's weighted sum of gated experts: `[T, H]`, `[E, 2I, H]` gate first, `[E, H, I]`, `[T, k]`.

    `activation` is "silu", "gelu", "gelu_tanh" or gpt-oss's "swigluoai". `limit` clamps gate and up, and
    `alpha` steepens SiLU. `transposed` swaps the last two dimensions of weights, scales and zero points.
    `shuffled` says that both weights have been through AITER's `shuffle_weight`.
    `expert_map` takes global ids to local ones; an id that is negative, too large or not local adds nothing.

    `weight_format` is "w8a8" (FP8 or int8), or for weights alone "int8", "int4", "mxfp4", "nvfp4" or "fp8".
    Floats and W8A8 FP8 need none. A scale is `[E]`, `[E, N]`, `[E, N, groups]` or `[E, N / 128, K / 128]`,
    and NVFP4's global scale `[E, N]`. `x_scale` and `hidden_scale` are the static scales of the two
    projections' inputs under "w8a8", which are otherwise dynamic.
    """
    name, counted = ("w_gate_up", w_gate_up) if expert_map is None else ("expert_map", expert_map)
    if global_num_experts is not None and counted.shape[:1] != (global_num_experts,):
        raise ValueError(f"global_num_experts is {global_num_experts}, but {name} is {list(counted.shape)}")
    stored = _format(weight_format, w_gate_up)
    layout = (stored, interleaved, apply_router_weight_on_input, shuffle_step(w_gate_up) if shuffled else 0)
    spec = MoeSpec(x.dtype, act_and_mul_for(activation, alpha, limit), *layout)
    gate_up = projection(stored, transposed, w_gate_up, gate_up_scale, gate_up_zero_point, gate_up_bias)
    down = projection(stored, transposed, w_down, down_scale, down_zero_point, down_bias)
    gate_up, down = (
        gate_up._replace(global_scale=gate_up_global_scale),
        down._replace(global_scale=down_global_scale),
    )
    given = MoeOperands(x, x_scale, topk_weights, topk_ids, expert_map, hidden_scale, gate_up, down)
    return run_experts(spec, given, provider)


def run_experts(spec: MoeSpec, given: MoeOperands, provider: ProviderLike = None) -> Tensor:
    if spec.format == "w8a8" and needs_gradients(given.flat()):
        return _with_plain_gradients(spec, given, provider)
    # So that the norm before it can quantize. AITER, for which weights are shuffled, does that itself.
    if is_traced() and spec.format == "w8a8" and given.gate_up.scale is not None and not spec.shuffle:
        x, *scales = input_quant(given.gate_up, given.x_scale is not None).reference(given.x, given.x_scale)
        given = given._replace(x=x, x_scale=scales[0] if scales else given.x_scale)
    return MOE(spec, given.flat(), provider)[0]


@torch.compiler.disable
def _with_plain_gradients(spec: MoeSpec, given: MoeOperands, provider: ProviderLike) -> Any:
    with torch.no_grad():
        out = run_experts(spec, given, provider)
    return _AsIfDequantized.apply(out, spec, *given.flat())


class _AsIfDequantized(torch.autograd.Function):
    """The gradients of the experts without their rounding to 8 bits, whose own would be mostly zero."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, spec: MoeSpec, *operands: Any) -> Tensor:
        ctx.spec = spec
        ctx.save_for_backward(*operands)
        return out.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        operands = [
            t.detach().requires_grad_() if need else t
            for t, need in zip(ctx.saved_tensors, needs, strict=True)
        ]
        given = ctx.spec.unpack(*operands)
        with torch.enable_grad():  # the definition does not quantize fp64
            exact = given._replace(
                x=given.x.double(), x_scale=None if given.x.dtype in FLOAT_DTYPES else given.x_scale
            )
            (out,) = ctx.spec.reference(*exact.flat())
        wanted = list(itertools.compress(operands, needs))
        found = iter(
            torch.autograd.grad(out, wanted, gradient.double(), allow_unused=True)
            if out.requires_grad
            else ()
        )
        return None, None, *(next(found, None) if need else None for need in needs)


def act_and_mul_for(activation: Any, alpha: float | None = None, limit: float | None = None) -> ActAndMul:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
    if activation == "swigluoai":
        return ActAndMul(
            alpha=1.702 if alpha is None else alpha, limit=7.0 if limit is None else limit, up_offset=1.0
        )
    if alpha is not None and activation != "silu":
        raise ValueError(f"alpha has no meaning for activation {activation!r}")
    return ActAndMul(activation, alpha=1.0 if alpha is None else alpha, limit=limit)


def _format(name: Any, weight: Tensor) -> Any:
    if name is None and not weight.is_floating_point():
        raise ValueError(f"w_gate_up is {weight.dtype}, so weight_format must be one of {tuple(FORMATS)[1:]}")
    if name is not None and name not in FORMATS:
        raise ValueError(f"weight_format must be one of {tuple(FORMATS)}, not {name!r}")
    return name or ("w8a8" if weight.dtype in FP8_DTYPES else "float")


def projection(
    stored: str,
    transposed: bool,
    weight: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    bias: Tensor | None,
) -> QuantWeight:
    """Views in the definition's layout. gpt-oss stores MXFP4 with a dimension for each group's 16 bytes."""

    def adapted(tensor: Tensor) -> Tensor:
        if tensor.dim() in (1, 2):
            return tensor.reshape(len(tensor), -1, 1)
        return tensor.mT if transposed and tensor.dim() == 3 else tensor

    weight = weight.flatten(2) if FORMATS[stored].packing == 2 and weight.dim() == 4 else weight
    scale, zero_point = (None if tensor is None else adapted(tensor) for tensor in (scale, zero_point))
    return QuantWeight(adapted(weight) if weight.dim() == 3 else weight, scale, zero_point, bias, stored)


def _unsupported(spec: MoeSpec, target: Target, *operands: Any) -> str | None:
    given = spec.unpack(*operands)
    if spec.format == "w8a8":
        return missing_fp8_cast("w_gate_up", given.gate_up.weight.dtype, target)
    return given.gate_up.odd_groups("gate_up") or given.down.odd_groups("down")


EXPERTS = Op(MoeSpec, "run_moe", inputs.moe_inputs, inputs.examples, _unsupported, traced=MOE)
