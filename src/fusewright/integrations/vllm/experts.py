"""The expert kernels, in place of those that vLLM's method would use. vLLM routes, shards and reduces."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from fusewright.dtypes import dtype_name
from fusewright.errors import ConfigError
from fusewright.integrations.vllm.direct import DirectKernels, Kernel, Layout
from fusewright.integrations.vllm.engine import kernels_for
from fusewright.integrations.vllm.expert_weights import PROJECTIONS, read_experts
from fusewright.integrations.vllm.weights import Held, Kept, Read, require_fresh_weights
from fusewright.ops.experts.library import MOE
from fusewright.ops.experts.op import ACTIVATIONS, act_and_mul_for
from fusewright.ops.experts.spec import MoeOperands, MoeSpec
from fusewright.ops.weight import WEIGHT_ONLY

_KEEP_LAYOUT = ("TRITON", "VLLM_CUTLASS")  # vLLM's backends that read weights as they are stored
_MOST_TOKENS = 2048  # of a step that ours takes beside theirs, which can be faster above
# Traits of vLLM's kernel, which its layer would act on.
_TRAITS = ("is_monolithic", "skip_forward_padding", "has_unpadded_output", "accepts_quantized_input")


class _Offered(FusedMoEMethodBase):
    """Comes before one of vLLM's methods, which stays as it is where no kernel of ours is chosen."""

    _direct: DirectKernels
    _kernel: Kernel | None = None
    _held: list[Held]

    @property
    def _is_alone(self) -> bool:
        """vLLM's kernel is not set up, so ours takes every step."""
        return self._kernel is not None and not self._direct.by_default

    def process_weights_after_loading(self, layer: Any) -> None:
        self._kernel = None
        try:
            require_fresh_weights("moe", Kept if self._direct.by_default else ConfigError)
            if unsupported := _unsupported_reason(layer):
                raise Kept(unsupported)
            found = read_experts(self, layer, self._direct.target)
            if self._direct.by_default:
                _require_shared_weights(self, layer, found)
        except Kept as why:
            self._direct.decline(f"moe({type(self).__name__}, {why})", "moe", str(why))
        else:
            if kernel := _choose(self._direct, layer, found):
                self._kernel, self._held = kernel, [projection.held for projection in found]
        if self._is_alone:
            for projection in found:
                projection.install(layer)
        else:
            super().process_weights_after_loading(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """Theirs describes tensors that its repacking would have made."""
        return FUSED_MOE_UNQUANTIZED_CONFIG if self._is_alone else super().get_fused_moe_quant_config(layer)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self._kernel is None or (not self._is_alone and self._is_left(len(x))):
            return super().apply(layer, x, topk_weights, topk_ids, *args, **kwargs)
        gate_up, down = (own.of(layer, bias) for own, bias in zip(self._held, _biases(layer), strict=True))
        x_scale, hidden_scale = (own.tensor(layer, "input_scale") for own in self._held)
        given = MoeOperands(x, x_scale, topk_weights, topk_ids, layer.expert_map, hidden_scale, gate_up, down)
        return self._kernel(*given.flat())[0]

    def _is_left(self, tokens: int) -> bool:
        return tokens > _MOST_TOKENS or tokens in self._direct.host_bound


def _biases(layer: Any) -> list[Any]:
    return [getattr(layer, f"{name}_bias", None) for name in PROJECTIONS]


def _require_shared_weights(method: Any, layer: Any, found: list[Read]) -> None:
    """By default, vLLM's kernel must be able to stand beside ours."""
    pairs = ((own.held.tensor(layer, role), read) for own in found for role, read in own.tensors.items())
    if found[0].held.format in WEIGHT_ONLY or any(stored.shape != read.shape for stored, read in pairs):
        raise Kept("ours would rearrange its weights, and so take long steps too; kernels=moe asks for that")
    backend = (getattr(method, "fp8_backend", None) or method.unquantized_backend).name
    if backend not in _KEEP_LAYOUT:
        raise Kept(f"ours was not measured beside {backend}; kernels=moe asks for it")


def _unsupported_reason(layer: Any) -> str | None:
    moe = layer.moe_config
    spread = moe.moe_parallel_config
    if layer.activation.value not in ACTIVATIONS:
        return f"its activation is {layer.activation.value}"
    if any(option is not None for option in (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)):
        return "its activation has a limit, steepness or offset of its own"
    if spread.dp_size > 1 or spread.pcp_size > 1 or spread.is_sequence_parallel or spread.enable_eplb:
        return "tokens or experts move between ranks"
    if moe.is_lora_enabled:
        return "LoRA is on"
    if layer.expert_map_manager.num_fused_shared_experts:
        return "shared experts are stored among the routed ones"
    return None


def _choose(direct: DirectKernels, layer: Any, found: list[Read]) -> Kernel | None:
    dtype, activation = layer.params_dtype, layer.activation.value
    gate_up, down = (own.with_bias(bias) for own, bias in zip(found, _biases(layer), strict=True))
    on_input, sharded = layer.apply_router_weight_on_input, layer.expert_map is not None
    traits = {"biases": down.bias is not None, "sharded": sharded, "weight on input": on_input}
    traits[f"up to {_MOST_TOKENS} tokens"] = direct.by_default
    facts = [str(found[0]), f"inputs {dtype_name(dtype)}", f"top {layer.top_k}", activation]
    name = f"moe({', '.join([*facts, *filter(traits.get, traits)])})"
    per_token: list[Any] = [
        (dtype, [None, gate_up.size_k]),
        (torch.float32, [None, layer.top_k]),
        (torch.int32, [None, layer.top_k]),
    ]
    x_scale, hidden_scale = (own.tensors.get("input_scale") for own in found)
    given = MoeOperands(
        per_token[0], x_scale, per_token[1], per_token[2], layer.expert_map, hidden_scale, gate_up, down
    ).flat()
    layouts: list[Layout] = [
        (item.dtype, item.shape) if isinstance(item, Tensor) else item for item in given if item is not None
    ]
    spec = MoeSpec(dtype, act_and_mul_for(activation), down.format, activation == "swigluoai", on_input)

    def experts(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        return MOE.op(*[None if item is None else next(remaining) for item in given], *MOE.options(spec))

    return direct.choose(name, experts, *layouts)


def _off_under_ours(trait: Any) -> property:
    """Without `super`, whose properties torch 2.11 cannot trace."""
    read = getattr(trait, "fget", lambda _: trait)
    return property(lambda self: self._kernel is None and read(self))


@functools.cache
def _offered(kind: Any) -> type:
    """Under the same name, by which vLLM's loader tells methods apart. Pickle finds it here."""
    traits = {name: _off_under_ours(getattr(kind, name)) for name in _TRAITS if hasattr(kind, name)}
    made = globals()[kind.__name__] = type(kind.__name__, (_Offered, kind), {"__module__": __name__} | traits)
    return made


def offer() -> None:
    """vLLM has no table of methods for quantized experts."""
    choose_method = RoutedExperts._get_quant_method

    def choose_and_offer(layer: Any, *args: Any, **kwargs: Any) -> Any:
        method = choose_method(layer, *args, **kwargs)
        if direct := kernels_for("moe"):
            method.__class__, method._direct = _offered(method.__class__), direct
        return method

    RoutedExperts._get_quant_method = choose_and_offer
