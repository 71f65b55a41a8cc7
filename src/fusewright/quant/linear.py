"""A linear layer that multiplies in FP8."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from fusewright.compat.dispatch import autocast_dtype
from fusewright.compat.fake import lacks_values
from fusewright.compat.modules import apply_keeping_dtypes, drop_library_forward
from fusewright.dtypes import PLAIN_DTYPES
from fusewright.models.shards import row_maxima
from fusewright.ops.dispatch import needs_gradients
from fusewright.ops.packed.op import packed_linear
from fusewright.ops.weight import QuantWeight
from fusewright.quant.fp8 import (
    FNUZ,
    FP8,
    convert,
    decoded,
    encoded,
    from_checkpoint,
    native_type,
    to_checkpoint,
)
from fusewright.quant.layouts import Fp8Layout
from fusewright.quant.product import quantized_product
from fusewright.quant.quantize import NOT_FINITE, quantize_under, scales_like
from fusewright.target import Target

_SCALED = "_fusewright_scaled"  # on a weight that is known to hold quantized values
_LEAST_PEAK = 16  # quantized values reach hundreds, and a layer's plain weights do not


class Fp8Linear(nn.Linear):
    """Made from a layer in place, so its parameters keep the names that its checkpoint gave them."""

    layout: Fp8Layout
    stored_scale_dtype: torch.dtype
    weight_only = False  # by its layout, or since the GPU has no FP8 GEMM

    @classmethod
    def take_over(cls, module: nn.Linear, layout: Fp8Layout) -> None:
        """A weight that its library has expanded is packed again, under the scales that it had."""
        scale = getattr(module, layout.weight_scale)
        if module.weight.dtype in PLAIN_DTYPES:
            module.weight = nn.Parameter(
                quantize_under(module.weight.detach(), scale, layout.blocks), requires_grad=False
            )
        module.__class__ = cls
        drop_library_forward(module)
        module.requires_grad_(False)
        scale = getattr(module, layout.weight_scale)
        vars(module)["stored_scale_dtype"], scale.data = scale.dtype, decoded(scale.data)
        vars(module).update(layout=layout, weight_only=layout.weight_only)
        cast(Fp8Linear, module).use_type(FP8)

    def give_back(self, dtype: torch.dtype) -> None:
        """Become a plain layer with the dequantized weight."""
        self.weight = nn.Parameter(self.expanded(dtype), requires_grad=False)
        for name in [name for name in self._parameters if name not in ("weight", "bias")]:
            delattr(self, name)
        vars(self).pop("quantization_scheme", None)
        self.__class__ = nn.Linear  # type: ignore[assignment]

    def use_target(self, target: Target) -> None:
        self.weight_only = self.layout.weight_only or target.fp8_dtype is None
        self.use_type(FP8 if self.weight_only else native_type(target))

    def use_weight_only(self) -> None:
        """On any GPU."""
        self.layout, self.weight_only = replace(self.layout, weight_only=True), True
        self.use_type(FP8)

    def expanded(self, dtype: torch.dtype) -> Tensor:
        return expanded_weight(self, self.layout, dtype)

    def use_type(self, dtype: torch.dtype) -> None:
        """Hold the weight, and quantize the input, in this FP8 type."""
        convert(self, *_names(self.layout), dtype)
        vars(self.weight)[_SCALED] = True

    def forward(self, input: Tensor) -> Tensor:
        if self.weight.dtype in PLAIN_DTYPES:
            raise ValueError(
                f"the weight of an FP8 layer was set to {self.weight.dtype}; use load_state_dict"
            )
        if (dtype := autocast_dtype(input.device)) is not None:
            input = input.to(dtype)
        if not needs_gradients((input, self.bias)):
            return self._multiply(input)
        with torch.no_grad():
            out = self._multiply(input)
        scale, blocks = getattr(self, self.layout.weight_scale), self.layout.blocks
        attached: Tensor = _AsIfDequantized.apply(out, input, self.bias, self.weight, scale, blocks)
        return attached

    def _multiply(self, input: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            require_scaled([self])
        if self.weight_only:
            weight = QuantWeight.dense(
                self.weight, getattr(self, self.layout.weight_scale), self.layout.blocks
            )
            return packed_linear(input, weight._replace(format="fp8", bias=self.bias))
        scheme, scale = self.layout.scheme, getattr(self, self.layout.weight_scale)
        static = getattr(self, self.layout.input_scale) if scheme == "static" else None
        return quantized_product(input, static, self.weight, scale, self.bias, scheme)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        apply_keeping_dtypes(self, fn, recurse)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """As the checkpoint had it: e4m3fn, the weight's scale in its own dtype, no input scale shared."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:
            return
        require_scaled([self])
        if self.weight.dtype == FNUZ:
            to_checkpoint(destination, *_names(self.layout, prefix))
        name = prefix + self.layout.weight_scale
        destination[name] = encoded(destination[name], self.stored_scale_dtype)
        if (name := prefix + self.layout.input_scale) in destination:
            destination[name] = destination[name].clone()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict = dict(state_dict)
        self._quantize_given(state_dict, prefix)
        if self.weight.dtype == FNUZ:
            from_checkpoint(state_dict, *_names(self.layout, prefix))
        own = self._parameters.get(self.layout.input_scale)
        given = state_dict.get(prefix + self.layout.input_scale)
        if own is not None and given is not None and not torch.equal(own, given.to(own)):  # siblings share it
            setattr(self, self.layout.input_scale, nn.Parameter(own.clone(), requires_grad=False))
        if (name := prefix + self.layout.weight_scale) in state_dict:
            state_dict[name] = decoded(state_dict[name])  # `assign=True` would keep its dtype
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _quantize_given(self, state: dict[str, Tensor], prefix: str) -> None:
        """Puts quantized values and their scales in place of a weight that is not FP8."""
        (name,), (scale_name, _) = _names(self.layout, prefix)
        weight = state.get(name)
        if weight is None or weight.dtype not in PLAIN_DTYPES or weight.shape != self.weight.shape:
            return
        weight = weight.detach() if self.weight.is_meta else weight.detach().to(self.weight.device)
        # Quantized values that were only cast.
        if scale_name in state and torch.equal(weight.to(FP8).to(weight.dtype), weight):
            state[name] = weight.to(FP8)
            return
        if not weight.isfinite().all():
            raise ValueError(f"cannot load {name}: {NOT_FINITE.message}")
        kept = {prefix + key: item.detach() for key, item in self.named_parameters(recurse=False)}
        if self.weight.dtype == FNUZ:
            to_checkpoint(kept, [], _names(self.layout, prefix)[1])
        old = (
            decoded(kept[scale_name])
            if self.stored_scale_dtype.itemsize == 1
            else kept[scale_name].to(self.stored_scale_dtype)
        )
        scale = scales_like(old, weight, self.layout.blocks, row_maxima(self, weight))
        scale = scale.log2().ceil().exp2() if self.stored_scale_dtype.itemsize == 1 else scale
        state |= {key: item for key, item in kept.items() if key not in state and key != f"{prefix}bias"}
        state |= {name: quantize_under(weight, scale, self.layout.blocks), scale_name: scale}


def require_scaled(modules: Iterable[nn.Module]) -> None:
    """Raises if a loader has cast plain weights into an FP8 layer, and set them past `load_state_dict`."""
    for weight in (module.weight for module in modules if isinstance(module, Fp8Linear)):
        if _SCALED in vars(weight) or lacks_values(weight) or weight.dtype in PLAIN_DTYPES:
            continue
        if 0 < weight.float().abs().max() < _LEAST_PEAK:
            raise ValueError("plain weights were cast into an FP8 layer; load them with load_state_dict")
        vars(weight)[_SCALED] = True


def expanded_weight(module: Any, layout: Fp8Layout, dtype: torch.dtype) -> Tensor:
    weight = QuantWeight.dense(module.weight, getattr(module, layout.weight_scale), layout.blocks)
    return weight.dequantize(torch.float32).to(dtype)


class _AsIfDequantized(torch.autograd.Function):
    """Gives an output the gradients of the plain layer. Those of rounding to FP8 would be mostly zero."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, _: Tensor, bias: Tensor | None, weight: Tensor, scale: Tensor, blocks: bool
    ) -> Tensor:
        ctx.save_for_backward(weight, scale)
        ctx.blocks, ctx.has_bias = blocks, bias is not None
        return out.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale = ctx.saved_tensors
        of_bias = gradient.reshape(-1, len(weight)).sum(0) if ctx.has_bias else None
        plain = QuantWeight.dense(weight, scale, ctx.blocks).dequantize(torch.float32).to(gradient.dtype)
        return None, gradient @ plain, of_bias, None, None, None


def _names(layout: Fp8Layout, prefix: str = "") -> tuple[list[str], list[str]]:
    return [f"{prefix}weight"], [prefix + layout.weight_scale, prefix + layout.input_scale]
