"""Fusewright's own Triton kernels. Triton is imported on first use, since a CPU install may lack it."""

import importlib.util
from dataclasses import dataclass

import torch
from torch import Tensor

from fusewright.definitions.base import dtype_name
from fusewright.definitions.row import RowSpec
from fusewright.providers.base import Call, Op, Provider
from fusewright.reporting.site import Code, Reason
from fusewright.target import detect_target


def _run_row(spec: RowSpec, x: Tensor, *others: Tensor | None) -> list[Tensor]:
    from fusewright.kernels.row import run_row

    return run_row(spec, detect_target(x.device), x, *others)


_OPS = {RowSpec.op: Provider.define_op("triton", RowSpec, _run_row)}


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
        quant = getattr(call.spec, "quant", None)
        if quant and dtype_name(quant.dtype) not in call.target.fp8_casts:
            usable = " or ".join(call.target.fp8_casts) or "no FP8 type"
            return Reason(
                Code.UNSUPPORTED,
                f"quant.dtype is {dtype_name(quant.dtype)}, but {call.target.name} has {usable}",
            )
        return None

    def emit(self, call: Call) -> Op:
        return _OPS[call.spec.op]
