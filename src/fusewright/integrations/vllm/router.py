"""A router's GEMM for one token. vLLM calls it inside its experts' op, where the pass does not see it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

from fusewright.dtypes import dtype_name
from fusewright.integrations.vllm.direct import DirectKernels, Kernel
from fusewright.integrations.vllm.engine import kernels_for
from fusewright.ops.gemm.library import LINEAR


@dataclass(frozen=True)
class _Gemm:
    kernel: Kernel
    theirs: Callable[..., Tensor]

    def __call__(self, layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling() or len(x) != 1:
            return self.theirs(layer, x, weight, bias)
        out: Tensor = self.kernel(x, None, [weight], [], [] if bias is None else [bias])[0]
        return out


def _choose(direct: DirectKernels, weight: Tensor) -> Kernel | None:
    (experts, width), dtype = weight.shape, weight.dtype

    def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return LINEAR.op(x, None, [weight], [], [bias], dtype, False, False)

    layouts = (dtype, [1, width]), (dtype, [experts, width]), (dtype, [experts])
    return direct.choose(f"router(one token, {experts} x {width}, {dtype_name(dtype)})", linear, *layouts)


def offer() -> None:
    build = GateLinear.__init__

    def build_and_offer(gate: Any, *args: Any, **kwargs: Any) -> None:
        build(gate, *args, **kwargs)
        direct, theirs = kernels_for("moe"), getattr(gate.quant_method, "_gemm_impl", None)
        if direct and theirs and (kernel := _choose(direct, gate.weight)):
            gate.quant_method._gemm_impl = _Gemm(kernel, theirs)

    GateLinear.__init__ = build_and_offer
