"""Our ops in place of the functions behind which Transformers' recurrent layers take their kernels.

Each is given the function that it replaces, which keeps the calls that the op cannot express.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.conv.op import CONV
from fusewright.ops.conv.spec import ConvSpec
from fusewright.ops.scan.match import SCAN
from fusewright.ops.scan.spec import ScanSpec

REAL_TOKENS = "fusewright_real_tokens"  # the option under which the runner says where its padding starts
_Stock = Callable[..., Any]
_ACTIVATIONS = (None, "silu", "swish")
_PACKING = ("cu_seqlens", "seq_idx")


def _is_packed(options: dict[str, Any]) -> bool:
    return any(options.get(name) is not None for name in _PACKING)


def _conv(
    stock: _Stock,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **options: Any,
) -> Any:
    if activation not in _ACTIVATIONS or options.get("dilation", 1) != 1 or _is_packed(options):
        return stock(x, weight, bias, activation=activation, **options)
    state = x.new_zeros(*x.shape[:2], weight.shape[1])
    return CONV(ConvSpec(activation is not None), (x.mT, weight, bias, state))[0].mT


def _conv_update(
    stock: _Stock,
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    if activation not in _ACTIVATIONS:
        return stock(x, state, weight, bias, activation=activation)
    out, last = CONV(ConvSpec(activation is not None), (x.mT, weight, bias, state))
    state.copy_(last)
    return out.mT


def _scan(spec: ScanSpec, *operands: Any, state: Tensor | None, options: dict[str, Any]) -> Any:
    """`operands` are those up to `skip`."""
    if state is None:
        (batch, _, heads, value_dim), key_dim = operands[2].shape, operands[1].shape[3]
        matrix = (value_dim, key_dim) if spec.transposed else (key_dim, value_dim)
        state = operands[2].new_zeros(batch, heads, *matrix, dtype=torch.float32)
    return SCAN(spec, (*operands, None, None, options.get(REAL_TOKENS), state))


def _delta_rule(
    stock: _Stock, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> Any:
    if _is_packed(options):
        return stock(q, k, v, g=g, beta=beta, **options)
    spec = ScanSpec(k.shape[3] ** -0.5, bool(options.get("use_qk_l2norm_in_kernel")))
    out, state = _scan(
        spec, q, k, v, g, beta, None, None, None, state=options.get("initial_state"), options=options
    )
    return out, state if options.get("output_final_state") else None


def _mamba_scan(
    stock: _Stock, x: Tensor, dt: Tensor, rate: Tensor, k: Tensor, q: Tensor, **options: Any
) -> Any:
    if _is_packed(options) or options.get("z") is not None:
        return stock(x, dt, rate, k, q, **options)
    low, high = (
        None if math.isinf(limit) else float(limit) for limit in options.get("dt_limit", (0.0, math.inf))
    )
    spec = ScanSpec(softplus=bool(options.get("dt_softplus")), step_min=low, step_max=high, transposed=True)
    by_head = (rate, options.get("dt_bias"), options.get("D"))
    out, state = _scan(
        spec, q, k, x, dt, None, *by_head, state=options.get("initial_states"), options=options
    )
    return (out, state) if options.get("return_final_states") else out


def _mamba_step(
    stock: _Stock,
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    rate: Tensor,
    k: Tensor,
    q: Tensor,
    skip: Tensor,
    **options: Any,
) -> Any:
    """Its callers broadcast what is one number for each head."""
    bias = options.get("dt_bias")
    by_head = [dt, rate, rate[..., 0], skip, *([] if bias is None else [bias])]
    if options.get("z") is not None or any(own.stride(-1) != 0 for own in by_head):
        return stock(state, x, dt, rate, k, q, skip, **options)
    spec = ScanSpec(softplus=bool(options.get("dt_softplus")), transposed=True)
    by_token = (q[:, None], k[:, None], x[:, None], dt[:, None, :, 0], None)
    out, last = _scan(
        spec,
        *by_token,
        rate[:, 0, 0],
        None if bias is None else bias[:, 0],
        skip[:, 0],
        state=state,
        options={},
    )
    state.copy_(last)
    return out[:, 0]


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba_scan,
    "mamba2_selective_state_update": _mamba_step,
    "causal_conv1d_fn": _conv,
    "causal_conv1d_update": _conv_update,
}
