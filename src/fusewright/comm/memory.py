"""Memory that every rank of a group can address."""

import socket
import tempfile
from pathlib import Path

import torch

from fusewright.comm.rendezvous import Refused, Rendezvous
from fusewright.compat.distributed import symmetric_addresses, symmetric_bytes


def shared_zeros(rendezvous: Rendezvous, count: int) -> tuple[list[int], object]:
    """The address here of each rank's `count` bytes, and what keeps them all mapped. Collective."""
    hosts = set(rendezvous.gather(socket.gethostname()))
    if len(hosts) > 1:
        raise Refused(f"its ranks are on {len(hosts)} nodes")
    return (
        _on_gpus(rendezvous, count) if rendezvous.device.type == "cuda" else _on_the_host(rendezvous, count)
    )


def _on_gpus(rendezvous: Rendezvous, count: int) -> tuple[list[int], object]:
    def allocate() -> torch.Tensor:
        zeros = symmetric_bytes(count, rendezvous.device).zero_()
        torch.cuda.synchronize(rendezvous.device)
        return zeros

    memory = rendezvous.everywhere(allocate)
    addresses, handle = rendezvous.everywhere(lambda: symmetric_addresses(memory, rendezvous.group))
    return addresses, (memory, handle)


def _on_the_host(rendezvous: Rendezvous, count: int) -> tuple[list[int], object]:
    """For Triton's interpreter. A mapping outlives its file."""
    with rendezvous.everywhere(lambda: tempfile.TemporaryDirectory(prefix="fusewright-")) as folder:
        own = Path(folder, "workspace")
        rendezvous.everywhere(lambda: own.write_bytes(bytes(count)))
        paths = rendezvous.gather(str(own))
        mapped = rendezvous.everywhere(
            lambda: [torch.from_file(path, shared=True, size=count, dtype=torch.uint8) for path in paths]
        )
    return [memory.data_ptr() for memory in mapped], mapped
