"""Memory that every rank of a group can address."""

import socket
import tempfile
from pathlib import Path

import torch

from fusewright.comm.rendezvous import Assembly, Refused
from fusewright.compat.distributed import symmetric_addresses, symmetric_bytes


def shared_zeros(assembly: Assembly, count: int) -> tuple[list[int], object]:
    """The address here of each rank's `count` bytes, and what keeps them all mapped. Collective."""
    hosts = set(assembly.gather(socket.gethostname()))
    if len(hosts) > 1:
        raise Refused(f"its ranks are on {len(hosts)} nodes")
    return _on_cards(assembly, count) if assembly.device.type == "cuda" else _on_the_host(assembly, count)


def _on_cards(assembly: Assembly, count: int) -> tuple[list[int], object]:
    def allocate() -> torch.Tensor:
        zeros = symmetric_bytes(count, assembly.device).zero_()
        torch.cuda.synchronize(assembly.device)
        return zeros

    memory = assembly.everywhere(allocate)
    addresses, handle = assembly.everywhere(lambda: symmetric_addresses(memory, assembly.group))
    return addresses, (memory, handle)


def _on_the_host(assembly: Assembly, count: int) -> tuple[list[int], object]:
    """For Triton's interpreter. A mapping outlives its file."""
    with assembly.everywhere(lambda: tempfile.TemporaryDirectory(prefix="fusewright-")) as folder:
        own = Path(folder, "workspace")
        assembly.everywhere(lambda: own.write_bytes(bytes(count)))
        paths = assembly.gather(str(own))
        mapped = assembly.everywhere(
            lambda: [torch.from_file(path, shared=True, size=count, dtype=torch.uint8) for path in paths]
        )
    return [memory.data_ptr() for memory in mapped], mapped
