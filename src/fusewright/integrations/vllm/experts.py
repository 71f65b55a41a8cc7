"""The expert kernels as vLLM's method for unquantized experts. vLLM routes, shards and reduces."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from fusewright.dtypes import dtype_name
from fusewright.integrations.vllm.direct import DirectKernels, Kernel, Layout
from fusewright.integrations.vllm.engine import kernels_for
from fusewright.ops.experts.library import MOE
from fusewright.ops.experts.op import ACTIVATIONS, act_and_mul_for
from fusewright.ops.experts.spec import MoeOperands, MoeSpec
from fusewright.ops.weight import QuantWeight


class FusewrightExperts(UnquantizedFusedMoEMethod):
    """Where no kernel of ours is chosen, it is vLLM's own method."""

    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        self._direct = kernels_for("moe")
        self._kernel: Kernel | None = None

    def process_weights_after_loading(self, layer: Any) -> None:
        self._kernel = _choose(self._direct, layer) if self._direct else None
        if self._kernel is None:  # vLLM may reorder the weights for its own kernel
            super().process_weights_after_loading(layer)

    @property
    def is_monolithic(self) -> bool:
        return self._kernel is None and super().is_monolithic

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self._kernel is None:
            return super().apply(layer, x, topk_weights, topk_ids, *args, **kwargs)
        return self._kernel(*_operands(layer, x, topk_weights, topk_ids))[0]


def _operands(layer: Any, x: Any, router_weights: Any, ids: Any) -> tuple[Any, ...]:
    gate_up, down = (
        QuantWeight(getattr(layer, f"{name}_weight"), bias=getattr(layer, f"{name}_bias", None))
        for name in ("w13", "w2")
    )
    return MoeOperands(x, None, router_weights, ids, layer.expert_map, None, gate_up, down).flat()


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


def _choose(direct: DirectKernels, layer: Any) -> Kernel | None:
    weight, activation = layer.w13_weight, layer.activation.value
    on_input, sharded = layer.apply_router_weight_on_input, layer.expert_map is not None
    traits = {"biases": layer.moe_config.has_bias, "sharded": sharded, "weight on input": on_input}
    facts = [" x ".join(map(str, weight.shape)), dtype_name(weight.dtype), f"top {layer.top_k}", activation]
    name = f"moe({', '.join([*facts, *filter(traits.get, traits)])})"
    if unsupported := _unsupported_reason(layer):
        direct.decline(name, "moe", unsupported)
        return None
    per_token: list[Layout] = [
        (weight.dtype, [None, weight.shape[2]]),
        (torch.float32, [None, layer.top_k]),
        (torch.int32, [None, layer.top_k]),
    ]
    given = _operands(layer, *per_token)
    layouts = [
        (item.dtype, item.shape) if isinstance(item, Tensor) else item for item in given if item is not None
    ]
    spec = MoeSpec(weight.dtype, act_and_mul_for(activation), "float", activation == "swigluoai", on_input)

    def experts(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        return MOE.op(*[None if item is None else next(remaining) for item in given], *MOE.options(spec))

    return direct.choose(name, experts, *layouts)


def offer() -> None:
    UnquantizedFusedMoEMethod.register_oot(FusewrightExperts)
