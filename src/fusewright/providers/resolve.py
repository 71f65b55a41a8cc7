"""From the names in a configuration to providers."""

from collections.abc import Sequence

from fusewright.config import BUILT_IN_PROVIDERS
from fusewright.errors import unknown_name
from fusewright.ops.experts.spec import MoeSpec
from fusewright.ops.spec import Spec
from fusewright.providers.aiter import AiterProvider, library
from fusewright.providers.base import Provider
from fusewright.providers.reference import ReferenceProvider
from fusewright.providers.triton import TritonProvider
from fusewright.target import Target


def resolve_provider(provider: str | Provider) -> Provider:
    if not isinstance(provider, str):
        return provider
    for built_in in (AiterProvider(), TritonProvider(), ReferenceProvider()):
        if built_in.name == provider:
            return built_in
    raise unknown_name("provider", provider, BUILT_IN_PROVIDERS)


def providers_for(chosen: Sequence[str | Provider] | None, target: Target) -> list[Provider]:
    """The providers to try, in order. On a CPU nothing here beats Inductor, so the default is none."""
    if chosen is None:
        chosen = ("triton",) if target.is_gpu else ()
        if target.vendor == "amd" and library.version():
            chosen = ("aiter", *chosen)
    return [resolve_provider(provider) for provider in chosen]


def eager_providers(spec: Spec, target: Target) -> list[Provider]:
    """No check precedes an eager call, so AITER gets only the weights that were shuffled for it after one."""
    shuffled = isinstance(spec, MoeSpec) and spec.shuffle
    return [own for own in providers_for(None, target) if shuffled or not isinstance(own, AiterProvider)]
