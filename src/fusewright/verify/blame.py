"""Narrows a loss of accuracy down to the fusion and the provider that cause it."""

import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from fusewright.compiler.fusion_pass import switches_in_use
from fusewright.config import SWITCHES, Config
from fusewright.providers.resolve import resolve_provider
from fusewright.reporting.baseline import losses
from fusewright.reporting.report import Report
from fusewright.reporting.site import Site
from fusewright.reporting.text import any_layer

Attempt = Callable[[dict[str, Any]], tuple[bool, Report]]  # changed settings to whether they pass

_BROADEST = ("fuse_norm", "fuse_attention", "fuse_moe", "fuse_linear")  # each takes others off with it


@dataclass(frozen=True)
class Fault:
    message: str
    switches: tuple[str, ...] = ()  # with these off, the model passes
    providers: tuple[str, ...] = ()


def find_fault(config: Config, failed: Report, attempt: Attempt) -> Fault:
    """The fewest and narrowest switches that cure it, found by halving. Each attempt compiles the model."""
    tried: dict[frozenset[str], tuple[bool, Report]] = {frozenset(): (False, failed)}

    def without(switches: Iterable[str]) -> tuple[bool, Report]:
        if (key := frozenset(switches)) not in tried:
            tried[key] = attempt(dict.fromkeys(sorted(key), False))
        return tried[key]

    suspects = _suspects(config, failed)
    needed: list[str] = []
    while not without(needed)[0]:
        last = bisect.bisect_left(
            range(len(suspects)), True, key=lambda end: without([*needed, *suspects[: end + 1]])[0]
        )
        if last == len(suspects):
            return Fault("it also fails with every fusion off, so suspect torch.compile or the model's code")
        needed.append(suspects[last])
        del suspects[last:]
    sites = [loss.before for loss in losses(failed, without(needed)[1]) if loss.before.provider]
    names = _guilty(config, list(dict.fromkeys(site.provider or "" for site in sites)), attempt)
    return Fault(_message(needed, names, [s for s in sites if s.provider in names]), tuple(needed), names)


def _suspects(config: Config, report: Report) -> list[str]:
    """The switches in use, narrowest first."""
    used = filter(config.enabled, switches_in_use(report))
    return sorted(used, key=lambda name: (name in _BROADEST, -len(SWITCHES[name]["parts"])))


def _guilty(config: Config, names: list[str], attempt: Attempt) -> tuple[str, ...]:
    """Where several providers served those sites, the one whose absence cures it."""
    listed = [resolve_provider(provider) for provider in config.providers or names]
    for name in names if len(names) > 1 else ():
        if attempt({"providers": tuple(provider for provider in listed if provider.name != name)})[0]:
            return (name,)
    return tuple(names)


def _message(switches: list[str], providers: tuple[str, ...], sites: list[Site]) -> str:
    settings = " ".join(f"--config {switch}=false" for switch in switches)
    if not sites:
        return f"a step of prepare is at fault; it passes with {settings}"
    fusions = ", ".join(dict.fromkeys(" + ".join(site.parts) for site in sites))
    places = ", ".join(dict.fromkeys(map(any_layer, sites)))
    names = " or ".join(map(repr, providers))
    return f"provider {names} is at fault in {fusions}, at {places}; it passes with {settings}"
