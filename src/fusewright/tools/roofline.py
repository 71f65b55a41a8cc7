"""What the memory allows."""

import functools

import torch

from fusewright import timing
from fusewright.target import default_device


@functools.cache
def memory_bandwidth() -> float:
    """Bytes read and written a second, by an elementwise kernel. A copy would become a slower memcpy."""
    device = default_device()
    source = torch.randn(2**26 if device.type == "cpu" else 2**28, device=device)
    work = functools.partial(torch.add, source, 1.0, out=torch.empty_like(source))
    if device.type == "cpu":
        return 2 * source.nbytes / min(timing.wall_seconds(work) for _ in range(4))
    return 2 * source.nbytes / timing.seconds(work, repeats=4)
