"""The vLLM plug-in. vLLM calls `register` in each of its processes, whether or not it is wanted."""

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from fusewright.integrations.vllm.settings import SWITCH, Settings, logger

SUPPORTED = SpecifierSet("==0.32.*")


def register() -> None:
    """Unless the switch is set, this touches neither vLLM nor torch."""
    settings = Settings.from_environment()
    if settings is None:
        return
    from vllm import __version__

    if not _is_supported(__version__):
        message = "%s is set, but Fusewright stays off: it supports vllm%s, and this is %s"
        logger.warning(message, SWITCH, SUPPORTED, __version__)
        return
    from fusewright.integrations.vllm import hooks

    hooks.install(settings)


def _is_supported(version: str) -> bool:
    try:
        return SUPPORTED.contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False
