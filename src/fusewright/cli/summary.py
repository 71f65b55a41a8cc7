"""The few lines that end `fusewright run`."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from transformers import TextStreamer

from fusewright.errors import is_out_of_memory
from fusewright.models.weights import WeightBytes
from fusewright.reporting.report import Report
from fusewright.reporting.site import Code
from fusewright.tools.roofline import memory_bandwidth

_COST_NOTHING = (Code.NO_GAIN, Code.NO_PROVIDER, Code.SKIPPED, Code.DISABLED, Code.ASSUMED)


class TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._began = time.perf_counter()
        self.first = self.last = 0.0  # seconds to those tokens
        self.count = 0

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.last, self.count = time.perf_counter() - self._began, self.count + value.numel()
            self.first = self.first or self.last
        super().put(value)

    @property
    def rate(self) -> float | None:
        """Tokens a second after the first."""
        return (self.count - 1) / (self.last - self.first) if self.last > self.first else None

    def __str__(self) -> str:
        rest = f", then {self.rate:.1f} tokens per second" if self.rate else ""
        return f"{self.count} tokens in {self.last:.2f} s: the first after {1e3 * self.first:.0f} ms{rest}"


def summary(model: Any, report: Report, rate: float | None) -> Iterator[str]:
    on_gpu = model.device.type == "cuda"
    if on_gpu:
        yield f"Memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB of the GPU's at the peak"
    else:
        yield f"Memory: {psutil.Process().memory_info().rss / 1e9:.1f} GB for the whole process"
    if rate and (size := WeightBytes.of_decoder(model).per_token) and (bandwidth := _bandwidth()):
        yield (
            f"Roofline: {rate * size / bandwidth:.0%}; a token reads {size / 1e9:.2f} GB of weights,"
            f" and this memory gives {bandwidth / 1e9:,.0f} GB/s"
        )
    fused = sum(site.status == "fused" for site in report.sites if site.graph != "prepare")
    if on_gpu or fused:
        yield f"Fused: {fused} sites on {report.target}; --verbose prints the report"
    else:
        yield "Fused: nothing, since the kernels need a GPU; `fusewright explain --target h100` plans for one"
    yield from costs(report)


def costs(report: Report) -> Iterator[str]:
    """Each reason for a slower path once, with its cure."""
    declined = Counter(
        (" + ".join(site.parts), site.reason)
        for site in report.sites
        if site.status == "declined" and site.reason
    )
    reasons = [(f"{count} x {parts} is not fused: ", why) for (parts, why), count in declined.items()]
    for what, reason in [*reasons, *(("", note) for note in report.notes)]:
        if reason.code not in _COST_NOTHING or (not what and reason.code == Code.SKIPPED):
            yield f"Slower: {what}{reason.message}" + (f"; {reason.remedy}" if reason.remedy else "")


def _bandwidth() -> float | None:
    try:
        return memory_bandwidth()
    except RuntimeError as error:
        if is_out_of_memory(error):
            return None
        raise
