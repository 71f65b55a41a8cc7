"""What Transformers' tensor-parallel plans leave on a model, and how to ask for one."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from fusewright.compat.private import private

ALL_PARALLEL_STYLES: Any = private("distributed.tensor_parallel:ALL_PARALLEL_STYLES")
_COMPRESSOR = "compressed_tensors.compressors.model_compressors.model_compressor"
_HAS_EXPERT_MESH = any(field.name == "ep_size" for field in dataclasses.fields(DistributedConfig))


def _wrapper(module: nn.Module) -> dict[str, Any]:
    forward = vars(module).get("forward")
    if inspect.isfunction(forward) and forward.__name__ in ("tp_forward", "ep_forward"):
        return dict(inspect.getclosurevars(forward).nonlocals)
    return {}


def style_of(module: nn.Module) -> str | None:
    """The plan's name for the style that wraps the module's `forward`, if all ranks hold the same tokens."""
    cells = _wrapper(module)
    if not cells or not getattr(cells.get("implementation"), "shares_batch", True):
        return None
    return next(
        (name for name in ALL_PARALLEL_STYLES if ALL_PARALLEL_STYLES[name] is cells.get("self")), None
    )


def drop_style(module: nn.Module) -> None:
    cells = _wrapper(module)
    inner: Callable[..., Any] = cells.get("original_forward") or cells["implementation"].experts_forward
    del vars(module)["forward"]
    if getattr(inner, "__func__", None) is not type(module).forward:
        module.forward = inner


def drop_gradient_hooks(module: nn.Module) -> None:
    """Before 5.27, a plan's hook on the q and k norms breaks the graph, even under `no_grad`."""
    for key, hook in list(module._backward_hooks.items()):
        if getattr(hook, "__name__", None) == "_all_reduce_grads":
            del module._backward_hooks[key]


def layers_built_alone(config: Any) -> contextlib.AbstractContextManager[Any]:
    """compressed-tensors would share out the building of its empty layers, which fails on one rank and
    hangs the others.
    """
    stored = getattr(config, "quantization_config", None)
    if not isinstance(stored, dict) or stored.get("quant_method") != "compressed-tensors":
        return contextlib.nullcontext()
    return mock.patch(f"{_COMPRESSOR}.is_distributed", return_value=False, create=True)


def distributed_config(config: Any, ranks: int) -> Any:
    """The model's own plans for `ranks`, with whole experts on each rank where it has a plan for that."""
    text = config.get_text_config()
    if not text.base_model_ep_plan:
        return DistributedConfig(tp_size=ranks)
    if _HAS_EXPERT_MESH:
        return DistributedConfig(
            tp_size=ranks, ep_size=ranks, tp_plan=None if text.base_model_tp_plan else {}
        )
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    return DistributedConfig(tp_size=ranks, tp_plan=skeleton._tp_plan | skeleton._ep_plan)
