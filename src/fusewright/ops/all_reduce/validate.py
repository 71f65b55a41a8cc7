"""Validates and benchmarks a custom all-reduce against the process group's own, such as NCCL."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusewright.comm.rendezvous import Rendezvous
from fusewright.compat.distributed import keep_gpu_busy
from fusewright.dtypes import relative_error
from fusewright.ops.all_reduce.peer_comm import PeerComm, Run
from fusewright.ops.all_reduce.spec import AllReduceSpec
from fusewright.ops.row.spec import Norm, RowSpec
from fusewright.timing import wall_seconds

_WIDTH = 4096
_ROW = RowSpec(torch.bfloat16, Norm(1e-6, sum_rounding=torch.bfloat16, residual_dtype=torch.bfloat16))
_PATIENCE = 30.0  # seconds
# The largest comes first, so that a communicator that passes no signals is waited for only once.
_ROWS = {"cuda": (300, 1, 7, 2, 128, 1, 1, 33, 3, 1, 64, 5, 1, 2, 129, 1), "cpu": (3, 1, 2, 1)}
_DELAY = {"cuda": 0.002, "cpu": 0.05}
_TIMED_ROWS = (1, 8, 32, 128, 512, 2048)
_TIMED_CALLS = 8


def sample_operands(row: RowSpec, rank: int, rows: int, width: int, device: Any, seed: int = 0) -> Any:
    """Small whole numbers, whose sum is exact in any order. Only `x` differs between the ranks."""

    def numbers(stream: int, *sizes: int) -> Tensor:
        generator = torch.Generator(device).manual_seed(seed * 1024 + stream)
        return torch.randint(-7, 8, sizes, generator=generator, device=device).to(row.dtype)

    residual = numbers(0, rows, width) if "add" in row.parts else None
    return numbers(2 + rank, rows, width), None, None, residual, numbers(1, width), None, None


def sample_call(group: dist.ProcessGroup, rows: int, device: torch.device, seed: int = 0) -> tuple[Any, Any]:
    spec = AllReduceSpec(_ROW, group.group_name, group.size(), timeout=_PATIENCE)
    return spec, sample_operands(_ROW, group.rank(), rows, _WIDTH, device, seed)


def hold_to_the_group(rendezvous: Rendezvous, comm: PeerComm) -> None:
    """Back to back, with new data in every call, and with each rank late in turn. Raises `Refused`."""
    group, device = rendezvous.group, rendezvous.device
    calls = [sample_call(group, rows, device, seed) for seed, rows in enumerate(_ROWS[device.type])]
    expected = [spec.reference(*operands) for spec, operands in calls]

    def attempt(run: Run) -> None:
        results = []
        for number, (spec, operands) in enumerate(calls):
            if number % 2 and number // 2 % group.size() == group.rank():
                time.sleep(_DELAY[device.type])
            results.append(run(spec, *operands))
        for number, (out, total) in enumerate(results):
            right_out, right_total = expected[number]
            if not (torch.equal(total, right_total) and relative_error(out, right_out) < 2**-8):
                what = "waited in vain for a peer" if comm.was_kept_waiting else "gave a wrong result"
                raise RuntimeError(f"the kernel {what} in call {number} of its test")

    for way in comm.ways:
        rendezvous.everywhere(partial(attempt, way))


def size_limit(rendezvous: Rendezvous, comm: PeerComm, op: Run) -> int:
    """The bytes up to which the communicator beats `op`, which falls back to the group's own all-reduce."""
    limit, device = 0, rendezvous.device
    for rows in _TIMED_ROWS:
        spec, operands = sample_call(rendezvous.group, rows, device)
        own = _seconds(partial(op, replace(spec, max_bytes=0), *operands), device)
        linked = rendezvous.everywhere(partial(_seconds, partial(comm.run, spec, *operands), device))
        if max(rendezvous.gather(linked)) >= max(rendezvous.gather(own)):
            break
        limit = operands[0].nbytes
    return limit


def _seconds(call: partial[Any], device: torch.device) -> float:
    """The first call brings the ranks into step. On a GPU all are queued before any starts, so that the
    host's time to launch them does not count, as under a CUDA graph.
    """
    call()
    if device.type != "cuda":
        return wall_seconds(call)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    keep_gpu_busy()
    call()
    start.record()
    for _ in range(_TIMED_CALLS):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / _TIMED_CALLS
