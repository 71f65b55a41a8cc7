"""A rank's part of packed weights. Transformers shards the values, and their scales follow them here."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from fusewright.errors import ModelError
from fusewright.quant import packed_experts
from fusewright.quant.packed_linear import BUFFERS, PackedLinear


def local_part(whole: Tensor, like: Any, placement: Any = None) -> Tensor:
    """A copy of this rank's part, if `like` is sharded. Nothing is communicated."""
    if not isinstance(like, DTensor):
        return whole
    placements = like.placements if placement is None else [placement]
    return distribute_tensor(whole, like.device_mesh, placements, src_data_rank=None).to_local().clone()


def shard_companions(module: Any, path: str) -> None:
    if isinstance(module, PackedLinear):
        weights, transposed = {"weight": BUFFERS}, False
    elif packing := packed_experts.packing_of(module):
        suffixes, transposed = packed_experts.BUFFERS.items(), packing.transposed
        weights = {name: {role: f"{name}_{suffix}" for role, suffix in suffixes} for name in packing.schemes}
    else:
        return
    for name, buffers in weights.items():
        weight = getattr(module, name)
        if not isinstance(weight, DTensor) or weight.placements[0].is_replicate():
            continue
        placement: Any = weight.placements[0]
        dim, ranks = placement.dim % weight.dim(), weight.device_mesh.size()
        if transposed and dim > 0:
            raise ModelError(
                f"{path}.{name} is quantized and transposed, so ranks can take only whole experts"
            )
        is_k, is_dense = dim == weight.dim() - 1, weight.dim() == 2
        follows = {
            "global_scale": not is_k,
            "order": is_k if is_dense else dim == 0,
            "input_scale": dim == 0 and not is_dense,
        }
        for role, buffer in buffers.items():
            tensor = getattr(module, buffer)
            if tensor is None or not follows.get(role, True) or tensor.shape[dim] == 1:
                continue
            if tensor.shape[dim] % (ranks * getattr(placement, "split_factor", 1)):
                raise ModelError(
                    f"{ranks} ranks cannot share the {tensor.shape[dim]} groups or rows of {path}.{buffer}"
                )
            setattr(
                module,
                buffer,
                local_part(tensor, weight, Shard(dim) if type(placement) is Shard else placement),
            )
            if role == "order" and is_dense:
                module.gathers_over = (weight.device_mesh.get_group().group_name, ranks)
