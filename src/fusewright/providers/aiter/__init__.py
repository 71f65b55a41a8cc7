"""AMD's AITER kernels. The library is optional, and is imported only to run on an AMD card."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fusewright.definitions.moe import MoeSpec
from fusewright.definitions.row import RowSpec
from fusewright.providers.aiter import experts, library, rows
from fusewright.providers.base import Call, Op, Provider
from fusewright.reporting.site import Code, Reason
from fusewright.target import detect_target

_ARCHITECTURES = ("gfx942", "gfx950")
_OBSTACLES: dict[str, Callable[..., str | None]] = {"row": rows.obstacle, "moe": experts.obstacle}


def _on_its_card(run: Callable[..., Any]) -> Callable[..., Any]:
    """AITER's Triton kernels launch on the current card, which need not be the tensors'."""

    def placed(spec: Any, first: torch.Tensor, *others: Any) -> Any:
        with torch.cuda.device(first.device if first.is_cuda else -1):
            return run(spec, first, *others)

    return placed


_OPS = {
    kind.op: Provider.define_op("aiter", kind, _on_its_card(run))
    for kind, run in ((RowSpec, rows.run), (MoeSpec, experts.run))
}


@dataclass(frozen=True)
class AiterProvider(Provider):
    name = "aiter"

    def fingerprint(self) -> str:
        return f"aiter {library.version() or 'absent'}"

    def unavailable(self, device: torch.device) -> Reason | None:
        if detect_target(device).vendor != "amd":
            return Reason(Code.UNAVAILABLE, f"AITER needs an AMD GPU, and the tensors are on {device}")
        obstacle = library.obstacle()
        return Reason(Code.UNAVAILABLE, obstacle) if obstacle else None

    def declines(self, call: Call) -> Reason | None:
        obstacle: str | None
        if call.target.arch not in _ARCHITECTURES:
            obstacle = f"AITER is used on {' and '.join(_ARCHITECTURES)}, not on {call.target.arch}"
        elif call.spec.op not in _OBSTACLES:
            obstacle = f"AITER is not used for {' + '.join(call.spec.parts)}"
        else:
            obstacle = _OBSTACLES[call.spec.op](call.spec, call.target, *call.operands)
        return Reason(Code.UNSUPPORTED, obstacle) if obstacle else None

    def emit(self, call: Call) -> Op:
        return _OPS[call.spec.op]
