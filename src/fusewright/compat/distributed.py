"""torch.distributed: its functional collectives, its names for groups, and symmetric memory."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import Node

_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor", "c10d")
_LENT: weakref.WeakKeyDictionary[dist.ProcessGroup, Callable[[Tensor], Tensor]] = weakref.WeakKeyDictionary()


def _op_name(node: Node) -> str | None:
    target: Any = node.target
    return target._opname if getattr(target, "namespace", None) in _NAMESPACES else None


def is_wait(node: Node) -> bool:
    return _op_name(node) == "wait_tensor"


def is_all_reduce(node: Node) -> bool:
    """Its arguments are the tensor, the reduction's name and the group's."""
    return _op_name(node) == "all_reduce"


def is_torch_collective(node: Node) -> bool:
    return _op_name(node) not in (None, "wait_tensor", "_wrap_tensor_autograd")


def lend_all_reduce(group: dist.ProcessGroup, all_reduce: Callable[[Tensor], Tensor]) -> None:
    """For a group whose owner, such as a serving engine, has an all-reduce that is not torch's."""
    _LENT[group] = all_reduce


def summed_over(group: str, x: Tensor) -> Tensor:
    """The group's own all-reduce, as a new tensor. It can be traced."""
    if not torch.compiler.is_compiling() and (lent := _LENT.get(named_group(group))):
        return lent(x.contiguous())
    collectives = torch.ops._c10d_functional
    total: Tensor = collectives.wait_tensor(collectives.all_reduce(x.contiguous(), "sum", group))
    return total


def local_tensor(weight: Any) -> Tensor:
    """This rank's part of a DTensor, as a plain tensor that no collective is still writing."""
    local = weight.to_local()
    return (local.wait() if hasattr(local, "wait") else local).detach()


def named_group(name: str) -> dist.ProcessGroup:
    group: dist.ProcessGroup = dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
    return group


def can_be_captured(group: str) -> bool:
    """Whether a CUDA graph can hold the group's collectives. RCCL goes by NCCL's name."""
    return "cuda:nccl" in dist.get_backend_config(named_group(group))


def keep_gpu_busy() -> None:
    """For a few milliseconds, in which the host can queue launches."""
    torch.cuda._sleep(5_000_000)


def symmetric_bytes(count: int, device: torch.device) -> Tensor:
    import torch.distributed._symmetric_memory as symmetric

    return symmetric.empty(count, dtype=torch.uint8, device=device)


def symmetric_addresses(memory: Tensor, group: dist.ProcessGroup) -> tuple[list[int], object]:
    """Where this process sees each rank's `memory`, and what keeps it mapped. Collective."""
    import torch.distributed._symmetric_memory as symmetric

    handle: Any = symmetric.rendezvous(memory, group)
    # A tensor need not start where the block that holds it does.
    offset = memory.data_ptr() - handle.buffer_ptrs[group.rank()]
    return [address + offset for address in handle.buffer_ptrs], handle


def gathered_columns(group: str, ranks: int, x: Tensor) -> Tensor:
    """All ranks' `x`, side by side. It can be traced."""
    collectives = torch.ops._c10d_functional
    stacked: Tensor = collectives.wait_tensor(
        collectives.all_gather_into_tensor(x[None].contiguous(), ranks, group)
    )
    return stacked.movedim(0, -2).flatten(-2)
