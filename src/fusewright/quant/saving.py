"""A state dict's packed weights, in the layout and under the names of their checkpoint."""

from torch import Tensor, nn

from fusewright.errors import ModelError
from fusewright.models.shards import is_sharded
from fusewright.quant import packed_experts, stored
from fusewright.quant.packed_linear import BUFFERS, PackedLinear
from fusewright.quant.schemes import Scheme


def rename_as_stored(model: nn.Module, state: dict[str, Tensor], *_: object) -> None:
    """They go to the host, since the GPU may have no room for all of them twice."""
    for path, module in model.named_modules():
        packing = packed_experts.packing_of(module)
        if not (packing or isinstance(module, PackedLinear)):
            continue
        if is_sharded(module):
            raise ModelError(f"{path} is packed and sharded; save a model that is loaded on one rank")
        names = [name for name in (*module._parameters, *module._buffers) if f"{path}.{name}" in state]
        own = {name: state.pop(f"{path}.{name}") for name in names if name in _packed_names(module)}
        if isinstance(module, PackedLinear):
            tensors = {
                role: own[name] for role, name in (BUFFERS | {"weight": "weight"}).items() if name in own
            }
            state |= _written(path, tensors, module.scheme)
        elif packing:
            state |= _experts(
                path,
                packing,
                {
                    name: packed_experts.tensors_of(module, name, packing.transposed, own)
                    for name in packing.schemes
                },
            )


def _packed_names(module: nn.Module) -> set[str]:
    if packing := packed_experts.packing_of(module):
        return {
            *packing.schemes,
            *(f"{name}_{own}" for name in packing.schemes for own in packed_experts.BUFFERS.values()),
        }
    return {"weight", *BUFFERS.values()}


def _experts(
    path: str, packing: packed_experts.Packing, tensors: dict[str, stored.Tensors]
) -> dict[str, Tensor]:
    if packing.layer_names is None:
        layers = [(name, own, packing.schemes[name]) for name, own in tensors.items()]
    else:
        schemes = {
            kind: scheme
            for name, scheme in packing.schemes.items()
            for kind in packed_experts.PROJECTIONS[name]
        }
        experts = enumerate(packed_experts.separate(tensors))
        layers = [
            (f"{i}.{packing.layer_names[kind]}", own, schemes[kind])
            for i, expert in experts
            for kind, own in expert.items()
        ]
    return {
        key: tensor
        for name, own, scheme in layers
        for key, tensor in _written(f"{path}.{name}", own, scheme).items()
    }


def _written(name: str, own: stored.Tensors, scheme: Scheme) -> dict[str, Tensor]:
    suffixes = stored.LAYOUTS[scheme.layout].suffixes
    return {
        name + suffixes[role]: tensor.to("cpu", copy=True)
        for role, tensor in stored.write(own, scheme).items()
    }
