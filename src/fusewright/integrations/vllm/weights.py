"""Quantized weights between vLLM's loader and its own repacking, when they are still as they were stored."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.model_executor import utils

from fusewright.dtypes import dtype_name
from fusewright.errors import ConfigError
from fusewright.ops.weight import QuantWeight
from fusewright.quant import stored
from fusewright.quant.schemes import Scheme

_ROLES = ("weight", "scale", "zero_point", "global_scale")


class Kept(Exception):
    """Says why vLLM keeps its own kernel."""


@dataclass(frozen=True)
class Held:
    """Where a layer holds one weight. In its own parameters, which vLLM offloads and reloads."""

    format: str
    names: dict[str, str]  # by role

    def of(self, layer: Any, bias: Tensor | None) -> QuantWeight:
        weight, scale, zero_point, global_scale = (self.tensor(layer, role) for role in _ROLES)
        return QuantWeight(weight, scale, zero_point, bias, self.format, global_scale)

    def tensor(self, layer: Any, role: str) -> Any:
        return getattr(layer, self.names[role]) if role in self.names else None


@dataclass(frozen=True)
class Read:
    """One weight in our layout. The layer stays as it is until `install`."""

    held: Held
    tensors: stored.Tensors

    @classmethod
    def of(cls, scheme: Scheme, names: dict[str, str], tensors: stored.Tensors) -> "Read":
        """`tensors` are in the scheme's layout."""
        return cls(Held(scheme.format, names), stored.read(tensors, scheme, names["weight"]))

    def with_bias(self, bias: Tensor | None) -> QuantWeight:
        weight, scale, zero_point, global_scale = map(self.tensors.get, _ROLES)
        return QuantWeight.of(self.held.format, weight, scale, zero_point, bias, global_scale)

    def install(self, layer: Any) -> None:
        for role, tensor in self.tensors.items():
            utils.replace_parameter(layer, self.held.names[role], tensor)

    def __str__(self) -> str:
        """Tells all forms apart."""
        shapes = (
            f"{role} {' x '.join(map(str, own.shape))} {dtype_name(own.dtype)}"
            for role, own in self.tensors.items()
        )
        return ", ".join([self.held.format, *shapes])


def parameters(layer: Any, names: dict[str, str]) -> stored.Tensors:
    if missing := [name for name in names.values() if getattr(layer, name, None) is None]:
        raise Kept(f"it has no {missing[0]}")
    return {role: getattr(layer, name).data for role, name in names.items()}


def require_fresh_weights(kernel: str, error: type[Exception] = ConfigError) -> None:
    """Nothing says for whose kernel another process has repacked them."""
    if getattr(utils, "is_weights_pre_processed", bool)():
        raise error(f"the kernel {kernel!r} cannot take weights that another process has prepared")
