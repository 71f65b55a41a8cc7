"""Norms, gated activations and quantizing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.dispatch import ProviderLike, dispatch
from fusewright.ops.op import Op, missing_fp8_cast
from fusewright.ops.row import inputs
from fusewright.ops.row.match import RowPlanner, neighbors_of
from fusewright.ops.row.quant import Quant
from fusewright.ops.row.spec import ActAndMul, Norm, RowSpec
from fusewright.target import Target


class RowOutputs(NamedTuple):
    """What was not asked for is `None`."""

    out: Tensor | None = None
    residual: Tensor | None = None
    padded: Tensor | None = None
    codes: Tensor | None = None
    scales: Tensor | None = None


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    pad_to: int | None = None,
    quant: Quant | None = None,
    scale: Tensor | None = None,
    plain: bool | None = None,
    provider: ProviderLike = None,
) -> RowOutputs:
    """RMSNorm of `x`, or of `x + residual`, over the last dimension.

    `pad_to` adds a zero-padded output and `quant` a quantized one; with both, the padded row is quantized
    and only its codes are written. `plain=True` keeps the plain output beside them. `scale` is the scale
    of `Quant("static")`.
    """
    spec = norm_spec(x, residual, eps, weight_offset, round_before_weight, out_dtype, pad_to, quant, plain)
    return _run(spec, x, residual, weight, scale, provider)


def norm_spec(
    x: Tensor,
    residual: Tensor | None,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    out_dtype: torch.dtype | None,
    pad_to: int | None,
    quant: Quant | None,
    plain: bool | None,
) -> RowSpec:
    if eps < 0:
        raise ValueError(f"eps must not be negative, but is {eps}")
    sum_dtype = None if residual is None else torch.promote_types(x.dtype, residual.dtype)
    norm = Norm(eps, weight_offset, x.dtype if round_before_weight else torch.float32, sum_dtype, sum_dtype)
    return _spec(out_dtype or x.dtype, norm, None, pad_to, quant, plain)


def swiglu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    interleaved: bool = False,
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    pad_to: int | None = None,
    quant: Quant | None = None,
    scale: Tensor | None = None,
    plain: bool | None = None,
    provider: ProviderLike = None,
) -> RowOutputs:
    """`silu(gate) * up`, with the outputs of `rms_norm`.

    Without `up`, `gate` holds both: as halves, gate first, or `interleaved`. gpt-oss's form is
    `interleaved=True, alpha=1.702, limit=7.0, up_offset=1.0`.
    """
    gate, up = _split(gate, up, interleaved)
    core = ActAndMul("silu", gate.dtype, alpha, limit, up_offset)
    return _run(_spec(gate.dtype, None, core, pad_to, quant, plain), gate, up, None, scale, provider)


def geglu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    interleaved: bool = False,
    approximate: str = "none",
    pad_to: int | None = None,
    quant: Quant | None = None,
    scale: Tensor | None = None,
    plain: bool | None = None,
    provider: ProviderLike = None,
) -> RowOutputs:
    """`gelu(gate) * up`, with the layouts of `swiglu` and the outputs of `rms_norm`."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    gate, up = _split(gate, up, interleaved)
    core = ActAndMul("gelu_tanh" if approximate == "tanh" else "gelu", gate.dtype)
    return _run(_spec(gate.dtype, None, core, pad_to, quant, plain), gate, up, None, scale, provider)


def quantize(
    x: Tensor, quant: Quant | None = None, *, scale: Tensor | None = None, provider: ProviderLike = None
) -> RowOutputs:
    """FP8 codes and scales of `x`. Without `quant` that is per token, or static if `scale` is given."""
    quant = quant or Quant("token" if scale is None else "static")
    return _run(_spec(x.dtype, None, None, None, quant, False), x, None, None, scale, provider)


def _split(gate: Tensor, up: Tensor | None, interleaved: bool) -> tuple[Tensor, Tensor]:
    if up is not None:
        if interleaved:
            raise ValueError("interleaved describes one merged tensor, so up must be None")
        return gate, up
    if gate.dim() == 0 or gate.shape[-1] % 2:
        raise ValueError(f"a merged gate and up needs an even width, but gate has shape {list(gate.shape)}")
    half = gate.shape[-1] // 2
    return (gate[..., ::2], gate[..., 1::2]) if interleaved else (gate[..., :half], gate[..., half:])


def _spec(
    dtype: torch.dtype,
    norm: Norm | None,
    gate: ActAndMul | None,
    pad_to: int | None,
    quant: Quant | None,
    plain: bool | None,
) -> RowSpec:
    bare = pad_to is None and quant is None
    if bare and plain is False:
        raise ValueError("plain=False leaves no output; give pad_to or quant")
    pads = pad_to is not None
    return RowSpec(
        dtype, norm, gate, bare or bool(plain), pads and not quant, pad_to, quant, pads and bool(quant)
    )


def _run(
    spec: RowSpec,
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    scale: Tensor | None,
    provider: ProviderLike,
) -> RowOutputs:
    outputs = dispatch(spec, (x, other, weight, scale, None), provider)
    return RowOutputs(**dict(zip(spec.outputs, outputs, strict=True)))


def unsupported_quant(spec: RowSpec, target: Target, *_: Any) -> str | None:
    return missing_fp8_cast("quant.dtype", spec.quant.dtype, target) if spec.quant else None


ROW = Op(
    RowSpec,
    "run_row",
    inputs.row_inputs,
    inputs.examples,
    unsupported_quant,
    lambda config, _: RowPlanner(config).rounds(),
    neighbors=neighbors_of,
)
