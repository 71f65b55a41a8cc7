"""One process that poses as the first of several ranks, and communicates nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from fusewright.compat.tensor_parallel import distributed_config
from fusewright.errors import ConfigError


@contextlib.contextmanager
def fake_ranks(count: int, group_name: str | None = None) -> Iterator[None]:
    """`group_name` is a further name for the group, by which a stored graph knows it."""
    if count == 1:
        yield
        return
    if dist.is_initialized():
        raise ConfigError("ranks can be faked only in a process that has no process group")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    world: Any = dist.group.WORLD
    try:
        if group_name not in (None, world.group_name):
            torch._C._distributed_c10d._register_process_group(group_name, world)  # type: ignore[arg-type]
        yield
    finally:
        dist.destroy_process_group()


def shard_skeleton(model: Any, ranks: int) -> None:
    """As `from_pretrained` does before it reads the weights, but on the CPU whatever GPUs there are."""
    with mock.patch.object(torch._C, "_get_accelerator", lambda: torch.device("cpu")):
        plan, _, mesh = model.prepare_distribute_model(distributed_config(model.config, ranks))
        model.maybe_distribute_model(model, plan, mesh)
