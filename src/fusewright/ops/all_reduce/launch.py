"""The launcher of the all-reduce kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from triton import cdiv

from fusewright.ops.all_reduce.communicator import comm_for
from fusewright.ops.all_reduce.kernel import COUNTER_BYTES, FAILED, all_reduce_kernel
from fusewright.ops.all_reduce.spec import AllReduceSpec, synthetic_shares, synthetic_sum
from fusewright.ops.launch import (
    constants,
    contiguous,
    dense_rows,
    launch_options,
    norm_options,
    on_device,
    power_of_two,
    quant_options,
)
from fusewright.ops.row.launch import row_options, run_row, runtime_width
from fusewright.ops.row.launch_config import RowConfig
from fusewright.ops.row.spec import OUTPUTS
from fusewright.target import KIB, Target

MOST_RANKS = 8
WIDEST_ROW = 32 * KIB  # bytes
_WIDEST_CHUNK = 4096
_VECTOR = 8  # the elements of a thread's widest load


@dataclass(frozen=True)
class Peers:
    """One rank's view of the workspaces. Each starts as `workspace_bytes` zeros."""

    rank: int
    slab: int  # the bytes of one buffer
    addresses: Tensor
    epochs: Tensor  # the barriers that each program has passed
    late: Tensor  # on the host, so that reading it does not wait for the GPU

    @classmethod
    def at(
        cls, addresses: Sequence[int], rank: int, programs: int, device: torch.device, slab: int = WIDEST_ROW
    ) -> Self:
        late = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        table = torch.tensor([*addresses, late.data_ptr()], dtype=torch.int64, device=device)
        return cls(rank, slab, table, table.new_zeros(programs), late)

    def disable(self) -> None:
        """From now on a launch, or the replay of one, gives NaN and touches no workspace."""
        self.epochs.fill_(FAILED.value)


def workspace_bytes(programs: int, slab: int = WIDEST_ROW) -> int:
    return int(programs * (COUNTER_BYTES.value + 3 * slab))


def fits(spec: AllReduceSpec, x: Tensor) -> bool:
    return (spec.row.pad_to or x.shape[-1]) * x.itemsize <= WIDEST_ROW and spec.ranks <= MOST_RANKS


def shots_for(ranks: int, message: int) -> int:
    """One shot moves `ranks - 1` messages into each rank. Two move under two, but take another barrier."""
    return 1 if ranks <= 2 or message * ranks <= 2048 * KIB else 2


def run_all_reduce(
    spec: AllReduceSpec,
    target: Target,
    peers: Peers,
    x: Tensor,
    *operands: Any,
    patience: int,
    shots: int | None = None,
) -> list[Tensor]:
    """`patience` is how often a barrier polls. With an empty `spec.row`, this is a bare all-reduce."""
    outputs, width = spec.allocate(x), x.shape[-1]
    row_count = x.numel() // width
    if row_count == 0:
        return outputs
    second, bias, residual, weight, scale, zero_point = operands
    rows = [None if item is None else dense_rows(item.reshape(-1, width)) for item in (x, second, residual)]
    op, quant = row_options(spec.row, width, residual is not None), quant_options(spec.row.quant)
    config = _tile(op.span, quant.group_size if quant and quant.scheme == "group" else 1, target)
    two_shots = (shots or shots_for(spec.ranks, x.nbytes)) == 2
    piece = cdiv(width, spec.ranks * _VECTOR) * _VECTOR if two_shots else 0  # the columns that each rank sums
    lanes = {"lanes": power_of_two(spec.ranks), "piece_lanes": power_of_two(piece)}
    peer, norm = (
        constants(ranks=spec.ranks, piece=piece, **lanes),
        norm_options(spec.row.norm, weight is not None),
    )
    results = map(dict(zip(spec.outputs, outputs, strict=True)).get, (*OUTPUTS, "total"))
    tensors = (*rows[:2], contiguous(bias), rows[2], contiguous(weight), scale, zero_point, *results)
    workspace = (peers.addresses, peers.epochs, peers.rank, patience, peers.slab)
    layout = (row_count, runtime_width(op), *(0 if item is None else item.stride(0) for item in rows))
    grid, options = (min(row_count, len(peers.epochs)), 1), launch_options(target, config.warps)
    with on_device(x):
        all_reduce_kernel[grid](*tensors, *workspace, *layout, op, norm, quant, config, peer, **options)
    return outputs


def _tile(span: int, group_size: int, target: Target) -> RowConfig:
    """More threads than the row kernel's, since each has a load in flight for every rank."""
    chunk = max(min(power_of_two(span), _WIDEST_CHUNK), group_size)
    warps = max(chunk // _VECTOR // target.wave_size, 1)
    return RowConfig(1, chunk, cdiv(span, chunk), 1, True, warps, target.overlaps_launches)


def rehearse(spec: AllReduceSpec, target: Target, shots: int, x: Tensor, *operands: Any) -> list[Tensor]:
    """The real kernel as rank 0, in workspaces that the other ranks seem to have filled already."""
    width, second = x.shape[-1], operands[0]
    share = (x if second is None else x + second.reshape(x.shape)).reshape(-1, width)
    slab, header = cdiv(width * x.itemsize, 16) * 16, COUNTER_BYTES.value
    memory = x.new_zeros(spec.ranks, len(share), workspace_bytes(1, slab), dtype=torch.uint8)
    buffers = memory[..., header:].view(x.dtype).unflatten(-1, (3, -1))[..., :width]
    for rank, own in list(enumerate(synthetic_shares(share, spec.ranks)))[1:]:
        buffers[rank, :, 0] = own
    buffers[0, :, 2] = synthetic_sum(share, spec.ranks)
    memory[0, :, :8].view(torch.int64).fill_(shots * (spec.ranks - 1))
    peers = Peers.at([own.data_ptr() for own in memory], 0, len(share), x.device, slab)
    outputs = run_all_reduce(spec, target, peers, x, *operands, patience=0, shots=shots)
    if (peers.epochs == FAILED.value).any():  # which also keeps the memory until the kernel has ended
        raise RuntimeError("the kernel did not pass a barrier that every rank had reached")
    return outputs


def launch_all_reduce(spec: AllReduceSpec, target: Target, x: Tensor, *others: Any) -> list[Tensor]:
    if spec.rehearsal is None:
        if comm := comm_for("triton", spec, x):
            return comm.run(spec, x, *others)
    elif (shots := spec.rehearsal % 3) and fits(spec, x):
        return rehearse(spec, target, shots, x, *others)
    return spec.around(partial(run_row, spec.row, target), x, *others)
