"""The row kernel against Inductor. Both compile the same plain-torch function, and write the same outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright import timing
from fusewright.compiler.backend import Backend
from fusewright.dtypes import relative_error
from fusewright.errors import BenchmarkError
from fusewright.target import detect_target
from fusewright.tools.bench.peers import PEER_OPTIONS
from fusewright.tools.roofline import memory_bandwidth

TOKEN_COUNTS = (1, 32, 256, 4096, 32768)
_TOLERANCE = {1: 0.04, 2: 0.01, 4: 0.01}  # by an output's itemsize; the two round at different points


def _quantized(y: Tensor, fp8: torch.dtype) -> tuple[Tensor, Tensor]:
    limit = torch.finfo(fp8).max
    scale = (y.float().abs().amax(-1, keepdim=True) / limit).clamp_min(1e-10)
    return (y.float() / scale).clamp(-limit, limit).to(fp8), scale


def _per_group(y: Tensor, fp8: torch.dtype) -> tuple[Tensor, Tensor]:
    qdata, scales = _quantized(y.unflatten(-1, (-1, 128)), fp8)
    return qdata.flatten(-2), scales.squeeze(-1)


# The hidden size and the epilogue, by name.
CASES: dict[str, tuple[int, Callable[[Tensor, Any], tuple[Tensor, ...]]]] = {
    "per-token FP8, H 5120": (5120, _quantized),
    "group-128 FP8, H 7168": (7168, _per_group),
    "pad 2880 to 3072": (2880, lambda y, _: (y, F.pad(y, (0, 192)))),
}


@torch.no_grad()
def measure(case: str, tokens: int, device: torch.device, peers: Sequence[str]) -> Any:
    width, epilogue = CASES[case]
    fp8 = getattr(torch, detect_target(device).fp8_dtype or "float8_e4m3fn")

    def block(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        total = x + residual
        unit = total.float() * torch.rsqrt(total.float().pow(2).mean(-1, keepdim=True) + 1e-6)
        return total, *epilogue(weight * unit.to(x.dtype), fp8)

    def fresh(count: int) -> list[tuple[Tensor, ...]]:
        shapes = ((tokens, width), (tokens, width), (width,))
        return list(
            zip(*(torch.randn(count, *s, dtype=torch.bfloat16, device=device) for s in shapes), strict=True)
        )

    first = fresh(1)[0]
    expected = block(*first)
    moved = sum(tensor.nbytes for tensor in (*first, *expected))
    sets = fresh(max(2, -(-2 * torch.cuda.get_device_properties(device).L2_cache_size // moved)))

    def microseconds(**how: Any) -> float:
        torch.compiler.reset()
        compiled = torch.compile(block, dynamic=False, fullgraph=True, **how)
        for got, wanted in zip(compiled(*first), expected, strict=True):
            if not relative_error(got, wanted) <= _TOLERANCE[got.itemsize]:
                raise BenchmarkError(f"{case} at {tokens} tokens differs from eager under {how}")
        compiled(*sets[-1])
        return timing.per_call(lambda inputs: compiled(*inputs), sets) * 1e6

    backend = Backend()
    ours = microseconds(backend=backend)
    backend.report.require("add", "rms_norm", "pad" if expected[-1].dtype == torch.bfloat16 else "quant")
    inductor = {name: microseconds(options=PEER_OPTIONS[name]) for name in peers}
    return {
        "case": case,
        "tokens": tokens,
        "inductor_us": inductor,
        "fusewright_us": ours,
        "floor_us": moved / memory_bandwidth() * 1e6,
        "speedup": min(inductor.values()) / ours,
    }
