"""Gives a model's experts and routers a `forward` that calls our ops. Each is found by its structure."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusewright import ops
from fusewright.compat.loader import expert_layer_names
from fusewright.compat.modules import is_adapter
from fusewright.compat.transformers import loads_as_separate_experts
from fusewright.dtypes import PLAIN_DTYPES
from fusewright.hf.experts.layout import LayoutChooser, set_shuffle, shuffle_of, takes_shuffled
from fusewright.hf.experts.probe import (
    Experts,
    Router,
    identify_dense_block,
    identify_experts,
    identify_router,
)
from fusewright.models.modules import all_or_nothing
from fusewright.models.record import Record
from fusewright.models.weights import holds_experts
from fusewright.ops.dispatch import needs_gradients
from fusewright.ops.experts.op import run_experts
from fusewright.ops.experts.spec import MoeOperands, MoeSpec
from fusewright.ops.region import switched_off
from fusewright.ops.router.op import ROUTE
from fusewright.ops.spec import Call
from fusewright.providers.resolve import providers_for
from fusewright.quant import expert_lists
from fusewright.quant import experts as quant_experts
from fusewright.quant.checkpoint import WIDE_INPUTS
from fusewright.quant.packed_experts import (
    LAYER_NAMES,
    PROJECTIONS,
    Packing,
    has_foreign_forward,
    packing_of,
    projections_of,
)
from fusewright.quant.schemes import Scheme
from fusewright.reporting.site import Code, Reason, RejectedProvider
from fusewright.target import Target

_KIND = "_fusewright_kind"


def adapt_experts(model: nn.Module, target: Target, record: Record, scheme: Scheme | None) -> None:
    for block in filter(_routers, model.modules()):
        for listed in filter(expert_lists.can_stack, block.children()):
            with all_or_nothing(listed):
                expert_lists.stack(listed)
    layouts = LayoutChooser(target, record)
    for path, block, name, module in expert_modules(model):
        quant_experts.choose_inputs(module, target)
        found = vars(module).get(_KIND) or _unsupported_reason(block, module, record)
        found = found or _identify(block, name, module)
        if isinstance(found, Reason):
            _decline(module, path, record, found)
            continue
        is_new, is_quantized = not is_adapted(module), quant_experts.is_quantized(module)
        if is_new and (
            unwanted := _unwanted(
                _empty_call(model, block, module, found), is_quantized or bool(scheme), target, record
            )
        ):
            _decline(module, path, record, *unwanted)
            continue
        with all_or_nothing(block):
            if scheme and not is_quantized:
                set_shuffle(module, found.transposed, 0)
                if scheme.format == "fp8":
                    quant_experts.quantize(module, found.transposed, path, record)
                elif module.down_proj.dtype in PLAIN_DTYPES:
                    names = stored_layer_names(model, module)
                    quant_experts.pack(
                        module,
                        Packing(dict.fromkeys(projections_of(module), scheme), found.transposed, names),
                        path,
                        record,
                    )
            if packing := packing_of(module):
                record.enter(packing.scheme.format, path)
                if packing.scheme.wide_inputs:
                    record.note(WIDE_INPUTS)
            quant_experts.use_type(module, found.transposed, target)
            if is_new:
                record.forget("moe", path)
                _install(block, module, found)
                routers = [] if found.weight_on_input else _routers(block)
                for child, router in routers if record.config.enabled("fuse_route") else ():
                    _adapt_router(router, f"{path.removesuffix(name)}{child}", record)
        with all_or_nothing(module):
            layouts.arrange(module, found.transposed, path, *_empty_call(model, block, module, found))


def _decline(module: Any, path: str, record: Record, reason: Reason, *rejected: Any) -> None:
    record.enter("moe", path, reason, *rejected)
    if packing_of(module):
        message = f"quantized experts are dequantized at every call, which is slow: {reason.message}"
        record.note(Reason(Code.SLOW_PATH, message), warn=True)


def stored_layer_names(model: Any, module: Any) -> dict[str, str] | None:
    """What this architecture's quantized checkpoints call each expert's layers, if they have such."""
    if loads_as_separate_experts(module):
        return {kind: names[0] for kind, names in LAYER_NAMES.items()}
    known = expert_layer_names(model)
    found = {kind: name for kind, names in LAYER_NAMES.items() for name in names if name in known}
    return (
        found
        if found.keys() >= {kind for name in projections_of(module) for kind in PROJECTIONS[name]}
        else None
    )


def is_adapted(module: nn.Module) -> bool:
    return _KIND in vars(module)


def adapted_experts(model: nn.Module) -> Iterator[tuple[MoeSpec, MoeOperands]]:
    """For each layer whose experts run through our op, a call with no tokens."""
    for _, block, _, module in expert_modules(model):
        if kind := vars(module).get(_KIND):
            yield _empty_call(model, block, module, kind)


def expert_modules(model: nn.Module) -> list[tuple[str, nn.Module, str, Any]]:
    """Each with its path, its parent and its name there."""
    return [
        (f"{path}.{name}".lstrip("."), block, name, module)
        for path, block in model.named_modules()
        for name, module in block.named_children()
        if holds_experts(module)
    ]


def _routers(block: nn.Module) -> list[tuple[str, Any]]:
    return [
        (name, child)
        for name, child in block.named_children()
        if type(getattr(child, "top_k", None)) is int
        and type(weight := getattr(child, "weight", None)) is nn.Parameter
        and weight.dim() == 2
    ]


def _unsupported_reason(block: nn.Module, module: Any, record: Record) -> Reason | None:
    weights = [getattr(module, name) for name in projections_of(module)]
    why = None
    if len(weights) != 2:
        return Reason(Code.UNSUPPORTED, "the experts have no fused gate_up_proj or up_proj")
    if isinstance(module, nn.ModuleList):  # stacked above
        return None
    if is_adapter(block):
        why = "it is wrapped in an adapter; merge the adapter into the weights first"
    elif any(type(weight) is not nn.Parameter for weight in weights):
        why = f"its weight is a {type(weights[0]).__name__}"
    elif weights[0].is_meta and not record.weightless:
        why = "its weight is offloaded; load the model onto one device"
    elif has_foreign_forward(module):
        why = "its forward has been replaced"
    elif any(True for child in module.children() for _ in child.parameters()):
        why = "it holds further layers"
    return Reason(Code.SKIPPED, why) if why else None


def _identify(block: nn.Module, name: str, module: Any) -> Experts | Reason:
    found, routers = identify_experts(module), _routers(block)
    others = [child for child, _ in block.named_children() if child not in (name, *dict(routers))]
    if isinstance(found, Reason) and len(routers) == 1 and len(others) <= 1 and "forward" not in vars(block):
        whole = identify_dense_block(block, name, routers[0][0], others[0] if others else None)
        return found if isinstance(whole, Reason) else whole
    return found


def _unwanted(
    call: tuple[MoeSpec, MoeOperands], is_quantized: bool, target: Target, record: Record
) -> tuple[Reason, tuple[RejectedProvider, ...]] | None:
    """Experts that no provider takes are faster as Transformers runs them, unless they are quantized."""
    if not record.config.enabled("fuse_moe"):
        return switched_off("fuse_moe"), ()
    spec, operands = call[0], call[1].flat()
    try:
        spec.validate(*operands)
    except ValueError as error:
        return Reason(Code.UNSUPPORTED, str(error)), ()
    rejected = []
    for provider in providers_for(record.config.providers, target):
        reason = provider.declines(Call(spec, operands, target))
        if reason is None or takes_shuffled(provider, spec, quant_experts.as_native(call[1], target), target):
            return None
        rejected.append(RejectedProvider(provider.name, reason))
    if rejected:
        return rejected[0].reason, tuple(rejected)
    none = Reason(Code.NO_PROVIDER, f"no provider is faster than Transformers' experts on {target.name}")
    return None if is_quantized else (none, ())


def _empty_call(
    model: nn.Module, block: nn.Module, module: Any, kind: Experts
) -> tuple[MoeSpec, MoeOperands]:
    k = next((router.top_k for _, router in _routers(block)), 1)
    weights = itertools.chain([module.down_proj], model.parameters())
    dtype = next(weight.dtype for weight in weights if weight.dtype in PLAIN_DTYPES)
    hidden = module.down_proj.shape[2 if kind.transposed else 1]
    x, shares, ids = (
        module.down_proj.new_empty(0, size, dtype=own)
        for size, own in ((hidden, dtype), (k, dtype), (k, torch.int64))
    )
    return _call(module, kind, x, ids, shares)


def _call(module: Any, kind: Experts, x: Tensor, ids: Tensor, shares: Tensor) -> tuple[MoeSpec, MoeOperands]:
    spec, given = quant_experts.with_scales(module, *kind.call(module, x, ids, shares))
    spec = replace(spec, shuffle=shuffle_of(module))
    return spec, given._replace(expert_map=getattr(module, "expert_map", None))


def _install(block: nn.Module, module: Any, kind: Experts) -> None:
    """The kernels read fastest along K, so transposed weights get new strides for their shape."""
    for name in projections_of(module) if kind.transposed else ():
        weight = getattr(module, name)
        weight.data = weight.data.mT.contiguous().mT
    vars(module)[_KIND] = kind
    if not kind.weight_on_input:
        module.forward = functools.partial(_experts_forward, module, kind)
        return
    router = _routers(block)[0][1]
    shared = [child for child in block.children() if child is not module and child is not router]
    vars(block)["forward"] = functools.partial(_block_forward, block, kind, module, router, tuple(shared))


def _adapt_router(module: Any, path: str, record: Record) -> None:
    replaced = Reason(Code.SKIPPED, "its forward has been replaced")
    found = replaced if "forward" in vars(module) else identify_router(module)
    if isinstance(found, Reason):
        record.enter("route", path, found)
    else:
        module.forward = functools.partial(_router_forward, module, found)


def _trains(module: Any, x: Tensor, weight: Tensor) -> bool:
    """Then the module's own code runs, unless its weights are quantized."""
    learns = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return bool(weight.dtype in PLAIN_DTYPES and (learns or module.training))


def _is_whole(experts: Any) -> bool:
    """The module's own code needs all the experts, unshuffled."""
    return not (hasattr(experts, "expert_map") or shuffle_of(experts))


def _experts_forward(
    module: Any, kind: Experts, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor
) -> Any:
    if _trains(module, hidden_states, module.down_proj) and _is_whole(module):
        return type(module).forward(module, hidden_states, *args, **kwargs)
    ids, shares = sorted((*args, *kwargs.values()), key=lambda tensor: tensor.is_floating_point())
    return _run(module, kind, hidden_states, ids, shares)


def _run(module: Any, kind: Experts, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    """Under autocast, tokens may come in another dtype than the weights have."""
    if (
        torch.compiler.is_dynamo_compiling()
        and needs_gradients([x, shares])
        and quant_experts.is_quantized(module)
    ):
        return _run_eagerly(module, kind, x, ids, shares)
    if (order := getattr(module, f"{projections_of(module)[0]}_order", None)) is not None:
        return _in_activation_order(module, kind, x, ids, shares, order)
    dtype = module.down_proj.dtype if module.down_proj.dtype in PLAIN_DTYPES else x.dtype
    return run_experts(*_call(module, kind, x.to(dtype), ids, shares)).to(x.dtype)


def _in_activation_order(
    module: Any, kind: Experts, x: Tensor, ids: Tensor, shares: Tensor, order: Tensor
) -> Tensor:
    """Each expert has its own order of columns, so each slot goes in as a token."""
    local = module.expert_map[ids] if hasattr(module, "expert_map") else ids
    rows = x[:, None].expand(-1, ids.shape[1], -1).gather(2, order[local.clamp(0, len(order) - 1)].long())
    out = run_experts(*_call(module, kind, rows.flatten(0, 1), ids.reshape(-1, 1), shares.reshape(-1, 1)))
    return out.view(rows.shape).sum(1)


# Their gradients break the graph, which torch 2.11 cannot do while it holds the op's operands.
_run_eagerly = torch.compiler.disable(_run)


def _block_forward(
    block: Any, kind: Experts, experts: Any, router: Any, shared: tuple[Any, ...], hidden_states: Tensor
) -> Any:
    if _trains(block, hidden_states, experts.down_proj) and _is_whole(experts):
        return type(block).forward(block, hidden_states)
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    logits = router(x)[1]
    shares, ids = ops.route(logits, router.top_k, scoring="sigmoid")
    out = _run(experts, kind, x, ids, shares)
    return (shared[0](x) + out if shared else out), logits


def _router_forward(module: Any, router: Router, hidden_states: Tensor) -> Any:
    if _trains(module, hidden_states, module.weight):
        return type(module).forward(module, hidden_states)
    x, spec = hidden_states.reshape(-1, hidden_states.shape[-1]), router.spec
    operands: list[Any] = [x, module.weight, getattr(module, "bias", None)]
    if router.multiplies_in_fp32:
        operands = [None if tensor is None else tensor.float() for tensor in operands]
    logits = F.linear(*operands)
    spec = replace(spec, dtype=torch.float32 if router.fp32_weights else x.dtype)
    weights, ids = ROUTE(spec, (logits, None if router.bias is None else getattr(module, router.bias)))
    results = (logits.float() if router.fp32_logits else logits, weights, ids)
    return tuple(results[index] for index in router.order)
