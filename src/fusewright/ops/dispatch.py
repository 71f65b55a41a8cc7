"""Runs an op that the user calls directly."""

import warnings

import torch
from torch import Tensor

from fusewright.definitions.base import Spec
from fusewright.errors import FusionWarning
from fusewright.providers.base import Call, Provider
from fusewright.providers.resolve import providers_for
from fusewright.reporting.site import Code, Reason
from fusewright.target import detect_target


def dispatch(
    spec: Spec, operands: tuple[Tensor | None, ...], provider: str | Provider | None
) -> list[Tensor]:
    """Under torch.compile the definition is traced, so the backend checks and reports it like any site."""
    spec.validate(*operands)
    if torch.compiler.is_compiling():
        return spec.reference(*operands)
    device = next(operand.device for operand in operands if operand is not None)
    call = Call(spec, operands, detect_target(device))
    for candidate in providers_for(None if provider is None else (provider,), call.target):
        reason = _needs_gradients(operands) or candidate.unavailable(device) or candidate.declines(call)
        if reason is None:
            return candidate.emit(call)(*operands, spec.encode())
        if provider is not None:
            raise ValueError(f"provider {candidate.name!r} cannot run this call: {reason}")
        warnings.warn(f"using plain torch, not {candidate.name}: {reason}", FusionWarning, stacklevel=4)
    return spec.reference(*operands)


def _needs_gradients(operands: tuple[Tensor | None, ...]) -> Reason | None:
    if torch.is_grad_enabled() and any(operand is not None and operand.requires_grad for operand in operands):
        return Reason(Code.TRAINING, "an operand requires gradients; call the op under torch.no_grad()")
    return None
