"""The peer: stock `torch.compile` at the settings that may be its best, and torchao's FP8."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from fusewright.errors import BenchmarkError

PEER_OPTIONS: dict[str, dict[str, Any]] = {"default": {}, "tuned": {"coordinate_descent_tuning": True}}
_MOST_FOR_BATCHED = 4  # `batched_mm` reads an expert once for each of its tokens


@dataclass(frozen=True)
class Peer:
    inductor: str
    experts: str | None = None

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.inductor, self.experts)))

    @property
    def options(self) -> dict[str, Any]:
        return PEER_OPTIONS[self.inductor]


def peers_for(variants: Sequence[str], has_experts: bool, tokens: int) -> list[Peer]:
    """`tokens` is the most that one call of the model takes."""
    experts: list[Any] = (
        ["grouped_mm", "batched_mm"][: 1 + (tokens <= _MOST_FOR_BATCHED)] if has_experts else [None]
    )
    return [Peer(variant, kind) for kind in experts for variant in variants]


def quantize_with_torchao(model: Any) -> None:
    """Per-row dynamic FP8, as `quantize_` makes it. That refuses a CPU, where accuracy is measured too."""
    try:
        from torchao.float8.inference import Float8MMConfig
        from torchao.quantization import Float8Tensor, PerRow
        from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs
    except ImportError as error:
        raise BenchmarkError("the FP8 peer is torchao; install it with `pip install torchao`") from error
    inputs = QuantizeTensorToFloat8Kwargs(granularity=PerRow())
    for module in model.modules():
        if isinstance(module, nn.Linear) and module is not model.get_output_embeddings():
            weight = Float8Tensor.from_hp(
                module.weight,
                granularity=PerRow(),
                mm_config=Float8MMConfig(use_fast_accum=True),
                act_quant_kwargs=inputs,
            )
            module.weight = nn.Parameter(weight, requires_grad=False)
