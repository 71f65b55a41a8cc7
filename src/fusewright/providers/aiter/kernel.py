"""Each token's experts, listed once each. `slots.py` says why."""

import triton
import triton.language as tl

from fusewright.ops.kernel import await_inputs
from fusewright.ops.router.kernel import local_experts


@triton.jit(do_not_specialize=["id_count", "expert_count", "token_count"])
def slots_kernel(
    ids, expert_map, id_count, expert_count, router_weights, out_weights, out_ids, mask, token_count,
    K: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A lane is an expert. The chosen ones take the first slots, and the others fill what is left."""
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    experts, live = tl.arange(0, SPAN)[None, :], tokens < token_count
    await_inputs(OVERLAP)
    shares, chosen = tl.zeros((ROWS, SPAN), tl.float32), tl.zeros((ROWS, SPAN), tl.int32)
    for slot in tl.static_range(K):
        pairs = tokens * K + slot
        own = local_experts(ids, expert_map, pairs, live, id_count, expert_count) == experts
        shares += tl.where(own, tl.load(router_weights + pairs, live, other=0.0).to(tl.float32), 0.0)
        chosen |= own.to(tl.int32)
    earlier = tl.cumsum(chosen, 1)
    slots = tl.where(chosen != 0, earlier - 1, tl.sum(chosen, 1, keep_dims=True) + experts - earlier)
    listed = tl.where((chosen != 0) | (mask is None), experts, expert_count)
    tl.store(out_weights + tokens * SLOTS + slots, shares, live & (slots < SLOTS))
    tl.store(out_ids + tokens * SLOTS + slots, listed, live & (slots < SLOTS))
    if mask is not None:
        if tl.program_id(0) == 0:
            tl.store(mask + experts, (experts < expert_count).to(tl.int32), experts <= expert_count)
