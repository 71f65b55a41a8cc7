"""`rope`, with the q/k norm before it and the cache write after it."""

from torch import Tensor

from fusewright.ops.dispatch import ProviderLike, dispatch
from fusewright.ops.op import Op, unsupported_cache
from fusewright.ops.rotary import inputs
from fusewright.ops.rotary.match import rounds
from fusewright.ops.rotary.spec import RopeCacheSpec, RopeSpec
from fusewright.ops.row.spec import Norm


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    norm_weights: tuple[Tensor, Tensor] | None = None,
    eps: float = 1e-6,
    write: tuple[Tensor, Tensor, Tensor, Tensor] | None = None,
    provider: ProviderLike = None,
) -> tuple[Tensor, Tensor]:
    """`q` and `k` of `[batch, heads, tokens, head_dim]`, rotated by `cos` and `sin`, which have one head.

    With `norm_weights`, each head first goes through RMSNorm. `write` is `(v, positions, k_cache, v_cache)`:
    both caches are then updated in place, and `k_cache` is returned for `k`.
    """
    norm = Norm(eps, rounding=q.dtype) if norm_weights else None
    operands = (q, k, *(norm_weights or (None, None)), cos, sin)
    if write is None:
        q, k = dispatch(RopeSpec(norm), operands, provider)
        return q, k
    v, positions, k_cache, v_cache = write
    (q,) = dispatch(RopeCacheSpec(norm), (*operands, v, positions, None, None, k_cache, v_cache), provider)
    return q, k_cache


ROPE = Op(RopeSpec, "run_rope", inputs.rope_inputs, inputs.examples, matchers=rounds)
ROPE_CACHE = Op(
    RopeCacheSpec,
    "run_rope",
    inputs.rope_inputs,
    unsupported=lambda _, target, *operands: unsupported_cache(target, *operands[-2:]),
)
