"""Runs an op that the user calls directly."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from fusewright.compat.fake import lacks_values
from fusewright.config import Config
from fusewright.errors import FusionWarning
from fusewright.ops.spec import Call, Spec
from fusewright.reporting.site import Code, Reason
from fusewright.target import Target, detect_target

if TYPE_CHECKING:
    from fusewright.providers.base import Provider

ProviderLike: TypeAlias = "str | Provider | None"
_TRAINING = Reason(Code.TRAINING, "an operand requires gradients; call the op under torch.no_grad()")
_WITHOUT_PROVIDERS = ContextVar("without_providers", default=False)


@contextlib.contextmanager
def without_providers() -> Iterator[None]:
    """This thread's eager calls run as a traced graph holds them: in plain torch, with no kernel of ours."""
    token = _WITHOUT_PROVIDERS.set(True)
    try:
        yield
    finally:
        _WITHOUT_PROVIDERS.reset(token)


def is_traced() -> bool:
    return torch.compiler.is_compiling() or _WITHOUT_PROVIDERS.get()


def dispatch(spec: Spec, operands: tuple[Any, ...], provider: ProviderLike) -> list[Tensor]:
    """Under torch.compile the definition is traced, so the backend checks and reports it like any site."""
    spec.validate(*operands)
    if not torch.compiler.is_compiling() and lacks_values(operands[0]):
        return spec.allocate(*operands)
    if is_traced():
        return spec.run_reference(*operands)
    from fusewright.providers.resolve import eager_providers, resolve_provider

    call = Call(spec, operands, detect_target(operands[0].device))
    candidates = eager_providers(spec, call.target) if provider is None else [resolve_provider(provider)]
    for candidate in candidates:
        reason = _TRAINING if needs_gradients(operands) else None
        reason = reason or candidate.unavailable(call.device) or candidate.declines(call)
        if reason is None:
            outputs = candidate.emit(call)(*operands, spec.encode())
            return [outputs] if isinstance(outputs, Tensor) else outputs
        if provider is not None:
            raise ValueError(f"provider {candidate.name!r} cannot run this call: {reason}")
        if candidate is candidates[-1]:
            warnings.warn(f"using plain torch, not {candidate.name}: {reason}", FusionWarning, stacklevel=3)
        elif reason is not _TRAINING:
            warnings.warn(f"not using {candidate.name}: {reason}", FusionWarning, stacklevel=3)
    return spec.run_reference(*operands)


def needs_gradients(operands: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(
        needs_gradients(operand)
        if isinstance(operand, tuple)
        else operand is not None and operand.requires_grad
        for operand in operands
    )


def configured_providers(config: Config, target: Target) -> list["Provider"]:
    from fusewright.providers.resolve import providers_for

    return providers_for(config.providers, target)
