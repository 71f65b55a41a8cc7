"""A linear layer that multiplies in FP8."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from fusewright import ops
from fusewright.compat.modules import drop_library_forward
from fusewright.compat.quantised import Fp8Layout
from fusewright.definitions.quant import Quant
from fusewright.models.weights.fp8_types import FNUZ, convert, from_checkpoint, to_checkpoint


class Fp8Linear(nn.Linear):
    """Made from a layer in place, so its parameters keep the names that its checkpoint gave them."""

    layout: Fp8Layout
    quant: Quant
    stored_scale_dtype: torch.dtype

    @classmethod
    def take_over(cls, module: nn.Linear, layout: Fp8Layout, dtype: torch.dtype) -> None:
        convert(module, *_names(layout), dtype)
        module.__class__ = cls
        drop_library_forward(module)
        module.requires_grad_(False)
        scale = getattr(module, layout.weight_scale)
        vars(module)["stored_scale_dtype"], scale.data = scale.dtype, scale.data.float()  # as matmuls take it
        vars(module)["layout"] = layout
        cast(Fp8Linear, module).use_type(dtype)

    def use_type(self, dtype: torch.dtype) -> None:
        """Hold the weight, and quantise the input, in this FP8 type."""
        convert(self, *_names(self.layout), dtype)
        scheme = self.layout.scheme
        self.quant = Quant(scheme, dtype=dtype, column_major_scales=scheme == "group")

    def forward(self, input: Tensor) -> Tensor:
        if self.weight.itemsize > 1:
            raise ValueError(
                f"an FP8 layer was cast to {self.weight.dtype}; load or quantise the model again"
            )
        static = getattr(self, self.layout.input_scale) if self.layout.scheme == "static" else None
        if torch.compiler.is_compiling():  # the same nodes as the op gives, for less tracing
            codes, *scales = self.quant.reference(input, static)
        else:
            codes, *scales = (out for out in ops.quantize(input, self.quant, scale=static) if out is not None)
        return ops.linear(
            codes,
            self.weight,
            self.bias,
            x_scale=scales[0] if static is None else static,
            weight_scale=getattr(self, self.layout.weight_scale),
            blocks=self.layout.scheme == "group",
            out_dtype=input.dtype,
        )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """As the checkpoint had it: e4m3fn, the weight's scale in its own dtype, no input scale shared."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:
            return
        if self.weight.dtype == FNUZ:
            to_checkpoint(destination, *_names(self.layout, prefix))
        name = prefix + self.layout.weight_scale
        destination[name] = destination[name].to(self.stored_scale_dtype)
        if (name := prefix + self.layout.input_scale) in destination:
            destination[name] = destination[name].clone()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.weight.dtype == FNUZ:
            state_dict = dict(state_dict)
            from_checkpoint(state_dict, *_names(self.layout, prefix))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _names(layout: Fp8Layout, prefix: str = "") -> tuple[list[str], list[str]]:
    return [f"{prefix}weight"], [prefix + layout.weight_scale, prefix + layout.input_scale]
