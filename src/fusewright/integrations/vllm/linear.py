"""FP8 GEMMs as kernels of vLLM's linear layers. vLLM loads the weights and quantizes the input."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear as registry
from vllm.platforms import current_platform

from fusewright.dtypes import dtype_name
from fusewright.integrations.vllm.direct import Kernel, Layout
from fusewright.integrations.vllm.engine import kernels_for
from fusewright.integrations.vllm.host_bound import either
from fusewright.ops.gemm.library import LINEAR
from fusewright.ops.weight import BLOCK, QuantWeight, block_count

_F32 = torch.float32
# vLLM 0.32 has the second of each pair of names.
_Kernel: Any = getattr(registry, "Fp8LinearKernel", None) or registry.FP8ScaledMMLinearKernel
_BlockKernel: Any = getattr(registry, "Fp8BlockLinearKernel", None) or registry.Fp8BlockScaledMMLinearKernel
# vLLM's kernels that leave a weight's elements in their order, so that ours can read them too.
_SHARE_WEIGHTS = ("Cutlass", "DeepGemm", "FlashInferFp8Deep")
_REQUANTIZING = 0.1  # bounds the relative change from DeepGEMM's rounding of scales to powers of two


def _candidates(blocks: bool) -> list[Any]:
    table = registry._POSSIBLE_FP8_BLOCK_KERNELS if blocks else registry._POSSIBLE_FP8_KERNELS
    candidates: list[Any] = table.setdefault(current_platform._enum, [])
    return candidates


def _next_in_line(layer: Any, blocks: bool) -> Any:
    """The kernel that vLLM would choose without ours."""
    table = {current_platform._enum: [own for own in _candidates(blocks) if not issubclass(own, _Offered)]}
    return registry.choose_scaled_mm_linear_kernel(
        layer, table, quantization="fp8_block_w8a8" if blocks else "fp8_w8a8"
    )


def _kernel_for(layer: Any, blocks: bool) -> Kernel | None:
    """`layer` is vLLM's description of one. Whether it has a bias is not known yet, so the check has one."""
    direct = kernels_for("fp8_linear")
    if direct is None:
        return None
    (rows, depth), dtype, fp8 = layer.weight_shape, layer.out_dtype, current_platform.fp8_dtype()
    per_x, per_weight = (
        key.scale.group_shape for key in (layer.activation_quant_key, layer.weight_quant_key)
    )
    name = f"fp8_linear({rows} x {depth}, {dtype_name(dtype)}, scales {tuple(per_x)} {tuple(per_weight)})"
    if direct.by_default and not (theirs := _next_in_line(layer, blocks)).__name__.startswith(_SHARE_WEIGHTS):
        why = f"ours was not measured beside {theirs.__name__}; kernels=fp8_linear asks for it"
        direct.decline(name, "linear", why)
        return None
    scales: tuple[Any, Any]
    if blocks:
        known = (per_x, per_weight) == ((1, BLOCK), (BLOCK, BLOCK)) and depth % BLOCK == 0
        known = known and not layer.activation_quant_key.scale.static
        scales = [None, depth // BLOCK], [block_count(rows), depth // BLOCK]
    else:
        known = all(-1 in group for group in (per_x, per_weight))
        scales = [1] if per_x.is_per_tensor() else [None, 1], [1] if per_weight.is_per_tensor() else [rows, 1]
    if not known:
        direct.decline(name, "linear", f"its scales are not per tensor, token, channel or block of {BLOCK}")
        return None
    layouts: list[Layout] = [(fp8, [None, depth]), (_F32, scales[0]), (fp8, [rows, depth]), (_F32, scales[1])]

    def linear(x: Tensor, x_scale: Tensor, *own: Tensor) -> Any:
        return LINEAR.op(x, x_scale, *([item] for item in own), dtype, blocks, not blocks)

    return direct.choose(name, linear, *layouts, (dtype, [rows]))


def _shapes(layer: Any) -> dict[str, torch.Size]:
    return {name: own.shape for name, own in layer.named_parameters(recurse=False)}


class _Offered:
    """By default vLLM's kernel stands beside ours, on the same weights, for the steps that are left to it."""

    blocks: bool
    _theirs: Any = None
    _has_weights = True

    def __init__(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(layer, *args, **kwargs)  # type: ignore[call-arg]
        kernel, direct = _kernel_for(layer, self.blocks), kernels_for("fp8_linear")
        assert kernel and direct
        self._kernel, self._direct = kernel, direct
        if direct.by_default:
            self._theirs = _next_in_line(layer, self.blocks)(layer, *args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._theirs is None:
            super().process_weights_after_loading(layer)  # type: ignore[misc]
            return
        shapes, rows = _shapes(layer), self._last_rows(layer)
        self._theirs.process_weights_after_loading(layer)
        self._has_weights = shapes == _shapes(layer) and bool(
            (self._last_rows(layer) - rows).norm() <= _REQUANTIZING * rows.norm()
        )
        if not self._has_weights:
            name = f"fp8_linear({type(self._theirs).__name__})"
            self._direct.decline(name, "linear", "it has padded or repacked a layer's weights")

    def _last_rows(self, layer: Any) -> Tensor:
        """As our kernel would read them."""
        own = self._get_layer_params(layer)  # type: ignore[attr-defined]
        weight, scale = (own.weight, own.block_scale) if self.blocks else (own[0].t(), own[1])
        stored = QuantWeight.dense(weight.data, scale.data.float(), self.blocks)
        return stored.dequantize(_F32, slice(-2 * BLOCK, None))

    def apply_weights(self, layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        ours = super().apply_weights  # type: ignore[misc]
        if self._theirs is None:
            return ours(layer, x, *args, **kwargs)
        theirs = self._theirs.apply_weights
        if self._has_weights and torch.compiler.is_compiling():
            return either(ours(layer, x, *args, **kwargs), theirs(layer, x, *args, **kwargs))
        is_ours = self._has_weights and x.numel() // x.shape[-1] not in self._direct.host_bound
        return (ours if is_ours else theirs)(layer, x, *args, **kwargs)

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, layer: Any) -> tuple[bool, str | None]:
        if _kernel_for(layer, cls.blocks) is None:
            return False, "was not asked for, or has a reason in Fusewright's report"
        return True, None


class FusewrightFp8Linear(_Offered, _Kernel):
    blocks = False

    def apply_scaled_mm(
        self, *, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, bias: Tensor | None, **rest: Any
    ) -> Tensor:
        out: Tensor = self._kernel(A, As, [B.t()], [Bs], [] if bias is None else [bias])[0]
        return out.view(*rest["output_shape"])


class FusewrightFp8BlockLinear(_Offered, _BlockKernel):
    blocks = True

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.quant_fp8.column_major_scales = True  # as cuBLAS reads them

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        out: Tensor = self._kernel(A, As, [B], [Bs.float()], [])[0]
        return out


def offer() -> None:
    """First in line. `register_linear_kernel` would put them behind kernels that take every layer."""
    for kernel in (FusewrightFp8Linear, FusewrightFp8BlockLinear):
        if kernel not in _candidates(kernel.blocks):
            _candidates(kernel.blocks).insert(0, kernel)
