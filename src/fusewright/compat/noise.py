"""What other libraries log while they are imported, about features that are not used here."""

import logging

_PHRASES = ("Failed to load", "Skipping import", "is an Enum subclass")


def silence_imports() -> None:
    """For a process of our own. Filters outlast torch's set-up of its loggers, which levels do not."""
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(_matters)


def _matters(record: logging.LogRecord) -> bool:
    return not any(phrase in record.getMessage() for phrase in _PHRASES)
