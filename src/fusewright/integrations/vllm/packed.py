"""The GEMM on packed weights, in place of the kernel that vLLM has chosen for a layer.

vLLM's tables of kernels would not do: for FP4 they tell no shape to check, and for W4A16 it passes them by.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearKernel

from fusewright.dtypes import dtype_name
from fusewright.integrations.vllm.direct import DirectKernels, Kernel, Layout
from fusewright.integrations.vllm.engine import kernels_for
from fusewright.integrations.vllm.weights import Held, Kept, Read, parameters, require_fresh_weights
from fusewright.ops.packed.op import PACKED_LINEAR
from fusewright.ops.packed.spec import PackedLinearSpec
from fusewright.ops.weight import FORMATS, QuantWeight
from fusewright.quant.schemes import Scheme

NAME = "packed_linear"
Reader = Callable[[Any, Any], Read]  # of vLLM's kernel and its layer


def _integers(theirs: Any, layer: Any) -> Read:
    """vLLM has brought AWQ into GPTQ's order. Zero points are packed along N, whatever their source."""
    config, kind = theirs.config, theirs.config.weight_type
    if config.act_type != layer.params_dtype:
        raise Kept(f"its inputs are {dtype_name(config.act_type)}")
    format = FORMATS.get(f"int{kind.size_bits}") if kind.is_integer() and not kind.is_signed() else None
    if format is None or kind.bias != (0 if config.zero_points else format.midpoint):
        raise Kept(f"its weights are {kind}")
    names = {"weight": theirs.w_q_name, "scale": theirs.w_s_name}
    names |= {"zero_point": theirs.w_zp_name} if config.zero_points else {}
    tensors = parameters(layer, names)
    for role in ("weight", "scale"):
        if getattr(layer, names[role]).output_dim == 1:
            tensors[role] = tensors[role].T.contiguous()
    return Read.of(
        Scheme("pack-quantized", f"int{kind.size_bits}", zero_points=config.zero_points), names, tensors
    )


def _fp4(format: str, _: Any, layer: Any) -> Read:
    """By now the global scale is one number that multiplies."""
    names = {"weight": "weight", "scale": "weight_scale"}
    names |= {"global_scale": "weight_global_scale"} if FORMATS[format].has_global_scale else {}
    return Read.of(Scheme("modelopt", format), names, parameters(layer, names))


def _operands(x: Any, weight: QuantWeight) -> tuple[Any, ...]:
    return x, None, *([] if tensor is None else [tensor] for tensor in weight.tensors)


@dataclass(frozen=True)
class _Apply:
    kernel: Kernel
    held: Held

    def __call__(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out: Tensor = self.kernel(*_operands(x, self.held.of(layer, bias)))[0]
        return out


def _choose(direct: DirectKernels, found: Read, layer: Any) -> Kernel | None:
    """The check has a bias, since a call may bring one."""
    dtype, weight = layer.params_dtype, found.tensors["weight"]
    given = found.with_bias(weight.new_empty(len(weight), dtype=dtype))
    layouts: list[Layout] = [(own.dtype, own.shape) for own in given.tensors if own is not None]

    def linear(x: Tensor, *tensors: Tensor) -> Any:
        remaining = iter(tensors)
        own = QuantWeight.of(given.format, *(None if t is None else next(remaining) for t in given.tensors))
        return PACKED_LINEAR.op(
            *_operands(x, own), *PACKED_LINEAR.options(PackedLinearSpec(dtype, own.format))
        )

    return direct.choose(
        f"{NAME}({found}, inputs {dtype_name(dtype)})", linear, (dtype, [None, given.size_k]), *layouts
    )


def _after_loading(direct: DirectKernels, read: Reader, theirs: Any, layer: Any) -> None:
    require_fresh_weights(NAME)
    try:
        if getattr(theirs, "input_quant_key", bool)():
            raise Kept("it multiplies in FP4")
        found = read(theirs, layer)
    except Kept as why:
        direct.decline(f"{NAME}({type(theirs).__name__}, {why})", "linear", str(why))
    else:
        if kernel := _choose(direct, found, layer):
            found.install(layer)
            theirs.apply_weights = _Apply(kernel, found.held)
            return
    type(theirs).process_weights_after_loading(theirs, layer)


def _watch(kind: Any, read: Reader) -> None:
    build = kind.__init__

    def build_and_offer(theirs: Any, *args: Any, **kwargs: Any) -> None:
        build(theirs, *args, **kwargs)
        if direct := kernels_for(NAME):
            theirs.process_weights_after_loading = functools.partial(_after_loading, direct, read, theirs)

    kind.__init__ = build_and_offer


def offer() -> None:
    _watch(MPLinearKernel, _integers)
    _watch(NvFp4LinearKernel, functools.partial(_fp4, "nvfp4"))
    _watch(MxFp4LinearKernel, functools.partial(_fp4, "mxfp4"))
