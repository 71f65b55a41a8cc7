"""Fusewright's own Triton kernels. Triton is imported on first use, since a CPU install may lack it."""

import importlib.util
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright.comm.assembly import Assembly, Refused
from fusewright.comm.communicator import link_for
from fusewright.comm.link import Link
from fusewright.definitions import KINDS
from fusewright.definitions.all_reduce import AllReduceSpec
from fusewright.definitions.attention import AttentionSpec
from fusewright.definitions.base import FP8_DTYPES, Spec, dtype_name
from fusewright.definitions.decode import RopeAttentionSpec
from fusewright.definitions.linear import LinearSpec
from fusewright.definitions.moe import MoeOperands, MoeSpec
from fusewright.definitions.paged import PagedAttentionSpec
from fusewright.definitions.rope import RopeCacheSpec
from fusewright.definitions.row import RowSpec
from fusewright.providers.base import Call, Op, Provider
from fusewright.reporting.site import Code, Reason
from fusewright.target import Target, detect_target

WIDEST_HEAD = 256


def _run(spec: Spec, first: Tensor, *others: Any) -> list[Tensor]:
    from fusewright.kernels.dispatch import LAUNCHERS

    if isinstance(spec, AllReduceSpec):
        return _all_reduce(spec, detect_target(first.device), first, *others)
    return LAUNCHERS[spec.op](spec, detect_target(first.device), first, *others)


def _all_reduce(spec: AllReduceSpec, target: Target, x: Tensor, *others: Any) -> list[Tensor]:
    from fusewright.kernels.all_reduce import fits, rehearse
    from fusewright.kernels.row import run_row

    if spec.rehearsal is None:
        if link := link_for(TritonProvider.name, spec, x):
            return link.run(spec, x, *others)
    elif (shots := spec.rehearsal % 3) and fits(spec, x):
        return rehearse(spec, target, shots, x, *others)
    return spec.around(partial(run_row, spec.row, target), x, *others)


_OPS = {kind.op: Provider.define_op("triton", kind, _run) for kind in KINDS}


@dataclass(frozen=True)
class TritonProvider(Provider):
    name = "triton"

    def fingerprint(self) -> str:
        if importlib.util.find_spec("triton") is None:
            return "absent"
        import triton

        return f"{triton.__version__} interpreted={triton.knobs.runtime.interpret}"

    def unavailable(self, device: torch.device) -> Reason | None:
        if importlib.util.find_spec("triton") is None:
            return Reason(Code.UNAVAILABLE, "Triton is not installed; a GPU build of torch includes it")
        import triton

        if not detect_target(device).is_gpu and not triton.knobs.runtime.interpret:
            return Reason(Code.UNAVAILABLE, f"the Triton kernels need a GPU, and the tensors are on {device}")
        return None

    def declines(self, call: Call) -> Reason | None:
        obstacle = _obstacle(call)
        return Reason(Code.UNSUPPORTED, obstacle) if obstacle else None

    def emit(self, call: Call) -> Op:
        return _OPS[call.spec.op]

    def open_link(self, assembly: Assembly) -> Link:
        if reason := next(filter(None, assembly.gather(self.unavailable(assembly.device))), None):
            raise Refused(reason.message)
        from fusewright.comm.peer_link import PeerLink

        return PeerLink(assembly)


def _obstacle(call: Call) -> str | None:
    match call.spec, call.operands:
        case ((RowSpec(quant=quant) | AllReduceSpec(row=RowSpec(quant=quant))), _) if (
            quant and quant.dtype in FP8_DTYPES
        ):
            return _missing_fp8("quant.dtype", quant.dtype, call)
        case LinearSpec(), (x, *_) if x.dtype in FP8_DTYPES:
            return _missing_fp8("x", x.dtype, call)
        case RopeCacheSpec(), (*_, k_cache, v_cache):
            return _strided_cache(k_cache, v_cache)
        case AttentionSpec(), (q, _, v, mask, _):
            return _unusual_attention(q, v, mask)
        case PagedAttentionSpec(), (q, _, v, k_cache, v_cache, *_):
            return _strided_cache(k_cache, v_cache) or _unusual_attention(q, v, None)
        case RopeAttentionSpec(), (q, *_, mask, _, k_cache, v_cache):
            if q.shape[3] not in (16, 32, 64, 128, 256):
                return "a head's width is not a power of two"
            return _strided_cache(k_cache, v_cache) or _unusual_attention(q, v_cache, mask)
        case MoeSpec() as spec, operands:
            return _unusual_experts(spec, MoeOperands.of(*operands), call)
    return None


def _unusual_experts(spec: MoeSpec, given: MoeOperands, call: Call) -> str | None:
    if given.gate_up.weight.dtype in FP8_DTYPES:
        return _missing_fp8("w_gate_up", given.gate_up.weight.dtype, call)
    if spec.format == "mxfp4" and spec.dtype == torch.float32:
        return "x is float32, and mxfp4 is multiplied in 16 bits"
    depths = {"gate_up": given.x.shape[1], "down": given.inner}
    for name, depth in depths.items() if spec.format in ("int8", "int4") else ():
        groups = getattr(given, name).scale.shape[2]
        if groups > 1 and depth // groups not in (32, 64, 128, 256, 512, 1024):
            return f"{name}_scale has groups of {depth // groups}, which is no power of two from 32 to 1024"
    return None


def _strided_cache(*caches: Tensor) -> str | None:
    return (
        None
        if all(cache.stride(-1) == 1 for cache in caches)
        else "a cache's last dimension is not contiguous"
    )


def _unusual_attention(q: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    if max(q.shape[3], v.shape[3]) > WIDEST_HEAD:
        return f"a head is wider than {WIDEST_HEAD}"
    if mask is not None and (mask.dtype != torch.bool or mask.shape[1] != 1):
        return "mask is not boolean, or differs between heads"
    return None


def _missing_fp8(name: str, dtype: torch.dtype, call: Call) -> str | None:
    if dtype_name(dtype) in call.target.fp8_casts:
        return None
    usable = " or ".join(call.target.fp8_casts) or "no FP8 type"
    return f"{name} is {dtype_name(dtype)}, but {call.target.name} has {usable}"
