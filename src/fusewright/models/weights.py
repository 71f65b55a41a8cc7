"""The bytes of weights that a step of text reads on this rank."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from fusewright.compat.dispatch import unwrapped
from fusewright.compat.modules import own_tensors

_TOP_K = ("num_experts_per_tok", "top_k_experts")


class WeightBytes(NamedTuple):
    dense: int
    experts: dict[nn.Module, int]  # for each layer, all of them together
    share: float | None  # of a layer's experts, those that one token reads, if that is known

    @classmethod
    def of(cls, modules: list[nn.Module], config: Any) -> "WeightBytes":
        """With their scales. Of an embedding only a row is read."""
        found = dict.fromkeys(own for module in modules for own in module.modules())
        experts = {module: _bytes(module) for module in found if holds_experts(module)}
        inside = {own for module in experts for own in module.modules()}
        dense = sum(_bytes(own) for own in found if own not in inside and not isinstance(own, nn.Embedding))
        counts = (getattr(config.get_text_config(), name, None) for name in _TOP_K)
        top_k = next((count for count in counts if type(count) is int), None)
        first: Any = next(iter(experts), None)
        if first is None or not top_k:
            return cls(dense, experts, None)
        return cls(dense, experts, min(top_k / len(getattr(first, "expert_map", first.down_proj)), 1))

    @classmethod
    def of_decoder(cls, model: Any) -> "WeightBytes":
        """With the output head, and without a vision tower."""
        modules = (model.get_decoder(), model.get_output_embeddings())
        return cls.of([module for module in modules if module is not None], model.config)

    @property
    def per_token(self) -> int | None:
        if self.experts and self.share is None:
            return None
        return self.dense + round((self.share or 0) * sum(self.experts.values()))


def holds_experts(module: nn.Module) -> bool:
    return isinstance(weight := getattr(module, "down_proj", None), Tensor) and weight.dim() == 3


def _bytes(module: nn.Module) -> int:
    """Only layers with quantized weights keep them in buffers."""
    has_scales = isinstance(module, nn.Linear) or holds_experts(module)
    tensors = own_tensors(module).values() if has_scales else module.parameters(recurse=False)
    return sum(tensor.nbytes for tensor in unwrapped(tensors) if isinstance(tensor, Tensor))
