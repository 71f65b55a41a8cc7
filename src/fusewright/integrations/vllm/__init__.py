"""The vLLM plug-in. vLLM calls `register` in each of its processes, whether or not it is wanted."""

from fusewright.errors import first_line
from fusewright.integrations.vllm.settings import SWITCH, Settings, logger

TESTED = "0.32 and 0.36"


def register() -> None:
    """Unless the switch is set, this touches neither vLLM nor torch."""
    settings = Settings.from_environment()
    if settings is None:
        return
    from vllm import __version__

    try:
        from fusewright.integrations.vllm import hooks

        hooks.install(settings)
    except (ImportError, AttributeError, KeyError) as error:
        message = "%s is set, but Fusewright stays off: vLLM %s lacks a hook that %s have (%s)"
        logger.warning(message, SWITCH, __version__, TESTED, first_line(error))
