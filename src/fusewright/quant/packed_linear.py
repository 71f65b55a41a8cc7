"""A linear layer whose weight stays in integers or FP4."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fusewright.compat.dispatch import autocast_dtype
from fusewright.compat.distributed import gathered_columns
from fusewright.compat.modules import apply_keeping_dtypes, drop_library_forward
from fusewright.ops.packed.op import packed_linear
from fusewright.ops.weight import QuantWeight
from fusewright.quant.schemes import Scheme
from fusewright.quant.stored import Tensors, dequantized

BUFFERS = {
    "scale": "weight_scale",
    "zero_point": "weight_zero_point",
    "global_scale": "weight_global_scale",
    "order": "input_order",
    "input_scale": "input_scale",  # only kept for saving
}


class PackedLinear(nn.Linear):
    """Made from a layer in place. Its tensors are those of `stored.read`, whatever the layout."""

    scheme: Scheme
    gathers_over: tuple[str, int] | None = None  # a group and its size, where activation order crosses shards

    @classmethod
    def take_over(cls, module: Any, scheme: Scheme, own: Tensors) -> None:
        for name in [name for name in module._parameters if name != "bias"]:
            delattr(module, name)
        module.__class__, module.scheme = cls, scheme
        drop_library_forward(module)
        module.weight = nn.Parameter(own["weight"], requires_grad=False)
        for role, name in BUFFERS.items():
            module.register_buffer(name, own.get(role))

    @property
    def tensors(self) -> Tensors:
        found = {role: getattr(self, name) for role, name in BUFFERS.items()} | {
            "weight": self.weight.detach()
        }
        return {role: tensor for role, tensor in found.items() if tensor is not None}

    def quant_weight(self) -> QuantWeight:
        own: Any = self
        return QuantWeight(
            own.weight,
            own.weight_scale,
            own.weight_zero_point,
            own.bias,
            self.scheme.format,
            own.weight_global_scale,
        )

    def expanded(self, dtype: torch.dtype) -> Tensor:
        return dequantized(self.tensors, self.scheme).to(dtype)

    def give_back(self, dtype: torch.dtype) -> None:
        """Become a plain layer with the dequantized weight."""
        self.weight = nn.Parameter(self.expanded(dtype), requires_grad=False)
        for name in BUFFERS.values():
            delattr(self, name)
        vars(self).pop("quantization_scheme", None)
        self.__class__ = nn.Linear  # type: ignore[assignment]

    def forward(self, input: Tensor) -> Tensor:
        order: Any = self.input_order
        if (dtype := autocast_dtype(input.device)) is not None:
            input = input.to(dtype)
        if self.gathers_over:
            input, order = gathered_columns(*self.gathers_over, input).index_select(-1, order[0]), None
        return packed_linear(input, self.quant_weight(), order)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        apply_keeping_dtypes(self, fn, recurse)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (name := prefix + BUFFERS["order"]) in destination:  # siblings share it
            destination[name] = destination[name].clone()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if (order := self.tensors.get("order")) is not None:
            self.input_order = order.clone()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
