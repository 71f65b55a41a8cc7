"""What the memory allows."""

import functools
from typing import Any

import torch
from torch import nn

from fusewright import timing
from fusewright.hf.experts.adapters import expert_modules
from fusewright.target import default_device

_TOP_K = ("num_experts_per_tok", "top_k_experts")


@functools.cache
def memory_bandwidth() -> float:
    """Bytes read and written a second, by an elementwise kernel. A copy would become a slower memcpy."""
    device = default_device()
    source = torch.randn(2**26 if device.type == "cpu" else 2**28, device=device)
    work = functools.partial(torch.add, source, 1.0, out=torch.empty_like(source))
    if device.type == "cpu":
        return 2 * source.nbytes / min(timing.wall_seconds(work) for _ in range(4))
    return 2 * source.nbytes / timing.seconds(work, repeats=4)


def weight_bytes(model: Any) -> int | None:
    """Those that one token reads on this rank. `None` if the share of the experts is not known."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    top_k = next((count for name in _TOP_K if type(count := getattr(config, name, None)) is int), None)
    experts = {found[-1] for found in expert_modules(model)}
    if experts and not top_k:
        return None
    read = [module for module in decoder.modules() if not isinstance(module, nn.Embedding)]
    total = 0.0
    for module in dict.fromkeys(filter(None, [*read, model.get_output_embeddings()])):
        for weight in module.parameters(recurse=False):
            share = top_k / len(weight) if top_k and module in experts and weight.dim() > 1 else 1
            total += share * getattr(weight, "to_local", lambda own=weight: own)().nbytes
    return round(total)
