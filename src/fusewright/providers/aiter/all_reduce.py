"""All-reduce, add and RMSNorm through AITER's `CustomAllreduce`."""

import warnings
import weakref
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusewright.comm.rendezvous import Refused, Rendezvous
from fusewright.comm.watchdog import Watchdog
from fusewright.compat.capture import is_capturing
from fusewright.compat.distributed import named_group
from fusewright.dtypes import relative_error
from fusewright.errors import FusionWarning
from fusewright.ops.all_reduce.communicator import comm_for, refusals
from fusewright.ops.all_reduce.peer_comm import PeerComm, Run
from fusewright.ops.all_reduce.spec import AllReduceSpec
from fusewright.ops.all_reduce.validate import sample_operands
from fusewright.providers.aiter import rows
from fusewright.providers.aiter.library import NAME, entry
from fusewright.target import Target, detect_target

_RANKS = (2, 4, 8)  # six pass its set-up, and then fail in the kernel
_NARROWEST, _WIDEST, _VECTOR = 512, 16384, 8
_LARGEST_MESSAGE = 2**24  # bytes. AITER allocates six times this; by default it would take 3 GiB
_ONE_STAGE_BYTES = 1_835_008  # over all ranks, as AITER's own caller chooses
_RECORDED: list[Any] = []  # a CUDA graph may outlive the communicator whose memory it reads
# One is never destroyed: the next would get its name, and find its stale addresses in the store.
_GLOO_TWINS: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


def unsupported(spec: AllReduceSpec, target: Target, x: Tensor, *operands: Any) -> str | None:
    _, bias, residual, *constants = operands
    if spec.ranks not in _RANKS:
        return _wrong_size(spec.ranks)
    if spec.row.quant or spec.total or bias is not None:
        return "AITER's all-reduce is used with no bias, no quantizer and no other reader of the sum"
    for width in (x.shape[-1], spec.row.pad_to or _NARROWEST):
        if not all(map(statically_known_true, (width >= _NARROWEST, width <= _WIDEST, width % _VECTOR == 0))):
            return f"the width is {width}, not a multiple of {_VECTOR} from {_NARROWEST} to {_WIDEST}"
    if refusal := refusals(NAME).get(spec.group):
        return f"AITER's all-reduce was refused: {refusal}"
    return rows.unsupported(spec.row, target, x, residual, *constants)


def _wrong_size(ranks: int) -> str:
    return f"the group has {ranks} ranks, and AITER's fused all-reduce takes 2, 4 or 8"


def run(spec: AllReduceSpec, x: Tensor, *operands: Any) -> list[Tensor]:
    """AITER runs only through a communicator that all ranks have tested. Otherwise the norm is ours."""
    from fusewright.ops.row.launch import run_row

    if spec.rehearsal is None and (comm := comm_for(NAME, spec, x)):
        return comm.run(spec, x, *operands)
    return spec.around(partial(run_row, spec.row, detect_target(x.device)), x, *operands)


class AiterComm(PeerComm):
    limits = f"those that AITER declines, or of more than {_LARGEST_MESSAGE // 2**20} MiB,"

    def __init__(self, rendezvous: Rendezvous) -> None:
        """Collective. AITER exchanges its handles over a group that is not RCCL's."""
        if rendezvous.group.size() not in _RANKS:
            raise Refused(_wrong_size(rendezvous.group.size()))
        self._device, self._was_recorded = rendezvous.device, False
        self._proved: dict[tuple[Any, ...], bool] = {}
        self._reducer: Any = None
        kind = rendezvous.everywhere(partial(entry, "CustomAllreduce"))
        self._watchdog = Watchdog("AITER's all-reduce", rendezvous.timeout)
        try:
            rendezvous.everywhere(partial(self._open, kind, rendezvous))
        except Refused:
            self.close()
            raise

    def _open(self, kind: Any, rendezvous: Rendezvous) -> None:
        ranks, timeout = dist.get_process_group_ranks(rendezvous.group), timedelta(seconds=rendezvous.timeout)
        if rendezvous.group not in _GLOO_TWINS:
            _GLOO_TWINS[rendezvous.group] = dist.new_group(
                ranks, timeout, "gloo", use_local_synchronization=True
            )
        self._reducer = kind(_GLOO_TWINS[rendezvous.group], self._device, max_size=2 * _LARGEST_MESSAGE)
        if self._reducer.disabled:
            raise RuntimeError(
                "AITER turned its all-reduce off, as it does across nodes or without its library"
            )

    def takes(self, spec: AllReduceSpec, x: Tensor) -> bool:
        """The set-up tests one form of call. Each other is tested when the ranks first reach it."""
        if x.nbytes > _LARGEST_MESSAGE or not self._reducer.should_custom_ar(x.contiguous()):
            return False
        form = (spec.row, x.shape[-1])
        if form not in self._proved and not is_capturing():
            self._proved[form] = self._passes(spec, x.shape[-1])
        return self._proved.get(form, False)

    def _passes(self, spec: AllReduceSpec, width: int) -> bool:
        group = named_group(spec.group)
        operands = sample_operands(spec.row, group.rank(), 5, width, self._device)
        expected = spec.reference(*operands)

        def attempt(way: Run) -> None:
            for name, got, wanted in zip(spec.outputs, way(spec, *operands), expected, strict=True):
                if got.shape != wanted.shape or not relative_error(got, wanted) < 2**-7:
                    raise RuntimeError(f"its {name} is wrong")

        try:
            for way in self.ways:
                Rendezvous(group, self._device, spec.timeout).everywhere(partial(attempt, way))
        except Refused as refusal:
            what = f"{' + '.join(spec.parts)} at width {width}"
            warnings.warn(f"{what} uses the group's own all-reduce, not AITER's: {refusal}", FusionWarning, 1)
            self.limits += f" and {what}, which failed its test ({refusal}),"
            return False
        return True

    def run(self, spec: AllReduceSpec, *operands: Any, one_stage: bool | None = None) -> list[Tensor]:
        if self._reducer is None:  # AITER would call through a null handle
            raise RuntimeError("AITER's communicator is closed")
        x, second, _, residual, weight, *_ = operands
        assert spec.row.norm is not None
        self._was_recorded |= is_capturing()
        width = x.shape[-1]
        share = (x if second is None else x + second.reshape(x.shape)).reshape(-1, width).contiguous()
        results = self._reducer.custom_fused_ar_rms(
            share,
            torch.zeros_like(share) if residual is None else residual.reshape(-1, width).contiguous(),
            weight.contiguous(),
            spec.row.norm.eps,
            use_1stage=x.nbytes * spec.ranks <= _ONE_STAGE_BYTES if one_stage is None else one_stage,
            out_hidden_dim=spec.row.pad_to or 0,
            gemma_norm=bool(spec.row.norm.weight_offset),
        )
        if results is None:
            raise RuntimeError(
                f"AITER declines {x.nbytes:,} bytes; see AITER_CUSTOM_AR_MIN_SIZE and _MAX_SIZE"
            )
        self.watch()
        normed, total = results
        named = (
            {"out": normed, "residual": total}
            if spec.row.pad_to is None
            else rows.padded_outputs(spec.row, normed, total)
        )
        return rows.as_declared(spec.row, x, [named])

    def watch(self) -> None:
        if self._device.type == "cuda" and not is_capturing():
            self._watchdog.expect(torch.cuda.current_stream(self._device).record_event().query)

    @property
    def ways(self) -> Sequence[Run]:
        return [partial(self.run, one_stage=one_stage) for one_stage in (True, False)]

    def close(self) -> None:
        reducer, self._reducer = self._reducer, None
        if self._was_recorded:
            _RECORDED.append(reducer)
        elif reducer is not None:
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            reducer.close()
        self._watchdog.close()
