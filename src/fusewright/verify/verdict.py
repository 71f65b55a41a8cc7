"""Judges the optimized model by how far rounding alone moves the unmodified one from fp32."""

import contextlib
import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusewright.config import Config, ConfigLike, as_config
from fusewright.errors import ConfigError, ModelError
from fusewright.hf.optimize import optimize, report
from fusewright.hf.prepare import check_quantize, prepare
from fusewright.ops.dispatch import without_providers
from fusewright.reporting.report import Report
from fusewright.reporting.text import totals
from fusewright.verify.blame import Fault, find_fault
from fusewright.verify.scoring import Sample, Score, computing_in, predict, predict_by_generating, score

Stage = Callable[[str], AbstractContextManager[Any]]

_FORMAT = 1
_MARGIN = 3  # in KL, which grows with the square of the error: the error may be 1.7 times the noise
# Each format's name and relative step. A group of int4 errs as a float with one bit of mantissa does.
_QUANTIZED = {"fp8": ("FP8", torch.finfo(torch.float8_e4m3fn).eps), "int4": ("int4", 0.5)}


@dataclass(frozen=True)
class Verification:
    scores: dict[str, Score]  # against fp32
    against_unmodified: Score
    limits: tuple[float, float]  # of the optimized model's KL in prefill and decode
    tokens: tuple[int, int]
    report: Report
    fault: Fault | None

    @property
    def passed(self) -> bool:
        return self.fault is None

    def to_dict(self) -> dict[str, Any]:
        return {"format": _FORMAT, "passed": self.passed} | asdict(self) | {"report": self.report.to_dict()}

    def __str__(self) -> str:
        rows = {f"{name} against fp32": own for name, own in self.scores.items()}
        rows["optimized against unmodified"] = self.against_unmodified
        graphs = [site for site in self.report.sites if site.graph != "prepare"]
        providers = ", ".join(sorted({site.provider for site in graphs if site.provider}))
        return "\n".join(
            [
                f"{self.report.heading}: {totals(graphs)}; {providers or 'no provider'} was tested",
                f"{self.tokens[0]} tokens in prefill, {self.tokens[1]} in decode",
                f"{'':<30}{'perplexity':>12}{'KL, prefill':>13}{'KL, decode':>13}{'top-1':>8}",
                *(
                    f"{name:<30}{s.perplexity:>12.4f}{s.prefill_kl:>13.2e}{s.decode_kl:>13.2e}{s.top1:>8.1%}"
                    for name, s in rows.items()
                ),
                f"{'limit against fp32':<42}{self.limits[0]:>13.2e}{self.limits[1]:>13.2e}",
                f"FAILED: {self.fault.message}" if self.fault else "passed",
            ]
        )


def verify(
    load: Callable[[], Any],
    windows: Tensor,
    config: ConfigLike = None,
    quantize: str | None = None,
    *,
    decode_steps: int = 32,
    stage: Stage = lambda _: contextlib.nullcontext(),
) -> Verification:
    """`load` returns the unmodified model afresh, so that only one copy is held at a time.

    The last `decode_steps` of each window, or half of a short one, are decoded one by one.
    """
    if windows.dim() != 2 or windows.shape[1] < 4 or not len(windows) or decode_steps < 1:
        raise ConfigError("verify needs rows of at least 4 tokens, and at least one decode step")
    settings, sample = as_config(config), Sample(windows.cpu(), min(decode_steps, windows.shape[1] // 2))
    # A quantized checkpoint loads into our ops.
    with stage("Running the unmodified model"), without_providers():
        exact, unmodified, rounded = _unmodified(load(), sample)
    scores = {"unmodified": score(unmodified, exact, sample), "bf16 noise": score(rounded, exact, sample)}
    noise = floor = scores["bf16 noise"]
    if rounded is unmodified:
        del scores["bf16 noise"]
    if quantize:
        check_quantize(quantize)
        label, step = _QUANTIZED[quantize]
        with stage(f"Running {label} without fusions"):
            floor = scores[f"unfused {label}"] = score(
                _quantized(load, settings, quantize, sample), exact, sample
            )
    fault = None
    if quantize and not _within(floor, _explained_by(step, noise)):
        fault = Fault(
            f"{label} itself costs this model more than its coarser steps explain; leave out --quantize"
        )
    if settings.kv_cache_dtype == "fp8":
        with stage("Running an FP8 cache without fusions"):
            cached = score(_on_fp8_cache(load, settings, quantize, sample), exact, sample)
        most = tuple(
            map(sum, zip(_explained_by(_QUANTIZED["fp8"][1], noise), _limits(_MARGIN, floor), strict=True))
        )
        if not (fault or _within(cached, most)):
            fault = Fault(
                "an FP8 cache costs this model more than its coarser steps explain; leave out kv_cache_dtype"
            )
        floor = scores["FP8 cache"] = cached
    limits = _limits(_MARGIN, noise, floor)

    def optimized(own: Config) -> tuple[Tensor, Report]:
        gc.collect()  # an optimized model refers to itself
        model = optimize(load(), own, quantize)
        return predict_by_generating(model, sample), report(model)

    def attempt(changes: dict[str, Any]) -> tuple[bool, Report]:
        with stage(f"Bisecting: {', '.join(changes)} {'changed' if 'providers' in changes else 'off'}"):
            predictions, found = optimized(replace(settings, require=(), **changes))
        return _within(score(predictions, exact, sample), limits), found

    with stage("Compiling and running the optimized model"):
        predictions, found = optimized(settings)
    scores["optimised"], direct = (score(predictions, other, sample) for other in (exact, unmodified))
    if not (fault or _within(scores["optimised"], limits)):
        fault = find_fault(settings, found, attempt)
    tokens = (len(windows) * sample.prompt, len(windows) * sample.steps)
    return Verification(scores, direct, limits, tokens, found, fault)


def _unmodified(model: Any, sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
    """In fp32, as it is, and in bf16."""
    own = predict(model, sample)

    def in_dtype(dtype: torch.dtype) -> Tensor:
        with computing_in(model, dtype):
            return own if dtype == model.dtype else predict(model, sample)

    exact, rounded = in_dtype(torch.float32), in_dtype(torch.bfloat16)
    if exact.isnan().any() or rounded.isnan().any():
        raise ModelError("the unmodified model gives NaN on this text, so nothing can be judged against it")
    return exact, own, rounded


def _quantized(load: Callable[[], Any], config: Config, quantize: str, sample: Sample) -> Tensor:
    gc.collect()
    model = prepare(load(), Config(1, ("reference",), fuse_moe=config.enabled("fuse_moe")), quantize)
    with without_providers():
        return predict(model, sample)


def _on_fp8_cache(load: Callable[[], Any], config: Config, quantize: str | None, sample: Sample) -> Tensor:
    gc.collect()
    model = optimize(load(), replace(config, require=()), quantize)
    with model.forward.uncompiled(), without_providers():
        return predict_by_generating(model, sample)


def _explained_by(step: float, noise: Score) -> tuple[float, float]:
    return _limits((step / torch.finfo(torch.bfloat16).eps) ** 2, noise)


def _limits(margin: float, *noises: Score) -> tuple[float, float]:
    return margin * max(s.prefill_kl for s in noises), margin * max(s.decode_kl for s in noises)


def _within(own: Score, limits: Sequence[float]) -> bool:
    """NaN is not."""
    return own.prefill_kl <= limits[0] and own.decode_kl <= limits[1]
