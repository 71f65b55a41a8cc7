"""The launcher that gives a router's choice the form that AITER's experts need."""

import torch
from torch import Tensor

from fusewright.ops.experts.spec import MoeOperands
from fusewright.ops.launch import contiguous, launch_options, on_device, power_of_two
from fusewright.providers.aiter.kernel import slots_kernel
from fusewright.target import Target


def distinct_slots(target: Target, given: MoeOperands) -> tuple[Tensor, Tensor, Tensor | None]:
    """fp32 weights, int32 local ids, and for an `expert_map` the mask of the ids that count.

    AITER's sort tests no id's range, and counts an expert once however often a token names it. So equal ids
    become one slot, and a slot left without an expert gets weight zero and an expert that its token does not
    use. Under a map that is one more expert, which is masked, and there is one more slot, as AITER expects.
    """
    (tokens, k), experts, table = given.ids.shape, len(given.gate_up.weight), given.expert_map
    slots = min(k, experts) + (table is not None)
    weights, ids = (given.ids.new_empty([tokens, slots], dtype=t) for t in (torch.float32, torch.int32))
    mask = None if table is None else ids.new_empty(experts + 1)
    rows = 1 if target.is_gpu else 64  # the interpreter's cost is per program
    routing = (given.ids.contiguous(), contiguous(table), given.id_count, experts)
    tensors = (given.router_weights.contiguous(), weights, ids, mask)
    sizes = (tokens, k, slots, rows, power_of_two(experts + 1))
    grid, options = (-(-tokens // rows),), launch_options(target, 1)
    with on_device(ids):
        slots_kernel[grid](*routing, *tensors, *sizes, target.overlaps_launches, **options)
    return weights, ids, mask
