"""Decode for multi-head latent attention (MLA), on the cached latent itself.

Transformers expands the whole cache into heads at every step. Here the up-projection is absorbed instead:
its key half into the queries, and its value half into the result.
"""

from typing import Any

import torch
from torch import Tensor

from fusewright.compat.modules import hook_tables
from fusewright.models.modules import is_users_hook
from fusewright.ops.attn.library import LATENT_ATTENTION
from fusewright.ops.attn.spec import LatentAttentionSpec

EXPAND, PROJECTION = "expand_kv", "kv_b_proj"  # Transformers' names for the method, and for its layer
DEFERS = "_fusewright_defers_expansion"  # on a module that gives its attention the latent and the RoPE key


def expanded(module: Any, latent: Tensor, k_rope: Tensor) -> Any:
    return getattr(type(module), EXPAND)(module, latent, k_rope)


def is_watched(module: Any) -> bool:
    """A user's hook on the up-projection must still see it run."""
    return any(
        is_users_hook(hook) for table in hook_tables(getattr(module, PROJECTION)) for hook in table.values()
    )


def attend_absorbed(
    module: Any, query: Tensor, latent: Tensor, k_rope: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    layer, (batch, heads, _, head_dim) = getattr(module, PROJECTION), query.shape
    is_quantized = hasattr(layer, "expanded")
    weight = layer.expanded(query.dtype) if is_quantized else layer.weight.to(query.dtype)
    by_head, plain = weight.view(heads, -1, latent.shape[3]), head_dim - k_rope.shape[3]
    multiply = _summed_products if is_quantized and batch == 1 else _by_bmm
    absorbed = multiply(query[:, :, 0, :plain], by_head[:, :plain])
    operands = (absorbed[:, :, None], query[..., plain:], latent, k_rope, mask)
    (out,) = LATENT_ATTENTION(LatentAttentionSpec(scale), operands)
    return multiply(out[:, 0], by_head[:, plain:].mT)[:, None]


def _by_bmm(x: Tensor, matrices: Tensor) -> Tensor:
    """`[batch, heads, K]` by `[heads, K, N]`."""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)


def _summed_products(x: Tensor, matrices: Tensor) -> Tensor:
    """The same, in a form into which Inductor fuses the dequantization."""
    return (x[..., None].float() * matrices).sum(2).to(x.dtype)
