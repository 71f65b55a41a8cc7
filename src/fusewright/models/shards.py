"""Turns the layers that Transformers has sharded into plain layers on this rank's shards.

Merging, FP8 and fused experts then treat them like any other. A hook sums their outputs over the ranks,
and `state_dict()` gives DTensors again. A layer in any other style stays as Transformers made it.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.hooks import RemovableHandle

from fusewright.compat.distributed import local_tensor, named_group, summed_over
from fusewright.compat.modules import plain_forward
from fusewright.compat.tensor_parallel import drop_gradient_hooks, drop_style, style_of
from fusewright.models.modules import all_or_nothing
from fusewright.reporting.site import Reason

_ATTRIBUTE = "_fusewright_shard"
_LATE_BIAS = "bias_after_sum"
_EXPERT_STYLES = ("moe_tp_experts", "ep_dispatch_experts")


@dataclass
class _Shard:
    layouts: dict[str, tuple[Any, Any]]  # each parameter's mesh and placements
    group: str | None  # over which the outputs are summed
    hooks: list[RemovableHandle] = field(default_factory=list)


def _shard_of(module: nn.Module) -> _Shard | None:
    return vars(module).get(_ATTRIBUTE)


def is_sharded(module: nn.Module) -> bool:
    return _shard_of(module) is not None


def summing_group(module: nn.Module) -> str | None:
    return shard.group if (shard := _shard_of(module)) else None


def summing_groups(model: nn.Module) -> list[str]:
    """In an order that all ranks share."""
    return list(dict.fromkeys(filter(None, map(summing_group, model.modules()))))


def row_maxima(module: nn.Module, weight: Tensor) -> Tensor | None:
    """For a shard that holds only part of each row, the whole rows' largest magnitudes. Collective."""
    if (group := summing_group(module)) is None or weight.is_meta:
        return None
    largest = (
        torch.linalg.vector_norm(weight, math.inf, 1, keepdim=True).float().nan_to_num(math.inf, math.inf)
    )
    dist.all_reduce(largest, dist.ReduceOp.MAX, named_group(group))
    return largest


def agreed(verdict: Reason | None, group: str | None) -> Reason | None:
    """Any rank's refusal, since ranks that chose differently would compile different graphs. Collective."""
    if group is None:
        return verdict
    verdicts: list[Any] = [None] * named_group(group).size()
    dist.all_gather_object(verdicts, verdict, named_group(group))
    return next(filter(None, verdicts), None)


@contextlib.contextmanager
def on_shards(model: nn.Module, takes_global_ids: Callable[[nn.Module], bool]) -> Iterator[None]:
    """Inside, sharded layers are plain and communicate nothing.

    `takes_global_ids` says of a layer's experts whether, in the end, they read their `expert_map` themselves.
    """
    try:
        with all_or_nothing(model):
            _take_over(model)
        for hooks in (own.hooks for own in filter(None, map(_shard_of, model.modules()))):
            while hooks:
                hooks.pop().remove()
        yield
    finally:
        for module in model.modules():
            if (shard := _shard_of(module)) and shard.group and not shard.hooks:
                shard.hooks.append(module.register_forward_hook(functools.partial(_sum, shard.group)))
                if hasattr(module, "expert_map") and not takes_global_ids(module):
                    shard.hooks.append(module.register_forward_pre_hook(_to_local_ids))


def _take_over(model: nn.Module) -> None:
    found = [(block, child) for block in model.modules() for child in block.children() if _can_take(child)]
    if not found:
        return
    if not any(map(_shard_of, model.modules())):
        model.register_state_dict_post_hook(_as_dtensors)
        model.register_load_state_dict_pre_hook(_as_shards)
    model.requires_grad_(False)  # the backward pass would lack its collectives
    groups: dict[tuple[int, ...], str] = {}  # experts have a mesh of their own, often of the same ranks
    for block, module in found:
        _localize(block, module, groups)
    for module in model.modules():
        drop_gradient_hooks(module)
        if style_of(module) == "mla_kv_a_proj":  # it only sums gradients
            drop_style(module)


def _sharded(module: nn.Module) -> dict[str, DTensor]:
    return {name: p for name, p in module.named_parameters(recurse=False) if isinstance(p, DTensor)}


def _split_size(weight: Any) -> int:
    """The size of the dimension that is split. With 1, as for a scale of whole rows, all ranks need it."""
    placement = weight.placements[0]
    return 1 if placement.is_replicate() else int(weight.shape[placement.dim])


def _can_take(module: nn.Module) -> bool:
    """Shards must be equal, or the ranks might not prepare them alike."""
    style, weights = style_of(module), _sharded(module).values()
    if style in _EXPERT_STYLES:
        fits = len(inspect.signature(plain_forward(module)).parameters) >= 3  # tokens, ids and weights
    else:
        fits = style in ("colwise", "rowwise") and isinstance(module, nn.Linear)
    if not fits or any(weight.device_mesh.ndim > 1 for weight in weights):
        return False
    split = [weight for weight in weights if _split_size(weight) > 1]
    return bool(split) and all(_split_size(weight) % weight.device_mesh.size() == 0 for weight in split)


def _localize(block: nn.Module, module: Any, groups: dict[tuple[int, ...], str]) -> None:
    style, weights = style_of(module), _sharded(module)
    whole = next(weight for weight in weights.values() if _split_size(weight) > 1)
    group = whole.device_mesh.get_group()
    name = groups.setdefault(tuple(dist.get_process_group_ranks(group)), group.group_name)
    weights |= {
        key: weight.redistribute(placements=[Replicate()])
        for key, weight in weights.items()
        if _split_size(weight) == 1
    }
    layouts = {key: (weight.device_mesh, weight.placements) for key, weight in weights.items()}
    if style == "colwise":
        layouts.setdefault("weight_scale", layouts["weight"])  # which quantizing may add
    drop_style(module)
    vars(module)[_ATTRIBUTE] = _Shard(layouts, None if style == "colwise" else name)
    for key, weight in weights.items():
        setattr(module, key, nn.Parameter(local_tensor(weight), requires_grad=False))
    if style == "rowwise" and module.bias is not None:
        setattr(module, _LATE_BIAS, module.bias)
        module.bias = None
    if style in _EXPERT_STYLES and whole.placements[0].is_shard(0):
        own = len(whole) // group.size()
        ids = torch.arange(len(whole), dtype=torch.int32, device=whole.device) - group.rank() * own
        module.register_buffer("expert_map", ids.where((ids >= 0) & (ids < own), -1), persistent=False)
        for router in block.children():
            if style_of(router) == "ep_router":  # it would make the ids local first
                drop_style(router)


def _sum(group: str, module: nn.Module, _: Any, output: Tensor) -> Tensor:
    if output.requires_grad:
        raise RuntimeError("a sharded model is for inference once it is prepared; use torch.no_grad()")
    total, bias = summed_over(group, output), getattr(module, _LATE_BIAS, None)
    return total if bias is None else total + bias


def _to_local_ids(module: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Transformers' experts skip the id that follows their last."""
    x, ids, shares = args
    local = module.expert_map[ids].to(ids.dtype)
    return x, local.where(local >= 0, module.num_experts), shares.where(local >= 0, 0)


def _stored_shards(model: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, _Shard]]:
    for path, module in model.named_modules(prefix=prefix.removesuffix(".")):
        if shard := _shard_of(module):
            yield f"{path}.", module, shard


def _as_dtensors(model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for path, _module, shard in _stored_shards(model, prefix):
        if path + _LATE_BIAS in state:
            state[path + "bias"] = state.pop(path + _LATE_BIAS)
        for name, layout in shard.layouts.items():
            if path + name in state:
                state[path + name] = DTensor.from_local(state[path + name], *layout, run_check=False)


def _as_shards(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for path, module, shard in _stored_shards(model, prefix):
        for name, layout in shard.layouts.items():
            if isinstance(stored := state.get(path + name), DTensor):
                state[path + name] = stored.redistribute(*layout).to_local()
        if hasattr(module, _LATE_BIAS) and path + "bias" in state:
            state[path + _LATE_BIAS] = state.pop(path + "bias")
