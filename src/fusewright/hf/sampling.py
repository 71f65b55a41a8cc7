"""Chooses and checks the provider that samples for a model, and reports it as the graph `sample`."""

import warnings
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from fusewright.compiler.check.direct import Expected, fault_in
from fusewright.compiler.stored import remembered
from fusewright.config import Config
from fusewright.errors import FusionWarning
from fusewright.ops.region import switched_off
from fusewright.ops.sample.op import sample_inputs
from fusewright.ops.spec import Call, TorchOp
from fusewright.providers.base import Provider
from fusewright.providers.resolve import providers_for
from fusewright.reporting.journal import Journal
from fusewright.reporting.site import Code, Reason, RejectedProvider, Site
from fusewright.target import detect_target


class SampleSelector:
    """A `runtime.sampling.Selector`. Each kind of call is checked and reported once."""

    def __init__(self, config: Config, journal: Journal) -> None:
        self._config, self._journal = config, journal
        self._ops: dict[Hashable, TorchOp | None] = {}

    def __call__(
        self, logits: Tensor, draws: bool, penalizes: bool, refusal: Reason | None
    ) -> TorchOp | None:
        providers = providers_for(self._config.providers, detect_target(logits.device))
        if not self._config.enabled("fuse_sampling"):
            refusal = switched_off("fuse_sampling")
        key = refusal or (logits.shape[1], logits.dtype, logits.device, draws, penalizes)
        if providers and key not in self._ops:
            cases = [] if refusal else list(sample_inputs(logits, draws=draws, penalizes=penalizes))
            self._ops[key] = self._first_that_passes([] if refusal else providers, cases, refusal)
        return self._ops.get(key)

    def _first_that_passes(
        self, providers: list[Provider], cases: Any, refusal: Reason | None
    ) -> TorchOp | None:
        rejected: list[RejectedProvider] = []
        for provider in providers:
            spec, operands = cases[0]
            call = Call(spec, operands, detect_target(operands[0].device))
            reason = provider.unavailable(call.device) or provider.declines(call)
            reason = reason or _checked(self._config, provider, call, cases)
            if reason is None:
                self._report(rejected, status="fused", check="passed", provider=provider.name)
                return provider.emit(call)
            rejected.append(RejectedProvider(provider.name, reason))
        failures = [own.reason for own in rejected if own.reason.code == Code.CHECK_FAILED]
        reason = refusal or (failures or [rejected[-1].reason])[0]
        self._report(rejected, status="declined", check="failed" if failures else "unchecked", reason=reason)
        return None

    def _report(self, rejected: list[RejectedProvider], **outcome: Any) -> None:
        site = Site(
            id="generate", module="generate", parts=("sample",), rejected_providers=tuple(rejected), **outcome
        )
        self._journal.add_graph("sample", [site], cached=False)


def _checked(config: Config, provider: Provider, call: Call, cases: Any) -> Reason | None:
    def subject() -> object:
        layouts = [[x is None or (x.shape, x.dtype, x.device) for x in operands] for _, operands in cases]
        return provider.name, [spec for spec, _ in cases], layouts

    def check() -> Reason | None:
        for spec, operands in cases:
            defined = spec.reference(*operands)
            if fault := fault_in(provider.emit(call), spec, operands, Expected(defined, defined)):
                return Reason(Code.CHECK_FAILED, fault)
        return None

    if reason := remembered(config, subject, check):
        warnings.warn(
            f"not using provider {provider.name!r} for sample: {reason}", FusionWarning, stacklevel=1
        )
    return reason
