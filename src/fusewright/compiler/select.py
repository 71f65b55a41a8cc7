"""Chooses, for one site, the largest region that a provider accepts and that passes its check."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph

from fusewright.compiler.check.checker import Checker
from fusewright.config import Config
from fusewright.errors import FusionError, FusionWarning
from fusewright.graph.nodes import describe, value
from fusewright.ops.region import Plan, Region
from fusewright.ops.spec import Call
from fusewright.providers.base import Provider
from fusewright.providers.resolve import providers_for
from fusewright.reporting.site import Code, DroppedPart, Reason, RejectedProvider, Site, Status
from fusewright.target import Target, detect_target, target_for


@dataclass(frozen=True)
class Choice:
    site: Site
    region: Region | None = None
    replacement: Graph | None = None


@dataclass
class _Search:
    """What has been learned so far about one site."""

    plan: Plan
    reasons: list[Reason] = field(default_factory=list)
    rejected: dict[str, Reason] = field(default_factory=dict)
    failed: set[str] = field(default_factory=set)

    def site(self, parts: tuple[str, ...], provider: str | None = None, **outcome: Any) -> Site:
        lost = [DroppedPart(part, self.reasons[0]) for part in self.plan.parts if part not in parts]
        rejected = [RejectedProvider(name, why) for name, why in self.rejected.items() if name != provider]
        outcome |= {"dropped_parts": (*self.plan.dropped, *lost), "rejected_providers": tuple(rejected)}
        return Site(parts=parts, provider=provider, **outcome)

    def unfused(self, status: Status, parts: tuple[str, ...], reason: Reason) -> Choice:
        parts = tuple(part for part in parts if part in self.plan.parts)
        check = "failed" if self.failed else "unchecked"
        return Choice(self.site(parts, status=status, check=check, reason=reason))


class Selector:
    def __init__(self, config: Config, *, never_run: bool = False) -> None:
        """With `never_run`, a provider that cannot run here may still be planned for a named target."""
        self._config = config
        self._plans_only = never_run and config.target is not None
        self._checker = Checker(config.dump)

    def choose(self, plan: Plan) -> Choice:
        search = _Search(plan)
        if plan.declined:
            return search.unfused("declined", plan.parts, plan.declined)
        target = target_for(self._config.target, value(plan.anchors[0]).device)
        providers = providers_for(self._config.providers, target)
        for region in plan.regions:
            call = _as_call(region, target)
            if isinstance(call, Reason):
                search.reasons.append(call)
            elif not providers:
                reason = Reason(Code.NO_PROVIDER, f"no provider is faster than Inductor on {target.name}")
                return search.unfused("delegated", region.spec.parts, reason)
            elif region.no_gain and self._config.providers is None and not search.failed:
                return search.unfused("delegated", region.spec.parts, region.no_gain)
            elif choice := self._first_that_passes(search, region, call, providers):
                return choice
        failures = [search.rejected[name] for name in search.rejected if name in search.failed]
        return search.unfused("declined", plan.parts, (failures or search.reasons)[0])

    def _first_that_passes(
        self, search: _Search, region: Region, call: Call, providers: list[Provider]
    ) -> Choice | None:
        for provider in providers:
            if provider.name in search.failed:
                continue
            unavailable = provider.unavailable(call.device)
            reason = provider.declines(call) or (None if self._plans_only else unavailable)
            if reason is None:
                try:
                    replacement = region.replacement(provider.emit(call))
                except LookupError as error:
                    search.reasons.append(Reason(Code.UNSUPPORTED, str(error)))
                    return None
                is_here = not unavailable and call.target.arch == detect_target(call.device).arch
                check = "passed" if is_here or not self._plans_only else "unchecked"
                reason = self._checker.check(region, replacement, provider) if check == "passed" else None
                parts, what = region.anchor_parts or region.spec.parts, " + ".join(region.spec.parts)
                if reason is None:
                    site = search.site(parts, provider.name, status="fused", check=check)
                    return Choice(site, region, replacement)
                if "all_reduce" in region.spec.parts:  # other ranks may have passed, and would wait for us
                    raise FusionError(
                        f"provider {provider.name!r} cannot be used for {what}: {reason}; "
                        "set fuse_allreduce_rms=false on all ranks"
                    )
                if reason.code == Code.CHECK_FAILED:
                    search.failed.add(provider.name)
                    search.rejected[provider.name] = reason
                warnings.warn(
                    f"not using provider {provider.name!r} for {what}: {reason}", FusionWarning, stacklevel=1
                )
            search.rejected.setdefault(provider.name, reason)
            search.reasons.append(reason)
        return None


def _as_call(region: Region, target: Target) -> Call | Reason:
    if region.refusal:
        return region.refusal
    operands = region.fake_operands()
    try:
        region.spec.validate(*operands)
    except ValueError as error:
        return Reason(Code.UNSUPPORTED, f"at {describe(region.inputs[0])}: {error}")
    return Call(region.spec, operands, target)
